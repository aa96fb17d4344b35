"""Feature columns and sparse lookups for the tests of their fused ops."""

import collections

import numpy as np
import tensorflow.compat.v1 as tf

from harness import (
    DIM,
    ROWS,
    assert_close,
    distinct_rows,
    fresh_graph,
    table_of,
)

columns = tf.feature_column
PREPARE, COMBINE, GRADIENT = (
    f"TfraCompat{op}" for op in ("PrepareBags", "CombineBags", "BagGradient")
)
FUSED = {PREPARE, COMBINE, GRADIENT}
# To lowering, this is another task than that of ops with no device.
SERVER = "/job:localhost/replica:0/task:0"
# No two of the words share one, so that stock is the oracle with the buckets removed too.
BUCKETS, WORDS = 1009, np.array([f"w{number}" for number in range(12)], object)
# Over ten ids, which TensorFlow sums in another order.
LONGEST = 19


def rows_by_name(shape, dtype=tf.float32, partition_info=None):
    start = partition_info.var_offset[0] if partition_info else 0
    return tf.constant(distinct_rows(BUCKETS, *shape[1:])[start : start + shape[0]])


def ops_of(trace):
    graphs = trace["run_metadata"].partition_graphs
    return collections.Counter(node.op for graph in graphs for node in graph.node)


def outcome(session, fetches, feeds, **trace):
    try:
        return session.run(fetches, feeds, **trace)
    except tf.errors.InvalidArgumentError:
        return "invalid argument"


class Feature:
    """A feature and its weights, and batches of them with all that a column has to drop."""

    def __init__(self, kind, is_sparse, batch_size=None):
        self._is_word, self._is_sparse, self._batch_size = kind == "words", is_sparse, batch_size
        place = tf.sparse_placeholder if is_sparse else tf.placeholder
        shape = [None, None] if is_sparse else [batch_size, batch_size and LONGEST]
        self.values = place(tf.string if self._is_word else tf.int64, shape)
        self.weights = place(tf.float32, shape)

    def feeds(self, random, size):
        size = self._batch_size or size
        lengths = random.choice([0, 1, 1, 2, 3, 9, 10, LONGEST], size)
        present = random.permuted(np.arange(LONGEST) < lengths[:, None], axis=1)
        ids = random.integers(len(WORDS), size=present.shape)
        weights = random.choice([-1.5, 0.25, 1, 3], present.shape)
        if not self._is_sparse:
            values = np.where(present, *((WORDS[ids], "") if self._is_word else (ids, -1)))
            return {self.values: values, self.weights: weights * present}
        # In a dense feature, a weight of zero would be taken for a missing one.
        weights[random.random(present.shape) < 0.2] = 0
        ids[random.random(present.shape) < 0.2] = -1
        places = random.permutation(np.argwhere(present))
        values = WORDS[ids] if self._is_word else ids
        return {
            tensor: (places, each[tuple(places.T)], present.shape)
            for tensor, each in ((self.values, values), (self.weights, weights))
        }


def categorical(kind, key, weight=None):
    if kind == "words":
        column = columns.categorical_column_with_hash_bucket(key, BUCKETS)
    else:
        column = columns.categorical_column_with_identity(key, BUCKETS)
    return columns.weighted_categorical_column(column, weight) if weight else column


def compare(script, **options):
    """`script()` gives results and traces. Returns the ops of each trace, when fused."""
    with fresh_graph():
        expected, _ = script()
    with fresh_graph({"keep_buckets": True, **options}):
        actual, traces = script()
    assert_close(actual, expected)
    return list(map(ops_of, traces))


def sparse_lookup(combiner, is_weighted=True, device="", rank=2, **arguments):
    """Its placeholders are the indices, the ids, the weights and the shape."""
    indices, shape = tf.placeholder(tf.int64, [None, rank]), tf.placeholder(tf.int64, [rank])
    ids, weights = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None])
    with tf.device(device):
        table = table_of(distinct_rows(ROWS, DIM), f"table_{len(tf.global_variables())}")
    rows = tf.nn.safe_embedding_lookup_sparse(
        table,
        tf.SparseTensor(indices, ids, shape),
        tf.SparseTensor(indices, weights, shape) if is_weighted else None,
        combiner,
        **arguments,
    )
    return rows, (indices, ids, weights, shape)


BATCH = ([[2, 0], [0, 0], [0, 1], [2, 1], [3, 0]], [4, 9, -1, 4, 7], [1, 2, 3, 0.5, -1], [4, 2])
