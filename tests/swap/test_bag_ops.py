"""The kernels of a fused column, given inputs that lowering would never make."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    fresh_graph,
)
from harness.columns import outcome
from harness.graphs import without_graph_rewrites

from tfra_compat import native

_PREPARED = {
    "distinct": np.int64([5, 6]),
    "positions": np.int32([0, 1, 0]),
    "bags": np.int64([0, 0, 1]),
    "is_empty": [False, False],
    "weights": [[1.0, 2.0, 3.0]],
    "places": [[1], [0]],
    "width": 2,
    "combiner": "mean",
    "clears_empty_bags": True,
}


@pytest.mark.parametrize(
    "fault",
    [
        {"positions": np.int32([0, 2, 0])},
        {"positions": np.int32([0, -1, 0])},
        {"bags": np.int64([0, 1])},
        {"bags": np.int64([1, 0, 0])},
        {"bags": np.int64([0, 1, 2])},
        {"is_empty": [False] * 3},
        {"weights": [[1.0]]},
        {"places": [[1], [1]]},
        {"places": [[1], [2]]},
        {"places": [[1, 0]]},
        {"distinct": np.int64([5, 6, 7])},
        {"width": 3},
    ],
)
def test_the_kernels_refuse_inputs_that_disagree(fault):
    def run(inputs):
        ops, ones = native.ops, np.ones([2, 2], np.float32)
        combined = ops.tfra_compat_combine_bags(**inputs, parts=[ones[:1], ones[1:]])
        parts = ops.tfra_compat_bag_gradient(**inputs, combined=ones, gradient=ones, slice=[], N=2)
        with tf.Session(config=without_graph_rewrites()) as session:
            return [isinstance(outcome(session, each, {}), str) for each in (combined, parts)]

    with fresh_graph():
        assert run(_PREPARED) == [False, False]
        assert run({**_PREPARED, **fault}) == [True, True]
