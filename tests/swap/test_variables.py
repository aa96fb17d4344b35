"""Every way to declare a table, and the variables around it that are not tables."""

import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    assert_script_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    train,
)
from tensorflow.python.ops import partitioned_variables

import tfra_compat


def min_max(max_partitions):
    return tf.min_max_variable_partitioner(max_partitions, min_slice_size=16)


PARTITIONERS = {
    "on_the_scope": (min_max(3), None),
    "on_both": (min_max(2), min_max(4)),
    "no_parameter_server": (None, min_max(0)),
    "fixed_size": (None, tf.fixed_size_partitioner(5)),
    "axis_size": (None, tf.variable_axis_size_partitioner(100)),
    "private_import": (None, partitioned_variables.min_max_variable_partitioner(3, 0, 16)),
}


@pytest.mark.parametrize("name", PARTITIONERS)
def test_partitioner_with_auto_reuse(name):
    on_scope, on_variable = PARTITIONERS[name]

    def tower(ids):
        with tf.variable_scope("shared", partitioner=on_scope, reuse=tf.AUTO_REUSE):
            table = tf.get_variable("table", [ROWS, DIM], partitioner=on_variable)
        return tf.nn.embedding_lookup(table, ids)

    assert_matches_stock(
        lambda batch: train(tower(batch.ids()), tower(batch.ids())), dynamic=["shared/table"]
    )


@pytest.mark.parametrize("ref_variables", [False, True])
def test_plain_variable(ref_variables):
    def model(batch):
        table = tf.Variable(tf.random_uniform([ROWS, DIM], -1, 1))
        return train(tf.nn.embedding_lookup(table, batch.ids()))

    assert_matches_stock(model, dynamic=["Variable"], ref_variables=ref_variables)


@pytest.mark.parametrize("ref_variables", [False, True])
def test_dense_variables_under_the_same_partitioner_are_untouched(ref_variables):
    def model(batch):
        with tf.variable_scope("net", partitioner=tf.min_max_variable_partitioner(2, 0, 1)):
            rows = tf.nn.embedding_lookup(tf.get_variable("table", [ROWS, DIM]), batch.ids())
            hidden = rows @ tf.get_variable("kernel", [DIM, 6]) + tf.get_variable("bias", [6])
            attention = tf.get_variable("attention", [2, 6, 3])
            hidden = tf.einsum("bi,hij->bj", tf.tanh(hidden), tf.convert_to_tensor(attention))
            hidden = tf.layers.batch_normalization(hidden, training=False)
        return train(hidden)

    assert_matches_stock(model, dynamic=["net/table"], ref_variables=ref_variables)


def test_one_and_three_dimensional_and_frozen_tables():
    def model(batch):
        ids = batch.ids()
        matrices = tf.nn.embedding_lookup(make_table("matrices", [ROWS, 2, 3]), ids)
        bias = tf.nn.embedding_lookup(make_table("bias", [ROWS]), ids)
        prior = tf.nn.embedding_lookup(make_table("prior", [ROWS], trainable=False), ids)
        return train(matrices + (bias + prior)[:, None, None])

    assert_matches_stock(model, dynamic=["matrices", "bias", "prior"])


def test_one_row_per_partition():
    def model(batch):
        return train(tf.nn.embedding_lookup(make_table(shape=[3, DIM]), batch.ids(3)))

    assert_matches_stock(model, dynamic=["table"])


def test_python_objects_are_those_of_stock():
    def describe():
        with tf.device(tf.train.replica_device_setter(ps_tasks=2)):
            table = make_table(collections=[tf.GraphKeys.GLOBAL_VARIABLES, "mine"])
            train(tf.nn.embedding_lookup(table, [1, 2]))
        return {
            "table": (type(table), table.name, table.dtype, table.get_shape().as_list()),
            "parts": [part.name for part in table._get_variable_list()],
            "collection": [each.name for each in tf.get_collection("mine")],
            "all": [
                (type(each), each.name, each.device, each.shape.as_list(), each.trainable)
                for each in tf.global_variables()
            ],
        }

    with fresh_graph():
        expected = describe()
    tfra_compat.install()
    assert describe() == expected
    assert_decisions(dynamic=["table"])


@pytest.mark.parametrize(("parts_before", "parts_after"), [(None, 3), (3, None)])
def test_one_checkpoint_serves_with_and_without_a_partitioner(parts_before, parts_after, tmp_path):
    def build(parts):
        rows = tf.nn.embedding_lookup(make_table(parts=parts), tf.range(ROWS), "div")
        assert_decisions(dynamic=["table"])
        return rows, train(tf.gather(rows, [1, 20, 20]))["train"]

    with fresh_graph(install={}):
        rows, step = build(parts_before)
        with initialized_session() as session:
            session.run(step)
            path = tf.train.Saver().save(session, str(tmp_path / "model"))
            session.run(step)
            expected = session.run(rows)
    with fresh_graph(install={}):
        rows, step = build(parts_after)
        with tf.Session() as session:
            tf.train.Saver().restore(session, path)
            session.run(step)
            assert_close(session.run(rows), expected)


@pytest.mark.parametrize("target", [lambda table: "table", list], ids=["name", "partitions"])
def test_init_from_checkpoint(target, tmp_path):
    table_of(distinct_rows(ROWS, DIM), "old")
    with initialized_session() as session:
        path = tf.train.Saver().save(session, str(tmp_path / "model"))

    def script():
        table = make_table()
        tf.train.init_from_checkpoint(path, {"old": target(table)})
        step = train(tf.nn.embedding_lookup(table, [3, 20, 3]))
        session = initialized_session()
        return session, [session.run(step) for _ in range(2)]

    assert_script_matches_stock(script, dynamic=["table"])


def test_trained_variable_that_is_named_like_a_slot_is_none():
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=None), batch.ids())
        context = tf.gather(make_table("table/context", parts=None), batch.ids())
        return train(rows, context, optimizer=tf.train.AdagradOptimizer(0.1))

    assert_matches_stock(model, dynamic=["table", "table/context"])
