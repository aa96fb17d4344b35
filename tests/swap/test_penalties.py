"""L1 and L2 penalties on all rows, over a hundred steps. Most rows are in no batch."""

from functools import partial

import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim
from harness import DIM, assert_matches_stock, loss_of, make_table
from harness.graphs import without_graph_rewrites
from harness.optimizers import OPTIMIZERS

ROWS, SEEN = 61, 20
_keras = tf.keras.optimizers.legacy
# Grappler would take most of the time of a graph with many tables.
assert_all_match_stock = partial(assert_matches_stock, steps=100, config=without_graph_rewrites())


def step_of(loss, variables, optimizer, clip=list):
    gradients = clip(tf.gradients(loss, variables, gate_gradients=True))
    # In stock TensorFlow, the penalty on a ref variable races with the step.
    with tf.control_dependencies([] if tf.resource_variables_enabled() else [loss]):
        return optimizer.apply_gradients(zip(gradients, variables))


def parts_of(table):
    return [table] if hasattr(table, "op") else list(table)


def penalised(batch, name, penalty, optimizer, parts=None, clip=list, **arguments):
    """A table with a loss and an optimizer of its own, so that one graph can hold many."""
    table = make_table(name, arguments.pop("shape", [ROWS, DIM]), parts, **arguments)
    rows = tf.nn.embedding_lookup(table, batch.ids(SEEN))
    value = penalty(table)
    loss = tf.nn.l2_loss(rows - batch.floats(rows.shape[1:], rows.dtype)) / 8 + value
    return {"penalty": value, "loss": loss, "step": step_of(loss, parts_of(table), optimizer, clip)}


def l2(table):
    return 0.03 * tf.nn.l2_loss(table)


def collected(table):
    return tf.losses.get_regularization_loss(parts_of(table)[0].op.name.split("/")[0] + "/")


SPELLINGS = {
    "slim_l1_l2": {"penalty": collected, "regularizer": slim.l1_l2_regularizer(0.002, 0.02)},
    "keras_l1_l2": {"penalty": collected, "regularizer": tf.keras.regularizers.l1_l2(0.002, 0.02)},
    "l2_loss": {"penalty": l2},
    "product": {"penalty": lambda t: tf.reduce_sum(0.01 * tf.multiply(t, t))},
    "power": {"penalty": lambda t: 0.01 * tf.reduce_sum(tf.pow(t, 2))},
    "mean": {"penalty": lambda t: tf.reduce_mean(tf.square(t))},
    "by_rows": {"penalty": lambda t: tf.reduce_mean(tf.reduce_sum(tf.square(t), 1))},
    "norm": {"penalty": lambda t: 0.1 * tf.norm(t)},
    "flat": {"penalty": lambda t: l2(tf.reshape(t, [-1]))},
    "bias": {"penalty": l2, "shape": [ROWS]},
    "wide_rows": {"penalty": l2, "shape": [ROWS, 3, 200]},
}


@pytest.mark.parametrize(
    ("names", "parts", "ref_variables"),
    [(list(SPELLINGS), None, True), (["keras_l1_l2", "power", "by_rows"], 2, False)],
    ids=["whole", "partitioned"],
)
def test_spellings(names, parts, ref_variables):
    def model(batch):
        optimizer = tf.train.AdagradOptimizer(0.1)
        return {
            name: penalised(batch, name, optimizer=optimizer, parts=parts, **SPELLINGS[name])
            for name in names
        }

    assert_all_match_stock(model, dynamic=names, ref_variables=ref_variables)


def steady(name):
    """At their usual rate these swing an unseen row about zero, which magnifies any rounding."""
    if name == "adam":
        return tf.train.AdamOptimizer(0.002, 0.8, 0.95, 1e-4)
    make = OPTIMIZERS[name]
    swings = any(each in name for each in ("rmsprop", "adam", "amsgrad"))
    return make.func(0.0005, *make.args[1:], **make.keywords) if swings else make()


@pytest.mark.parametrize("first", range(3))
def test_optimizers(first):
    names = {f"under_{name}": name for name in list(OPTIMIZERS)[first::3]}

    def model(batch):
        # A centered optimizer divides by the variance of the gradient.
        strength = 1 + 0.9 * batch.floats()[0]
        return {
            table: penalised(batch, table, lambda each: strength * l2(each), steady(name))
            for table, name in names.items()
        }

    assert_all_match_stock(model, dynamic=names)


CLIPS = {
    "by_value": lambda gradients: [tf.clip_by_value(each, -0.02, 0.1) for each in gradients],
    "by_norm": lambda gradients: [tf.clip_by_norm(each, 0.4) for each in gradients],
    "by_global_norm": lambda gradients: tf.clip_by_global_norm(gradients, 0.7)[0],
}


@pytest.mark.parametrize(("parts", "ref_variables"), [(2, False), (None, True)])
def test_clipping(parts, ref_variables):
    def model(batch):
        optimizer = partial(tf.train.MomentumOptimizer, 0.1, 0.5)
        return {name: penalised(batch, name, l2, optimizer(), parts, CLIPS[name]) for name in CLIPS}

    assert_all_match_stock(model, dynamic=CLIPS, ref_variables=ref_variables)


def test_keras_clips_tables_and_dense_weights_together():
    def model(batch):
        tables = [make_table(name, [ROWS, DIM], None) for name in ("first", "second")]
        kernel = tf.get_variable("kernel", [DIM, 2])
        rows = [tf.matmul(tf.gather(each, batch.ids(SEEN)), kernel) for each in tables * 2]
        loss = loss_of(*rows) + sum(map(l2, tables))
        optimizer = _keras.SGD(0.1, 0.5, global_clipnorm=1.0)
        return loss, optimizer.minimize(loss, [*tables, kernel], tape=_Gradients())

    assert_matches_stock(model, dynamic=["first", "second"], steps=100)


class _Gradients:
    """Stands in for a tape, in a graph."""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def gradient(self, loss, variables, _):
        return tf.gradients(loss, variables)


@pytest.mark.parametrize("dtype", [tf.float64, tf.float16])
def test_types(dtype):
    def model(batch):
        return penalised(batch, "table", l2, tf.train.GradientDescentOptimizer(0.25), dtype=dtype)

    assert_matches_stock(model, dynamic=["table"], steps=4)


def test_slim_with_summaries_of_the_gradient():
    def model(batch):
        table = make_table(shape=[ROWS, DIM], regularizer=slim.l2_regularizer(0.02))
        loss = loss_of(tf.nn.embedding_lookup(table, batch.ids(SEEN)))
        loss += tf.losses.get_regularization_loss()
        step = slim.optimize_loss(
            loss,
            tf.train.get_or_create_global_step(),
            0.1,
            "Adagrad",
            clip_gradients=1.0,
            summaries=["gradients", "gradient_norm", "global_gradient_norm"],
        )
        return step, tf.size(tf.summary.merge_all())

    assert_matches_stock(model, dynamic=["table"], crashes_on_stock=True)
