"""The two options that change the arithmetic, both so that only the batch's rows move."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim
from harness import (
    DIM,
    ROWS,
    Batch,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    assert_ran_on_tables,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
    table_of,
    tracing,
    train,
)

import tfra_compat

START = distinct_rows(ROWS, DIM)
STEPS = 8
RATE, BETA1, BETA2, EPSILON = 0.05, 0.75, 0.875, 1e-3


def lazy_adam_in_numpy(batches, amsgrad):
    """The loss is half the sum of the squares of the rows that are looked up."""
    rows = START.astype(np.float64)
    first, second, largest = np.zeros((3, *rows.shape))
    for step, batch in enumerate(batches, 1):
        ids, counts = np.unique(batch, return_counts=True)
        gradient = rows[ids] * counts[:, None]
        first[ids] = BETA1 * first[ids] + (1 - BETA1) * gradient
        second[ids] = BETA2 * second[ids] + (1 - BETA2) * gradient**2
        largest[ids] = np.maximum(largest[ids], second[ids]) if amsgrad else second[ids]
        rate = RATE * np.sqrt(1 - BETA2**step) / (1 - BETA1**step)
        rows[ids] -= rate * first[ids] / (np.sqrt(largest[ids]) + EPSILON)
    return [each.astype(np.float32) for each in (rows, first, second)]


@pytest.mark.parametrize("kind", ["train", "keras", "amsgrad"])
def test_lazy_adam(kind):
    tfra_compat.install(lazy_adam=True)
    table, ids = table_of(START), tf.placeholder(tf.int64, [None])
    loss = tf.nn.l2_loss(tf.nn.embedding_lookup(table, ids, "div"))
    if kind == "train":
        optimizer = tf.train.AdamOptimizer(RATE, BETA1, BETA2, EPSILON)
    else:
        optimizer = tf.keras.optimizers.legacy.Adam(RATE, BETA1, BETA2, EPSILON, kind == "amsgrad")
    step = minimize(loss, optimizer)
    slots = [[optimizer.get_slot(part, name) for part in table] for name in "mv"]
    batches = np.random.default_rng(0).integers(ROWS, size=(20, 8))

    with initialized_session() as session:
        for batch in batches:
            session.run(step, {ids: batch})
        actual = [np.concatenate(parts) for parts in session.run([list(table), *slots])]
    assert_decisions(dynamic=["table"])
    assert_close(actual, lazy_adam_in_numpy(batches, kind == "amsgrad"))


def test_options_of_one_table_leave_the_others_exact():
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(), batch.ids())
        # With every row in every batch, lazy Adam is exact.
        every_row = tf.nn.embedding_lookup(make_table("lazy"), tf.range(ROWS))
        return train(rows, every_row, optimizer=tf.train.AdamOptimizer(RATE))

    tables = {"table": tfra_compat.TableOptions(lazy_adam=False)}
    assert_matches_stock(model, dynamic=["table", "lazy"], lazy_adam=True, tables=tables)


def with_regularizer(regularizer):
    def declare(parts):
        table = table_of(START, parts=parts, regularizer=regularizer)
        return table, tf.losses.get_regularization_loss()

    return declare


def with_penalty(penalty):
    def declare(parts):
        table = table_of(START, parts=parts)
        return table, penalty(table)

    return declare


PENALTIES = {
    "slim_l2": with_regularizer(slim.l2_regularizer(0.3)),
    "slim_l1": with_regularizer(slim.l1_regularizer(0.3)),
    "keras_l1_l2": with_regularizer(tf.keras.regularizers.l1_l2(0.1, 0.2)),
    "l2_loss": with_penalty(lambda table: 0.3 * tf.nn.l2_loss(table)),
    "l2_loss_of_all_variables": with_penalty(
        lambda table: 0.3 * tf.add_n([tf.nn.l2_loss(each) for each in tf.trainable_variables()])
    ),
}


def assert_penalty_moves_only_the_batch(declare, optimizer, parts=3, ref_variables=False):
    """The oracle takes stock's dense step, and then puts back the rows outside the batch."""

    def run(after_step):
        batch = Batch()
        table, penalty = declare(parts)
        ids = batch.ids(shape=[2])
        rows = [tf.nn.embedding_lookup(table, each, "div") for each in tf.unstack(ids, axis=1)]
        step = train(*rows, penalty=penalty, optimizer=optimizer())
        variables = [each for each in tf.global_variables() if each.shape.rank == 2]
        history, trace = [], tracing()
        with initialized_session() as session:
            for number in range(STEPS):
                before = session.run(variables)
                touched, outputs, _ = session.run(
                    [ids, rows, step["train"]], batch.feeds(number), **trace
                )
                after_step(session, variables, before, touched)
                history.append([outputs, session.run(variables)])
        return history, trace["run_metadata"]

    def put_back(session, variables, before, touched):
        for variable, old in zip(variables, before):
            offset = variable._save_slice_info.var_offset[0] if parts else 0
            in_batch = np.isin(offset + np.arange(len(old)), touched)[:, None]
            variable.load(np.where(in_batch, session.run(variable), old), session)

    with fresh_graph(ref_variables=ref_variables):
        expected, _ = run(put_back)
    with fresh_graph({"regularize": "touched", "lazy_adam": True}, ref_variables):
        actual, run_metadata = run(lambda *_: None)
        assert_decisions(dynamic=["table"])
        assert_ran_on_tables(run_metadata, ["table"])
    assert_close(actual, expected)


@pytest.mark.parametrize("name", PENALTIES)
def test_penalty(name):
    assert_penalty_moves_only_the_batch(PENALTIES[name], lambda: tf.train.AdagradOptimizer(0.1))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tf.train.GradientDescentOptimizer(0.1),
        lambda: tf.train.MomentumOptimizer(0.1, 0.9),
        lambda: tf.train.FtrlOptimizer(0.1),
        lambda: tf.train.RMSPropOptimizer(0.05),
        lambda: tf.train.AdamOptimizer(RATE),
        lambda: tf.keras.optimizers.legacy.Adam(RATE),
    ],
    ids=["sgd", "momentum", "ftrl", "rmsprop", "adam", "keras_adam"],
)
def test_penalty_under_optimizer(optimizer):
    assert_penalty_moves_only_the_batch(PENALTIES["l2_loss"], optimizer, parts=None)


def test_penalty_on_ref_variables():
    assert_penalty_moves_only_the_batch(
        PENALTIES["slim_l2"], lambda: tf.train.AdamOptimizer(RATE), ref_variables=True
    )


def test_value_of_the_penalty_covers_each_row_of_the_batch_once():
    tfra_compat.install(tables={"table": tfra_compat.TableOptions(regularize="touched")})
    table = make_table(shape=[100_000, DIM], regularizer=tf.nn.l2_loss)
    ids = tf.placeholder(tf.int64, [None])
    rows = tf.nn.embedding_lookup(table, ids)
    penalty = tf.losses.get_regularization_loss()
    step = train(rows, penalty=penalty)
    with initialized_session() as session:
        for batch in ([4, 99_999, 4, 10**12], [4, 5]):
            before = session.run(rows, {ids: np.unique(batch)})
            value, _ = session.run([penalty, step], {ids: batch})
            assert_close(value, np.float32(np.square(before).sum() / 2))


@pytest.mark.parametrize("name", ["slim_l2", "keras_l1_l2", "l2_loss"])
@pytest.mark.parametrize("can_train", [True, False], ids=["training_graph", "evaluation_graph"])
def test_run_that_does_not_train_reports_the_whole_penalty(name, can_train):
    def evaluate(install):
        with fresh_graph(install):
            batch, (table, penalty) = Batch(), PENALTIES[name](3)
            loss = loss_of(tf.nn.embedding_lookup(table, batch.ids())) + penalty
            if can_train:
                minimize(loss)
            with initialized_session() as session:
                alone = session.make_callable(penalty)()
                values = [alone, session.run(loss, batch.feeds(0))]
            if install:
                assert_decisions(dynamic=["table"])
            return values

    assert_close(evaluate({"regularize": "touched"}), evaluate(None))


def test_run_that_trains_does_not_sum_the_table():
    tfra_compat.install(regularize="touched")
    batch, (table, penalty), trace = Batch(), PENALTIES["slim_l2"](3), tracing()
    step = train(tf.nn.embedding_lookup(table, batch.ids(), "div"), penalty=penalty)
    with initialized_session() as session:
        session.run(step["train"], batch.feeds(0), **trace)
        value, rows = session.run([penalty, list(table)])
    assert_close(value, np.float32(0.15 * np.square(np.concatenate(rows)).sum()))
    ops = {node.op for graph in trace["run_metadata"].partition_graphs for node in graph.node}
    assert "TfraCompatUpdate" in ops
    assert ops.isdisjoint(["TfraCompatSum", "TfraCompatSweep"])


def test_other_dense_gradients_still_keep_the_table_static():
    def model(batch):
        table = make_table()
        rows = tf.nn.embedding_lookup(table, batch.ids())
        return train(tf.matmul(rows, table, transpose_b=True), penalty=tf.nn.l2_loss(table))

    assert_matches_stock(model, static={"table": r"\.py:\d+"}, regularize="touched")
