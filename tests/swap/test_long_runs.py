"""A hundred steps from a static checkpoint: long enough for any drift to show."""

import pytest
import tensorflow.compat.v1 as tf
from harness import ROWS, assert_matches_stock, make_table, train

OPTIMIZERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(0.1),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
    "ftrl": lambda: tf.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
    "adam": lambda: tf.train.AdamOptimizer(0.01),
}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("strategy", ["mod", "div"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_hundred_steps(optimizer, strategy, parts):
    def model(batch):
        table, bias = make_table(parts=parts), make_table("bias", [ROWS], parts)
        ids, repeated_ids = batch.ids(), batch.ids(3, dtype=tf.int32)
        return train(
            tf.nn.embedding_lookup(table, ids, strategy),
            tf.nn.embedding_lookup(table, repeated_ids, strategy) / 2,
            tf.nn.embedding_lookup(bias, ids, strategy),
            optimizer=OPTIMIZERS[optimizer](),
        )

    assert_matches_stock(model, dynamic=["table", "bias"], steps=100)


def test_adam_keeps_moving_rows_that_are_seldom_or_never_seen_again():
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(shape=[2000, 3]), batch.ids(2000))
        return train(rows, optimizer=tf.train.AdamOptimizer(0.01))

    assert_matches_stock(model, dynamic=["table"], steps=400)
