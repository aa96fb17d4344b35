"""Ids outside the declared rows, in training and in an export that reads Redis."""

from harness.out_of_range import assert_ids_beyond_start_fresh, assert_reads_zeros, job


def test_an_id_beyond_the_rows_starts_fresh(url, tmp_path):
    assert_ids_beyond_start_fresh(tmp_path, storage=url())


def test_zeros(url, tmp_path):
    assert_reads_zeros(job(3, "div", True, out_of_range="zeros", storage=url()), tmp_path)
