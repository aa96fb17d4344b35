"""Optimizers, and what legacy code does between computing gradients and applying them."""

import pytest
import tensorflow.compat.v1 as tf
from harness import DIM, ROWS, InTurn, assert_matches_stock, loss_of, make_table, train
from harness.optimizers import OPTIMIZERS, TRAIN_OPTIMIZERS


def lookup(batch, **arguments):
    return tf.nn.embedding_lookup(make_table(parts=2, **arguments), batch.ids())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    assert_matches_stock(
        lambda batch: train(lookup(batch), optimizer=OPTIMIZERS[name]()), dynamic=["table"]
    )


@pytest.mark.parametrize("name", TRAIN_OPTIMIZERS)
def test_optimizer_on_ref_variable(name):
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=None), batch.ids())
        return train(rows, optimizer=OPTIMIZERS[name]())

    assert_matches_stock(model, dynamic=["table"], ref_variables=True)


@pytest.mark.parametrize("dtype", [tf.float64, tf.float16, tf.bfloat16], ids=lambda each: each.name)
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tf.train.GradientDescentOptimizer(0.5),
        lambda: tf.train.AdagradOptimizer(0.25),
        # The default beta2 and epsilon round to 1 and 0 in the narrow types.
        lambda: tf.train.AdamOptimizer(0.125, 0.5, 0.75, 0.125),
    ],
    ids=["sgd", "adagrad", "adam"],
)
def test_dtype(optimizer, dtype):
    assert_matches_stock(
        lambda batch: train(lookup(batch, dtype=dtype), optimizer=optimizer()), dynamic=["table"]
    )


def clip_values(gradient):
    values = tf.clip_by_value(gradient.values, -0.2, 0.2)
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)


CLIPPING = {
    "global_norm": lambda gradients: tf.clip_by_global_norm(gradients, 0.5)[0],
    "norm": lambda gradients: [tf.clip_by_norm(each, 0.3) for each in gradients],
    "value": lambda gradients: [clip_values(each) for each in gradients],
}


@pytest.mark.parametrize("clipping", CLIPPING)
def test_gradient_clipping(clipping):
    def model(batch):
        optimizer = tf.train.AdamOptimizer(0.05)
        gradients, variables = zip(*optimizer.compute_gradients(loss_of(lookup(batch))))
        update = optimizer.apply_gradients(zip(CLIPPING[clipping](gradients), variables))
        return update, tf.global_norm(gradients)

    assert_matches_stock(model, dynamic=["table"])


def test_gradients_can_be_fetched_and_summarized():
    def model(batch):
        optimizer = tf.train.AdagradOptimizer(0.1)
        pairs = optimizer.compute_gradients(loss_of(lookup(batch)))
        for gradient, _ in pairs:
            tf.summary.histogram("values", gradient.values)
            tf.summary.histogram("densified", gradient)
        return {
            "gradients": [gradient for gradient, _ in pairs],
            "summaries": tf.summary.merge_all().op,
            "train": optimizer.apply_gradients(pairs),
        }

    assert_matches_stock(model, dynamic=["table"])


def test_two_optimizers_with_var_list_by_scope():
    def model(batch):
        ids = batch.ids()
        with tf.variable_scope("wide"):
            wide = tf.nn.embedding_lookup(make_table(shape=[ROWS, 1]), ids)
        with tf.variable_scope("deep"):
            deep = tf.nn.embedding_lookup(make_table(), ids) @ make_table("kernel", [DIM, 1])
        loss = loss_of(wide + deep)
        return [
            loss,
            tf.train.FtrlOptimizer(0.1).minimize(loss, var_list=tf.trainable_variables("wide")),
            tf.train.AdamOptimizer(0.05).minimize(loss, var_list=tf.trainable_variables("deep")),
        ]

    assert_matches_stock(model, dynamic=["wide/table", "deep/table"])


def test_two_optimizers_take_turns_on_one_table():
    def model(batch):
        rows = lookup(batch)
        optimizers = [tf.train.AdamOptimizer(0.05), tf.train.MomentumOptimizer(0.1, 0.9)]
        return InTurn(*(train(rows, optimizer=optimizer) for optimizer in optimizers))

    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_slots_are_initialized_again_during_training(name):
    def model(batch):
        optimizer = OPTIMIZERS[name]()
        step = train(lookup(batch), optimizer=optimizer)
        return InTurn(step, tf.variables_initializer(optimizer.variables()), step)

    assert_matches_stock(model, dynamic=["table"])
