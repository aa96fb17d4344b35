"""Placeholders that know their own seeded value at every step."""

import numpy as np
import tensorflow.compat.v1 as tf

# A prime, so that partitions are uneven. A batch often repeats a row, and always misses most.
ROWS = 23
BATCH_SIZE = 8
_LONGEST_LIST = 3


class Batch:
    """The inputs of one graph. Graphs that ask for the same inputs get the same values."""

    def __init__(self):
        self._inputs = []

    def feeds(self, step):
        return {
            placeholder: draw(np.random.default_rng([step, position]))
            for position, (placeholder, draw) in enumerate(self._inputs)
        }

    def drawn(self, draw, dtype, shape):
        """A placeholder that is fed `draw(rng)`."""
        return self._add(tf.placeholder(dtype, shape), draw)

    def ids(self, limit=ROWS, shape=(), dtype=tf.int64):
        """Ids below `limit`. Here and below, `shape` is that of one example."""
        size = (BATCH_SIZE, *shape)
        return self.drawn(lambda rng: rng.integers(limit, size=size), dtype, (None, *shape))

    def distinct_ids(self, limit=ROWS):
        return self.drawn(lambda rng: rng.choice(limit, BATCH_SIZE, False), tf.int64, [None])

    def words(self, limit=ROWS, shape=()):
        """The decimal strings of ids below `limit`."""
        size = (BATCH_SIZE, *shape)
        return self.drawn(
            lambda rng: rng.integers(limit, size=size).astype(str), tf.string, (None, *shape)
        )

    def floats(self, shape=(), dtype=tf.float32):
        size = (BATCH_SIZE, *shape)
        return self.drawn(lambda rng: rng.uniform(-1, 1, size), dtype, (None, *shape))

    def flag(self):
        return self.drawn(lambda rng: rng.random() < 0.5, tf.bool, [])

    def sparse_ids(self, limit=ROWS, empty_rows=False, lowest=0):
        return self._sparse(tf.int64, int, lowest, limit, empty_rows)

    def sparse_words(self, limit=ROWS, empty_rows=False):
        return self._sparse(tf.string, str, 0, limit, empty_rows)

    def _sparse(self, dtype, numpy_type, lowest, limit, empty_rows):
        def draw(rng):
            lengths = rng.integers(1, _LONGEST_LIST + 1, BATCH_SIZE)
            if empty_rows:
                lengths[rng.choice(BATCH_SIZE, 2, replace=False)] = 0
            indices = np.argwhere(np.arange(_LONGEST_LIST) < lengths[:, None])
            values = rng.integers(lowest, limit, len(indices)).astype(numpy_type)
            return tf.SparseTensorValue(indices, values, [BATCH_SIZE, _LONGEST_LIST])

        return self._add(tf.sparse_placeholder(dtype, [None, None]), draw)

    def _add(self, placeholder, draw):
        self._inputs.append((placeholder, draw))
        return placeholder


def weights_for(sparse):
    """A different positive weight for each entry of `sparse`."""
    positions = tf.range(tf.shape(sparse.indices)[0], dtype=tf.float32)
    return tf.SparseTensor(sparse.indices, 1 + tf.sin(positions) / 2, sparse.dense_shape)
