"""Tables that are transformed row by row before their lookup."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    InTurn,
    assert_matches_stock,
    forms,
    initialized_session,
    make_table,
    tracing,
    train,
)
from harness.optimizers import OPTIMIZERS
from harness.programs import late

import tfra_compat

lookup = tf.nn.embedding_lookup


@pytest.mark.parametrize(
    ("name", "optimizer", "parts", "ref_variables"),
    [
        ("scaled", "adam", 3, True),
        ("scaled", "sgd", None, False),
        ("normalised", "momentum", 3, False),
        ("normalised", "keras_adam", None, False),
        ("divided", "adagrad", None, True),
        ("clipped", "keras_sgd", None, False),
        ("learned_scale", "adagrad", 2, False),
        ("standardised", "adadelta", None, True),
        ("softmax", "keras_rmsprop", None, False),
        ("projected", "ftrl", 2, False),
        ("masked", "nesterov", None, False),
        ("first_row_zero", "momentum", 3, False),
        ("first_row_zero", "adam", None, True),
        ("zero_row_ahead", "rmsprop", None, False),
        ("with_features", "adagrad", 2, False),
    ],
)
def test_hundred_steps(name, optimizer, parts, ref_variables):
    def model(batch):
        rows = forms.behind(name)(make_table(parts=parts), batch.ids(shape=[2]), batch)
        return train(rows, optimizer=OPTIMIZERS[optimizer]())

    ops = assert_matches_stock(model, dynamic=["table"], steps=100, ref_variables=ref_variables)
    assert "TfraCompatReadDeclaredRows" not in ops


def test_several_lookups_in_the_sum_of_two_tables_under_a_penalty():
    def model(batch):
        table, other = make_table(parts=None), make_table("other", parts=2)
        whole = tf.nn.l2_normalize(table + other, 1)
        sparse = tf.nn.embedding_lookup_sparse(whole, batch.sparse_ids(), None, combiner="mean")
        rows = lookup(whole, batch.ids(dtype=tf.int32)), sparse, lookup(table, batch.ids())
        return train(*rows, penalty=tf.nn.l2_loss(table) / 8)

    assert_matches_stock(model, dynamic=["table", "other"], steps=10)


def test_each_partition_transformed():
    def model(batch):
        return train(lookup([tf.nn.l2_normalize(each, 1) for each in make_table()], batch.ids()))

    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize(("parts", "ref_variables"), [(None, True), (None, False), (3, False)])
def test_word2vec_with_its_nearest_neighbours(parts, ref_variables):
    def model(batch):
        table = make_table(parts=parts)
        step = train(lookup(table, batch.ids()))
        normalised = table / tf.sqrt(tf.reduce_sum(tf.square(table), 1, keepdims=True))
        probes = lookup(normalised, tf.constant([3, 1, 22]))
        return InTurn(step, (tf.matmul(probes, normalised, transpose_b=True), normalised))

    assert_matches_stock(model, dynamic=["table"], ref_variables=ref_variables)


@pytest.mark.parametrize(("parts", "ref_variables"), [(None, False), (None, True), (2, False)])
def test_evaluation_shares_the_transform_with_training(parts, ref_variables):
    def model(batch):
        whole = tf.nn.l2_normalize(make_table(parts=parts), 1)
        step = train(lookup(whole, batch.ids()))
        probes = lookup(whole, late(tf.range(ROWS)))
        scores = tf.matmul(probes, whole, transpose_b=True)
        # No step may need this one.
        lookup(whole, tf.placeholder(tf.int64, [None]))
        return InTurn(step, scores, (step, probes), (step, scores))

    assert_matches_stock(model, dynamic=["table"], ref_variables=ref_variables)


def test_whole_transform_cannot_be_fetched_with_a_step():
    tfra_compat.install()
    whole = tf.nn.l2_normalize(make_table(parts=None), 1)
    step, trace = train(lookup(whole, [1, 2])), tracing()
    tf.reduce_max(whole)
    with initialized_session() as session:
        session.run(step, **trace)
        with pytest.raises(ValueError, match="keeps no old copy"):
            session.run([step, whole])
    graphs = trace["run_metadata"].partition_graphs
    assert not any(node.op == "TfraCompatReadDeclaredRows" for each in graphs for node in each.node)


def test_reader_that_is_added_to_a_running_step_runs_apart_from_it():
    tfra_compat.install()
    whole = tf.nn.l2_normalize(make_table(parts=None), 1)
    step = train(lookup(whole, [1, 2]))
    with initialized_session() as session:
        session.run(step)
        largest = tf.reduce_max(whole)
        assert session.run(largest) == session.run(whole).max()
        with pytest.raises(ValueError, match="in separate runs"):
            session.run([step, largest])


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: tf.nn.l2_normalize(table, 0),
        lambda table: table - tf.reduce_mean(table, 0),
        lambda table: tf.reshape(table, [DIM, ROWS])[0, :, None] * table,
        lambda table: tf.matmul(tf.eye(ROWS)[::-1], table) + table,
    ],
    ids=["columns", "centred", "reshaped", "propagated"],
)
def test_transform_that_mixes_rows_stays_static(transform):
    def model(batch):
        return train(lookup(transform(make_table(parts=None)), batch.ids()))

    assert_matches_stock(model, static={"table": r"\.py:\d+"})


@pytest.mark.parametrize("ref_variables", [False, True])
def test_copy_that_is_looked_up_after_an_update_keeps_its_old_rows(ref_variables):
    def model(batch):
        table, ids = make_table(parts=None), batch.ids()
        doubled = table * 2
        with tf.control_dependencies([doubled]):
            update = tf.scatter_add(table, ids, tf.ones([tf.size(ids), DIM]))
        with tf.control_dependencies([update]):
            return lookup(doubled, tf.identity(ids))

    assert_matches_stock(model, static={"table": "before"}, ref_variables=ref_variables)


@pytest.mark.parametrize(
    ("transform", "bad_id"),
    [
        (forms.TRANSFORMS["first_row_zero"], -1),
        (lambda table: table[2:10] * 2, 8),
        (lambda table: table[2:] * 2, -1),
        (lambda table: tf.concat([table * 2, tf.zeros([1, DIM])], 0), ROWS + 1),
    ],
)
def test_id_outside_a_slice_or_a_padding_fails(transform, bad_id):
    tfra_compat.install()
    ids = tf.placeholder(tf.int64, [None])
    whole = transform(make_table(parts=None))
    rows = lookup(whole, ids)
    assert [each.dynamic for each in tfra_compat.explain()] == [True]
    with initialized_session() as session:
        np.testing.assert_array_equal(session.run(rows, {ids: [7, 0]}), session.run(whole)[[7, 0]])
        # The padding and the table are both asked for a negative id, and either may fail first.
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, |id -1 is negative"):
            session.run(rows, {ids: [1, bad_id]})
        with pytest.raises(ValueError, match="transformed after their lookup"):
            session.run(rows, {ids: [1], whole: np.zeros(whole.shape)})
