"""tf-slim's layers, regularizers and training loops."""

import tensorflow.compat.v1 as tf
import tf_slim as slim
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    distinct_rows,
    fresh_graph,
    loss_of,
    make_table,
    table_of,
    train,
)


def lookup(ids, **arguments):
    table = slim.model_variable("table", [ROWS, DIM], **arguments)
    return tf.nn.embedding_lookup(table, ids)


def test_regularized_dense_layers():
    def model(batch):
        rows = lookup(batch.ids(shape=[3]))
        hidden = slim.fully_connected(rows, 3, weights_regularizer=slim.l2_regularizer(0.1))
        return train(hidden, penalty=tf.losses.get_regularization_loss())

    assert_matches_stock(model, dynamic=["table"])


def test_create_train_op_with_batch_norm_clipping_and_multipliers():
    def model(batch):
        rows = lookup(batch.ids(), partitioner=tf.fixed_size_partitioner(2))
        hidden = slim.batch_norm(rows, decay=0.5)
        return slim.learning.create_train_op(
            loss_of(hidden),
            tf.train.MomentumOptimizer(0.1, 0.9),
            clip_gradient_norm=0.5,
            gradient_multipliers={"table/part_0": 2.0},
            summarize_gradients=True,
        )

    assert_matches_stock(model, dynamic=["table"], crashes_on_stock=True)


def test_optimize_loss():
    def model(batch):
        loss = loss_of(tf.nn.embedding_lookup(make_table(), batch.ids()))
        step = tf.train.get_or_create_global_step()
        return slim.optimize_loss(
            loss, step, 0.05, "Adam", clip_gradients=0.5, summaries=slim.OPTIMIZER_SUMMARIES
        )

    assert_matches_stock(model, dynamic=["table"], crashes_on_stock=True)


def test_regularizer_on_the_table():
    def model(batch):
        rows = lookup(batch.ids(), regularizer=slim.l2_regularizer(0.1))
        return train(rows, penalty=tf.losses.get_regularization_loss())

    assert_matches_stock(model, dynamic=["table"])


def test_learning_train_saves_and_resumes(tmp_path):
    def loss_after(steps, folder):
        rows = tf.nn.embedding_lookup(table_of(distinct_rows(ROWS, DIM)), [3, 20, 3])
        train_op = slim.learning.create_train_op(loss_of(rows), tf.train.AdagradOptimizer(0.1))
        # The Supervisor's timer threads crash unless eager execution is off for the whole process.
        no_timers = {"save_summaries_secs": 0, "save_interval_secs": 0}
        return slim.learning.train(
            train_op, str(tmp_path / folder), number_of_steps=steps, **no_timers
        )

    # `create_train_op` crashes without the patches, so the oracle has them, and no table.
    with fresh_graph({"exclude": ".*"}):
        expected = loss_after(6, "static")
    for steps in (3, 6):
        with fresh_graph(install={}):
            actual = loss_after(steps, "swapped")
            assert_decisions(dynamic=["table"])
    assert_close(actual, expected)
