"""Lookups whose gradient TensorFlow makes dense: behind a transform, in a loop, or in a branch.

Each takes a table, ids of shape [examples, LENGTH] and the `Batch`.
"""

import numpy as np
import tensorflow.compat.v1 as tf

from harness.batches import BATCH_SIZE, ROWS
from harness.models import DIM, distinct_rows

LENGTH = 3


def _weights(name, *shape):
    return tf.get_variable(
        name, initializer=(distinct_rows(1, *shape, seed=len(name)) + 2)[0] / np.float32(4)
    )


def _standardised(table):
    mean, variance = tf.nn.moments(table, [1], keepdims=True)
    bias, gain = _weights("bias", DIM), _weights("gain", DIM)
    return tf.nn.batch_normalization(table, mean, variance, bias, gain, 0.1)


TRANSFORMS = {
    "scaled": lambda table: table * DIM**0.5,
    "normalised": lambda table: tf.nn.l2_normalize(table, 1),
    "divided": lambda table: table / tf.norm(table, axis=1, keepdims=True),
    "clipped": lambda table: tf.clip_by_norm(table, 0.9, axes=[1]),
    "learned_scale": lambda table: tf.tanh(table * _weights("scale")),
    "standardised": _standardised,
    "softmax": tf.nn.softmax,
    "projected": lambda table: tf.nn.elu(
        tf.nn.xw_plus_b(table, _weights("w", DIM, 3), _weights("b", 3))
    ),
    "masked": lambda table: table * (np.arange(ROWS) % 5 > 0).astype(np.float32)[:, None],
    "first_row_zero": lambda table: tf.concat([tf.zeros([1, DIM]), table[1:, :]], 0),
    "zero_row_ahead": lambda table: tf.concat([tf.zeros([1, DIM]), table], 0),
    "with_features": lambda table: tf.concat([table, distinct_rows(ROWS, 2)], 1),
}


def behind(name):
    def look_up(table, ids, batch):
        whole = table if isinstance(table, tf.Variable) else tf.convert_to_tensor(table)
        return tf.nn.embedding_lookup(TRANSFORMS[name](whole), ids)

    look_up.__name__ = name
    return look_up


def _rows(table, ids):
    return tf.nn.embedding_lookup(table, ids, "div")


def _loop(table, ids, rounds=LENGTH, flags=None):
    def body(position, total):
        def look_up():
            return _rows(table, ids[:, position])

        return position + 1, total / 2 + (
            look_up() if flags is None else _if(flags[position], look_up)
        )

    start = (0, tf.zeros([BATCH_SIZE, DIM]))
    return tf.while_loop(lambda position, _: position < rounds, body, start)[1]


def in_while_loop(table, ids, batch):
    """In some steps it has no round."""
    rounds = batch.drawn(lambda rng: rng.integers(LENGTH + 1), tf.int32, [])
    return _loop(table, ids, rounds)


def in_map_fn(table, ids, batch):
    return tf.map_fn(lambda each: _rows(table, each), ids, tf.float32)


def sparse_in_map_fn(table, ids, batch):
    def combined(each):
        sparse = tf.SparseTensor([[0, 0], [0, 1], [1, 0]], each, [2, 2])
        return tf.nn.embedding_lookup_sparse(table, sparse, None, "div", combiner="mean")

    return tf.map_fn(combined, ids, tf.float32)


def sparse_in_a_normalised_table(table, ids, batch):
    sparse = tf.RaggedTensor.from_tensor(ids).to_sparse()
    return tf.nn.safe_embedding_lookup_sparse([tf.nn.l2_normalize(table, 1)], sparse)


def in_dynamic_rnn(table, ids, batch):
    class LookupCell(tf.nn.rnn_cell.RNNCell):
        state_size = output_size = DIM

        def call(self, inputs, state):
            state = tf.tanh(state + _rows(table, inputs[:, 0]))
            return state, state

    start = tf.zeros([BATCH_SIZE, DIM])
    return tf.nn.dynamic_rnn(LookupCell(), ids[:, :, None], initial_state=start)[0]


def in_nested_loops(table, ids, batch):
    def inner(each):
        return tf.map_fn(lambda one: _rows(table, one), each, tf.float32)

    return tf.map_fn(inner, ids, tf.float32)


def in_both_branches(table, ids, batch):
    return tf.cond(
        batch.flag(),
        lambda: _rows(table, ids[:, 0]),
        lambda: _rows(table, ids[:, 1]) * 2,
    )


def _if(flag, look_up):
    return tf.cond(flag, look_up, lambda: tf.ones([BATCH_SIZE, DIM]))


def in_one_branch(table, ids, batch):
    return _if(batch.flag(), lambda: _rows(table, ids[:, 0]))


def in_nested_branches(table, ids, batch):
    """With a further lookup beside each cond."""
    outer, inner = batch.flag(), batch.flag()
    first, second, third = (lambda at=at: _rows(table, ids[:, at]) for at in range(3))
    return first() * _if(outer, lambda: second() + _if(inner, third))


def in_a_branch_in_a_loop(table, ids, batch):
    flags = batch.drawn(lambda rng: rng.random(LENGTH) < 0.5, tf.bool, [LENGTH])
    return _loop(table, ids, flags=flags)


def in_a_loop_in_a_branch(table, ids, batch):
    return _if(batch.flag(), lambda: _loop(table, ids))


def in_a_loop_or_else_directly(table, ids, batch):
    return tf.cond(
        batch.flag(),
        lambda: _loop(table, ids),
        lambda: _rows(table, ids[:, 0]),
    )


def in_a_case(table, ids, batch):
    branches = [
        lambda: _rows(table, ids[:, 0]),
        lambda: tf.ones([BATCH_SIZE, DIM]),
        lambda: tf.zeros([BATCH_SIZE, DIM]),
    ]
    return tf.switch_case(batch.drawn(lambda rng: rng.integers(3), tf.int32, []), branches)


def in_a_loop_in_a_function(table, ids, batch):
    return tf.function(lambda: _loop(table, ids), autograph=False)()
