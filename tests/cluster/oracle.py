"""The assertions that the cluster tests share."""

import numpy as np
from cluster.model import TRAINED
from harness import assert_close

WIDE = [("table", True, True)]
BUCKETS = [("table", True, False)]


def assert_trained(result):
    """The rows of the trained words have moved, and no others."""
    for start, end in zip(result["start"]["rows"], result["end"]["rows"]):
        moved = np.abs(end - start).max(axis=1) > 0
        assert moved[: len(TRAINED)].sum() > len(TRAINED) / 2
        assert not moved[len(TRAINED) :].any()


def assert_matches(swapped, stock, decisions):
    assert (swapped["decisions"], stock["decisions"]) == (decisions, [])
    assert_trained(stock)
    assert_close(swapped["end"], stock["end"])


def assert_copies_are_equal(results):
    for moment in ("start", "end"):
        for name in ("rows", "weights"):
            copies = [copy for result in results for copy in result[moment][name]]
            assert len(copies) > 1
            for copy in copies[1:]:
                np.testing.assert_array_equal(copy, copies[0], err_msg=f"{name} at the {moment}")
