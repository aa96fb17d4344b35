"""Tables that stay static: they give stock's numbers, and the report says why."""

import inspect

import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    InTurn,
    assert_decisions,
    assert_matches_stock,
    initialized_session,
    make_table,
    train,
)

import tfra_compat
from tfra_compat import versions

SOURCE_LINE = r"\w\.py:\d+"
DENSE_USE = ["MatMul|ResourceApplyAdagrad", SOURCE_LINE]


def lookup(table, batch):
    return tf.nn.embedding_lookup(table, batch.ids())


def test_table_tied_to_the_output_softmax_leaves_its_neighbour_swapped():
    def model(batch):
        tied = make_table("tied")
        hidden = lookup(tied, batch) + lookup(make_table(), batch)
        return train(tf.nn.softmax(tf.matmul(hidden, tied, transpose_b=True)))

    assert_matches_stock(model, dynamic=["table"], static={"tied": DENSE_USE})


@pytest.mark.skipif(versions.has_estimator(), reason="TensorFlow 2.15 has no bad_indices_policy")
def test_gather_that_ignores_bad_ids_still_reads_zeros_for_them():
    def model(batch):
        table = make_table(parts=None)
        places = tf.stack([batch.ids(), batch.ids() + ROWS], 1)[..., None]
        rows = tf.gather_nd(table, places, bad_indices_policy="IGNORE")
        return InTurn(rows, train(lookup(table, batch)))

    assert_matches_stock(model, dynamic=["table"])


def test_one_hot_matmul_beside_a_lookup():
    def model(batch):
        table = make_table()
        return train(lookup(table, batch), tf.matmul(tf.one_hot(batch.ids(), ROWS), table))

    assert_matches_stock(model, static={"table": DENSE_USE})


def test_one_hot_matmul_alone_suggests_a_lookup():
    def model(batch):
        return train(tf.matmul(tf.one_hot(batch.ids(), ROWS), make_table()))

    assert_matches_stock(model, static={"table": ["MatMul", SOURCE_LINE, "embedding_lookup"]})


@pytest.mark.parametrize(
    ("shape", "parts"), [([ROWS, DIM], None), ([ROWS, DIM], 3), ([ROWS], None)]
)
def test_gather_along_a_negative_first_axis_suggests_axis_zero(shape, parts):
    def model(batch):
        rows = tf.gather(make_table(shape=shape, parts=parts), batch.ids(), axis=-len(shape))
        return train(rows, tf.gather(make_table("kernel"), [0, 1], axis=-1))

    assert_matches_stock(model, static={"table": ["GatherV2", SOURCE_LINE, "axis=0"]})


def test_a_penalty_on_the_norm_of_each_row():
    def model(batch):
        table = make_table()
        return train(lookup(table, batch), penalty=tf.reduce_sum(tf.norm(table, axis=1)))

    assert_matches_stock(model, static={"table": ["all its rows", SOURCE_LINE]})


def test_both_partition_strategies():
    def model(batch):
        table = make_table()
        return train(*(tf.nn.embedding_lookup(table, batch.ids(), each) for each in ("mod", "div")))

    assert_matches_stock(model, static={"table": ["mod", "div"]})


def test_partitioned_by_columns():
    def model(batch):
        table = make_table(parts=None, partitioner=tf.fixed_size_partitioner(2, axis=1))
        return train(tf.gather(table, batch.ids()))

    assert_matches_stock(model, static={"table": []})


def test_gather_of_columns_beside_a_lookup_gives_columns():
    def model(batch):
        table = make_table(parts=None)
        return InTurn(train(lookup(table, batch)), tf.gather(table, batch.ids(DIM), axis=1))

    assert_matches_stock(model, dynamic=["table"])


def test_integer_table():
    def model(batch):
        remap = tf.get_variable("remap", initializer=tf.range(ROWS)[::-1], trainable=False)
        return train(tf.nn.embedding_lookup(make_table(), lookup(remap, batch)))

    assert_matches_stock(model, dynamic=["table"], static={"remap": "not floats"})


def test_reason_names_the_op_and_the_line_that_made_it():
    tfra_compat.install()
    table = make_table(parts=None)
    tf.nn.embedding_lookup(table, [1])
    line = inspect.currentframe().f_lineno + 1
    table.assign_sub(tf.random.normal([ROWS, DIM]))
    assert_decisions(static={"table": ["AssignSubVariableOp", rf"test_static\.py:{line}\b"]})


def test_lookup_that_reaches_no_variable_is_no_table():
    tfra_compat.install()
    tf.nn.embedding_lookup(tf.placeholder(tf.float32, [ROWS, DIM]), [1])
    assert tfra_compat.explain() == []


def test_lookup_inside_a_dataset():
    def model(batch):
        table = make_table(parts=None)
        dataset = tf.data.Dataset.from_tensors(batch.ids())
        dataset = dataset.map(lambda ids: tf.nn.embedding_lookup(table, ids))
        return InTurn(train(lookup(table, batch)), dataset.get_single_element())

    assert_matches_stock(model, static={"table": "MapDataset"})


def two_tables(batch):
    with tf.variable_scope("net"):
        return train(lookup(make_table("users"), batch), lookup(make_table("items"), batch))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"include": "^net/users$"}, "include="),
        ({"exclude": ["nothing", "item"], "strict": True}, "exclude='item'"),
        ({"include": "net/", "exclude": "items$"}, "exclude="),
    ],
)
def test_selection_by_name(options, reason):
    assert_matches_stock(two_tables, dynamic=["net/users"], static={"net/items": reason}, **options)


def test_strict_refuses_to_run_a_table_that_stays_static():
    tfra_compat.install(strict=True)
    table = make_table("tied")
    train(tf.matmul(tf.nn.embedding_lookup(table, [1]), table, transpose_b=True))
    with tf.Session() as session:
        for _ in range(2):
            with pytest.raises(ValueError, match=rf"(?s)tied.*{SOURCE_LINE}"):
                session.run(tf.global_variables_initializer())


def test_strict_accepts_a_static_table_that_is_excluded():
    tfra_compat.install(strict=True, exclude="tied")
    table = make_table("tied")
    step = train(tf.matmul(tf.nn.embedding_lookup(table, [1]), table, transpose_b=True))
    with initialized_session() as session:
        assert session.run(step)["loss"] > session.run(step)["loss"]
    assert_decisions(static={"tied": "exclude="})
