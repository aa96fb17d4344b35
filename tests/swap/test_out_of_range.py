"""Ids outside the declared rows. tests/gpu and tests/redis_storage check their storages."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
)
from harness.exports import simple_save
from harness.out_of_range import (
    BEYOND,
    DECLARED,
    assert_ids_beyond_start_fresh,
    assert_reads_zeros,
    assert_refuses,
    job,
    served,
)

import tfra_compat
from tfra_compat import TableOptions


def with_mode(mode, **options):
    return fresh_graph({"tables": {"": TableOptions(out_of_range=mode)}, **options})


def test_an_id_beyond_the_rows_starts_fresh(tmp_path):
    assert_ids_beyond_start_fresh(tmp_path)


@pytest.mark.parametrize("parts", [None, 3])
def test_zeros(parts, tmp_path):
    assert_reads_zeros(job(parts, "div", pretrained=True, out_of_range="zeros"), tmp_path)


@pytest.mark.parametrize("parts", [None, 3])
def test_error(parts, tmp_path):
    assert_refuses(tmp_path, parts=parts)


@pytest.mark.parametrize("fuse", [False, True])
def test_no_partition_is_written_by_a_step_that_fails(fuse):
    """This gradient does not wait for the rows."""
    with with_mode("error", fuse=fuse):
        start, ids = distinct_rows(ROWS, DIM), tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(table_of(start), ids, "div")
        gradients = tf.gradients(rows, tf.trainable_variables(), tf.ones([3, DIM]))
        last = tf.scatter_sub(tf.trainable_variables()[-1], gradients[-1].indices, 1.0).op
        with initialized_session() as session:
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"id {ROWS} is not in"):
                session.run(last, {ids: [ROWS - 1, ROWS - 2, ROWS]})
            np.testing.assert_array_equal(session.run(rows, {ids: DECLARED}), start)


def test_zeros_for_scalar_operands_and_parts_of_rows(tmp_path):
    with with_mode("zeros"):
        start, ids = distinct_rows(ROWS, DIM), tf.placeholder(tf.int32, [None])
        table, cells = table_of(start, parts=None), tf.stack([ids, ids % DIM], 1)
        steps = [tf.scatter_add(table, ids, 0.5), tf.scatter_nd_add(table, cells, [1.0, 2, 3])]
        found = tf.gather_nd(table, cells)
        with initialized_session() as session:
            for step in steps:
                for batch in ([-1, 2, ROWS], [-1, -1, ROWS]):
                    session.run(step.op, {ids: batch})
            start[2] += 0.5
            start[2, 2] += 2
            assert_close(session.run(table), start)
            expected = np.float32([0, start[2, 2], 0])
            assert_close(session.run(found, {ids: [ROWS, 2, -1]}), expected)
            assert_decisions(dynamic=["table"])
            simple_save(session, tmp_path, {"ids": ids}, {"rows": found})
    assert_close(served(tmp_path, [ROWS, 2, -1]), expected)


def test_a_job_without_the_option_does_as_its_checkpoint_did(tmp_path):
    with job(out_of_range="zeros") as model:
        model.save(tmp_path / "zeros")
    with job(parts=2) as model:
        model.save(tmp_path / "keys")
        model.restore(tmp_path / "zeros")
        assert not model.read([-1, *BEYOND]).any()
        model.export(tmp_path / "export")
        model.restore(tmp_path / "keys")
        assert model.read(BEYOND).all()
    assert not served(tmp_path / "export", [-1, *BEYOND]).any()
    with job(out_of_range="key") as model:
        model.restore(tmp_path / "zeros")
        assert model.read(BEYOND).all()


@pytest.mark.parametrize("mode", ["error", "zeros"])
def test_rows_that_a_mode_hides_are_kept(mode, tmp_path):
    with job() as model:
        model.train(BEYOND)
        expected = model.read(BEYOND)
        model.save(tmp_path / "first")
    with job(out_of_range=mode) as model:
        model.restore(tmp_path / "first")
        model.train(DECLARED)
        model.save(tmp_path / "second")
    with job(out_of_range="key") as model:
        model.restore(tmp_path / "second")
        np.testing.assert_array_equal(model.read(BEYOND), expected)


def test_negative_ids_stay_keys_in_any_mode(tmp_path):
    with job(out_of_range="zeros", negative_ids=True) as model:
        fresh = model.read([-1, -2, ROWS])
        model.train([-1, ROWS])
        rows = model.read([-1, -2, ROWS])
        model.export(tmp_path)
    assert rows[:2].all() and not rows[2].any()
    assert (rows != fresh).any(axis=1).tolist() == [True, False, False]
    np.testing.assert_array_equal(served(tmp_path, [-1, -2, ROWS]), rows)
    with job(out_of_range="error", negative_ids=True) as model:
        model.train([-1])
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            model.train([ROWS])


@pytest.mark.parametrize("mode", ["error", "zeros"])
def test_whole_hashes_are_never_out_of_range(mode):
    with with_mode(mode):
        rows = tf.nn.embedding_lookup(make_table(), tf.strings.to_hash_bucket_fast(["a"], ROWS))
        with initialized_session() as session:
            assert session.run(rows).all()
        assert_decisions(collision_free=["table"])


def test_a_row_that_no_lookup_would_read_cannot_be_written():
    with with_mode("zeros"):
        upsert = tfra_compat.table(make_table()).upsert([1, ROWS], tf.ones([2, DIM]))
        with initialized_session() as session:  # noqa: SIM117
            with pytest.raises(tf.errors.InvalidArgumentError, match="out_of_range='key'"):
                session.run(upsert)


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="out_of_range must be 'key', 'error' or 'zeros', not 0"):
        TableOptions(out_of_range=0)
