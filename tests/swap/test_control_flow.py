"""Table handles that pass through Switch and Enter, or that If and While capture."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    Batch,
    InTurn,
    assert_matches_stock,
    forms,
    initialized_session,
    loss_of,
    make_table,
    train,
)
from harness.forms import LENGTH
from harness.optimizers import OPTIMIZERS

import tfra_compat


@pytest.fixture(
    params=[{}, {"control_flow_v2": False}, {"control_flow_v2": False, "ref_variables": True}],
    ids=["v2", "v1", "v1_ref"],
)
def kind(request):
    return request.param


LOOPS = [forms.in_while_loop, forms.in_map_fn, forms.in_dynamic_rnn]


def trained_through(lookup, optimizer="adagrad", parts=2):
    def model(batch):
        rows = lookup(make_table(parts=parts), batch.ids(shape=[LENGTH]), batch)
        return train(rows, optimizer=OPTIMIZERS[optimizer]())

    return model


def test_training_through_a_cond(kind):
    assert_matches_stock(trained_through(forms.in_both_branches), dynamic=["table"], **kind)


@pytest.mark.parametrize("ref_variables", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_training_through_a_v1_loop(loop, ref_variables):
    assert_matches_stock(
        trained_through(loop), dynamic=["table"], control_flow_v2=False, ref_variables=ref_variables
    )


V1, REFS = {"control_flow_v2": False}, {"ref_variables": True}


@pytest.mark.parametrize(
    ("form", "optimizer", "parts", "behaviour"),
    [
        (forms.in_while_loop, "momentum", None, {}),
        (forms.in_while_loop, "adam", 2, REFS),
        (forms.in_map_fn, "ftrl", 2, {}),
        (forms.in_map_fn, "keras_sgd", None, {}),
        (forms.in_dynamic_rnn, "keras_adam", 2, {}),
        (forms.in_dynamic_rnn, "keras_adagrad", None, {}),
        (forms.in_nested_loops, "sgd", None, {}),
        (forms.in_a_branch_in_a_loop, "rmsprop", 2, {}),
        (forms.in_a_branch_in_a_loop, "adam", None, V1),
        (forms.in_a_loop_in_a_branch, "adagrad", None, {}),
        (forms.in_a_loop_or_else_directly, "keras_adadelta", None, {}),
        (forms.in_a_loop_in_a_function, "keras_amsgrad", None, {}),
        (forms.in_one_branch, "momentum", 2, {}),
        (forms.in_one_branch, "keras_adam", None, {}),
        (forms.in_one_branch, "ftrl", 2, {**V1, **REFS}),
        (forms.in_one_branch, "keras_nadam", None, {}),
        (forms.in_nested_branches, "keras_momentum", None, {}),
        (forms.in_nested_branches, "rmsprop", None, V1),
        (forms.in_a_case, "nesterov", None, {}),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_hundred_steps_with_a_gradient_for_all_rows(form, optimizer, parts, behaviour):
    model = trained_through(form, optimizer, parts)
    assert_matches_stock(model, dynamic=["table"], steps=100, **behaviour)


def test_loop_beside_a_lookup_a_penalty_and_a_second_table():
    def model(batch):
        tables, ids = [make_table(parts=2), make_table("other")], batch.ids(shape=[LENGTH])

        def both(each):
            return tf.nn.embedding_lookup(tables[0], each, "div") * tf.gather(tables[1], each)

        rows = tf.map_fn(both, ids, tf.float32), forms.in_one_branch(tables[0], ids, batch)
        return train(*rows, penalty=tf.nn.l2_loss(tables[0]) / 8)

    assert_matches_stock(model, dynamic=["table", "other"], steps=10)


def test_sparse_rules_take_a_loops_gradient_without_visiting_all_rows():
    ops = assert_matches_stock(trained_through(forms.in_map_fn), dynamic=["table"])
    assert "TfraCompatUpdate" in ops
    assert "TfraCompatSweep" not in ops


def test_loop_that_also_reads_all_rows_stays_static():
    def model(batch):
        table = make_table(parts=None)

        def logits(each):
            return tf.matmul(tf.nn.embedding_lookup(table, each), table, transpose_b=True)

        return train(tf.map_fn(logits, batch.ids(shape=[LENGTH]), tf.float32))

    assert_matches_stock(model, static={"table": r"\.py:\d+"})


def test_zero_rows_that_get_noise_are_kept():
    def model(batch):
        table = make_table(parts=None)
        rows = forms.in_one_branch(table, batch.ids(shape=[LENGTH]), batch)
        [gradient] = tf.gradients(loss_of(rows), table)
        noisy = tf.IndexedSlices(gradient.values + 0.1, gradient.indices, gradient.dense_shape)
        return rows, tf.train.AdagradOptimizer(0.1).apply_gradients([(noisy, table)])

    assert_matches_stock(model, dynamic=["table"], steps=8)


def test_what_comes_too_late_for_the_zero_rows_is_refused():
    tfra_compat.install()
    batch, table = Batch(), make_table(parts=None)
    rows = forms.in_one_branch(table, batch.ids(shape=[LENGTH]), batch)
    [gradient] = tf.gradients(loss_of(rows), table)
    step = tf.train.AdagradOptimizer(0.1).apply_gradients([(gradient, table)])
    with initialized_session() as session:
        with pytest.raises(ValueError, match="no longer lists every row"):
            session.run(gradient.values, batch.feeds(0))
        count = tf.size(gradient.indices)
        for _ in range(2):
            with pytest.raises(tf.errors.OpError, match="needs a zero gradient for all its rows"):
                session.run(tf.identity(count), batch.feeds(0))
        session.run(step, batch.feeds(0))


def test_optimizer_that_comes_after_a_loops_gradient_has_run_is_refused():
    tfra_compat.install()
    batch, table = Batch(), make_table(parts=None)
    rows = forms.in_map_fn(table, batch.ids(shape=[LENGTH]), batch)
    [gradient] = tf.gradients(loss_of(rows), table)
    with initialized_session() as session:
        assert np.abs(session.run(gradient, batch.feeds(0))).max() > 0
        step = tf.train.GradientDescentOptimizer(0.1).apply_gradients([(gradient, table)])
        with pytest.raises(tf.errors.OpError, match="Build the whole graph before"):
            session.run(step, batch.feeds(0))


@pytest.mark.parametrize("loop", LOOPS)
def test_reading_in_a_v2_loop(loop):
    def model(batch):
        table, ids = make_table(parts=2), batch.ids(shape=[LENGTH])
        return InTurn(train(tf.nn.embedding_lookup(table, ids, "div")), loop(table, ids, batch))

    assert_matches_stock(model, dynamic=["table"])


def test_lookup_in_one_branch_of_a_cond_in_a_loop(kind):
    def model(batch):
        table, ids = make_table(parts=2), batch.ids()

        def row_if_odd(one_id):
            return tf.cond(
                one_id % 2 > 0, lambda: tf.nn.embedding_lookup(table, one_id), lambda: tf.zeros(DIM)
            )

        rows = tf.map_fn(row_if_odd, ids, tf.float32)
        return InTurn(train(tf.nn.embedding_lookup(table, ids)), rows)

    assert_matches_stock(model, dynamic=["table"], **kind)


def test_update_in_a_cond(kind):
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=2), batch.ids())
        optimizer = tf.train.AdamOptimizer(0.05)
        pairs = optimizer.compute_gradients(tf.nn.l2_loss(rows))
        update = tf.cond(batch.flag(), lambda: optimizer.apply_gradients(pairs), tf.no_op)
        return rows, tf.group(update)

    assert_matches_stock(model, dynamic=["table"], steps=8, **kind)


def test_lookup_in_a_tf_function():
    def model(batch):
        table = make_table(parts=2)
        lookup = tf.function(lambda ids: tf.nn.embedding_lookup(table, ids), autograph=False)
        return train(lookup(batch.ids()))

    assert_matches_stock(model, dynamic=["table"])
