"""Elementwise updates of a table with its slots. Most rows are in no batch."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    InTurn,
    assert_decisions,
    assert_matches_stock,
    assert_script_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    table_of,
)
from harness.graphs import without_graph_rewrites

import tfra_compat

ROWS, SEEN = 61, 20
each_kind_of_variable = pytest.mark.parametrize("ref_variables", [False, True])


def table_and_loss(batch, name="table", l2=0.0):
    table = make_table(name, [ROWS, DIM], None)
    loss = tf.nn.l2_loss(tf.nn.embedding_lookup(table, batch.ids(SEEN)) - batch.floats([DIM])) / 8
    return table, loss + l2 * tf.nn.l2_loss(table) if l2 else loss


def gradient_of(loss, table):
    """In stock TensorFlow, the penalty on a ref variable would otherwise race with the step."""
    with tf.control_dependencies([] if tf.resource_variables_enabled() else [loss]):
        return tf.gradients(loss, table, tf.ones([]))


def like(table, name):
    zeros = tf.zeros_initializer()
    return tf.get_variable(name, table.shape, initializer=zeros, trainable=False)


def adam_w(table, gradient, trust=False):
    """As BERT writes it: every new value comes from the old ones, and the writes have no order."""
    m, v = (like(table, f"{table.op.name}/adam_{each}") for each in "mv")
    next_m = tf.multiply(0.9, m) + tf.multiply(0.1, gradient)
    next_v = tf.multiply(0.99, v) + tf.multiply(0.01, tf.square(gradient))
    update = next_m / (tf.sqrt(next_v) + 1e-3) + 0.05 * table
    if trust:
        update *= tf.norm(table) / tf.norm(update)
    return [table.assign(table - 0.02 * update), m.assign(next_m), v.assign(next_v)]


def bert(batch, name):
    table, loss = table_and_loss(batch, name)
    [gradient], norm = tf.clip_by_global_norm(gradient_of(loss, table), 1.0)
    return loss, norm, tf.group(adam_w(table, gradient))


def bert_with_l2(batch, name):
    table, loss = table_and_loss(batch, name, 0.02)
    [gradient], norm = tf.clip_by_global_norm(gradient_of(loss, table), 1.0)
    return loss, norm, tf.group(adam_w(table, gradient))


def lamb(batch, name):
    table, loss = table_and_loss(batch, name)
    return loss, tf.group(adam_w(table, *gradient_of(loss, table), trust=True))


def decay_after_adam(batch, name):
    table, loss = table_and_loss(batch, name)
    with tf.control_dependencies([tf.train.AdamOptimizer(0.02).minimize(loss, var_list=[table])]):
        return loss, tf.assign_sub(table, 0.01 * table).op


def decay_around_scaling(batch, name):
    table, loss = table_and_loss(batch, name)
    step = tf.train.AdagradOptimizer(0.1).minimize(loss, var_list=[table])
    with tf.control_dependencies([step]):
        step = tf.assign(table, table * 0.99).op
    with tf.control_dependencies([step]):
        return loss, tf.assign(table, tf.clip_by_value(table, -0.4, 0.5)).op


def made_dense(batch, name):
    table, loss = table_and_loss(batch, name)
    gradient = tf.clip_by_norm(tf.convert_to_tensor(*gradient_of(loss, table)), 0.5)
    return loss, tf.train.RMSPropOptimizer(0.01).apply_gradients([(gradient, table)])


def raw_op(op, slots, **scalars):
    def model(batch, name):
        table, loss = table_and_loss(batch, name, 0.02)
        variables = {"var": table, **{each: like(table, f"{name}/{each}") for each in slots}}
        is_resource = hasattr(table, "handle")
        arguments = {key: each.handle if is_resource else each for key, each in variables.items()}
        apply = getattr(tf.raw_ops, "Resource" * is_resource + op)
        return loss, tf.group(apply(grad=gradient_of(loss, table)[0], **arguments, **scalars))

    return model


_ADAM = {"beta1_power": 0.5, "beta2_power": 0.7, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-2}
_SIGN = {"lr": 0.02, "sign_decay": 0.5, "beta": 0.9}
UPDATES = {
    **{
        each.__name__: each
        for each in (bert, bert_with_l2, lamb, decay_after_adam, decay_around_scaling, made_dense)
    },
    "nesterov_adam": raw_op("ApplyAdam", "mv", lr=0.01, use_nesterov=True, **_ADAM),
    "add_sign": raw_op("ApplyAddSign", "m", alpha=1.0, **_SIGN),
    "power_sign": raw_op("ApplyPowerSign", "m", logbase=1.0, **_SIGN),
}


@each_kind_of_variable
def test_updates(ref_variables):
    def model(batch):
        return {name: update(batch, name) for name, update in UPDATES.items()}

    # Grappler would take most of the time of a graph with so many tables.
    behaviour = {"ref_variables": ref_variables, "config": without_graph_rewrites()}
    assert_matches_stock(model, dynamic=UPDATES, steps=100, **behaviour)


@pytest.mark.parametrize("control_flow_v2", [False, True])
def test_accumulation_that_is_applied_in_a_conditional(control_flow_v2):
    def model(batch):
        table, loss = table_and_loss(batch, l2=0.02)
        total = tf.Variable(tf.zeros_like(table), False, name="table/total")
        optimizer, is_due = tf.train.MomentumOptimizer(0.1, 0.5), batch.flag()

        def apply():
            with tf.control_dependencies([optimizer.apply_gradients([(total / 2, table)])]):
                return tf.group(total.assign(tf.zeros_like(total)))

        with tf.control_dependencies([total.assign_add(*gradient_of(loss, table)).op]):
            return loss, tf.cond(is_due, apply, tf.no_op)

    assert_matches_stock(model, dynamic=["table"], steps=100, control_flow_v2=control_flow_v2)


@each_kind_of_variable
def test_accumulation_over_runs(ref_variables):
    def model(batch):
        table, loss = table_and_loss(batch)
        total = like(table, "unrelated_name")
        add = total.assign_add(*gradient_of(loss, table)).op
        apply = tf.train.AdagradOptimizer(0.1).apply_gradients([(total, table)])
        return InTurn([loss, add], [loss, add], apply, total.assign(tf.zeros_like(total)).op)

    assert_matches_stock(model, dynamic=["table"], steps=100, ref_variables=ref_variables)


# Stock TensorFlow cannot start the average of a ref variable under v2 control flow.
each_start = pytest.mark.parametrize(
    ("ref_variables", "control_flow_v2"), [(False, False), (False, True), (True, False)]
)


@each_start
def test_moving_average_is_looked_up(ref_variables, control_flow_v2):
    def model(batch):
        table, ids = make_table(shape=[ROWS, DIM], parts=2), batch.ids(ROWS)
        loss = loss_of(tf.nn.embedding_lookup(table, batch.ids(SEEN))) + tf.nn.l2_loss(table) / 50
        step = tf.train.get_or_create_global_step()
        averages = tf.train.ExponentialMovingAverage(0.9, step)
        with tf.control_dependencies([loss]):
            train = tf.train.AdagradOptimizer(0.1).minimize(loss, step)
        with tf.control_dependencies([train]):
            train = averages.apply(list(table))
        return InTurn(
            [loss, train], tf.nn.embedding_lookup(list(map(averages.average, table)), ids)
        )

    behaviour = {"ref_variables": ref_variables, "control_flow_v2": control_flow_v2}
    assert_matches_stock(model, dynamic=["table"], steps=100 if ref_variables else 4, **behaviour)


@each_start
def test_moving_average_starts_as_its_table(ref_variables, control_flow_v2):
    with fresh_graph({}, ref_variables, control_flow_v2):
        table, ids = make_table(shape=[2**40, DIM], parts=None), tf.constant([3, 2**39], tf.int64)
        rows = tf.nn.embedding_lookup(table, ids)
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss_of(tf.gather(table, ids[:1])))
        averages = tf.train.ExponentialMovingAverage(0.9)
        averages.apply([table])
        average = averages.average(table)
        averaged = tf.nn.embedding_lookup(average, ids)
        assert_decisions(dynamic=["table"])
        with initialized_session() as session:
            first = session.run(rows)
            np.testing.assert_array_equal(session.run(averaged), first)
            session.run(step)
            session.run(average.initializer)
            assert first.all() and (session.run(rows) != first).any()
            np.testing.assert_array_equal(*session.run([averaged, rows]))


def test_a_slot_whose_initial_value_is_its_table():
    def script():
        table = table_of(distinct_rows(ROWS, DIM), parts=None)
        slow = tf.Variable(table.read_value(), False, name="slow")
        loss = loss_of(tf.nn.embedding_lookup(table, [1, 2]))
        with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.1).minimize(loss)]):
            step = slow.assign_add((table - slow) / 2).op
        session = tf.Session()
        for op in (table.initializer, slow.initializer, step, step):
            session.run(op)
        return session, []

    assert_script_matches_stock(script, dynamic=["table"])


def test_two_optimizers_take_turns():
    def model(batch):
        table, loss = table_and_loss(batch, l2=0.02)
        clipped, _ = tf.clip_by_global_norm(gradient_of(loss, table), 0.5)
        first = tf.train.AdagradOptimizer(0.1).apply_gradients(zip(clipped, [table]))
        second = tf.train.GradientDescentOptimizer(batch.floats()[0] / 10).minimize(loss)
        return InTurn([loss, first], [loss, second])

    assert_matches_stock(model, dynamic=["table"])


def test_runs_that_would_need_old_values_are_refused():
    tfra_compat.install()
    table = make_table(shape=[ROWS, DIM], parts=None)
    loss = loss_of(tf.nn.embedding_lookup(table, [1, 2])) + tf.nn.l2_loss(table)
    writes = [each.op for each in adam_w(table, *gradient_of(loss, table))]
    other = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    assert_decisions(dynamic=["table"])
    with initialized_session() as session:
        before = session.run(table)
        with pytest.raises(ValueError, match=r"Run them together.*exclude='table'"):
            session.run(writes[1])
        with pytest.raises(ValueError, match="Run them in separate runs"):
            session.run([writes, other])
        np.testing.assert_array_equal(session.run(table), before)
        session.run(writes)
        assert (session.run(table) != before).all()


def _by_row(table, gradient):
    return table.assign_sub(0.1 * gradient / (1 + tf.norm(gradient, axis=1, keepdims=True))).op


def _by_column(table, gradient):
    return table.assign_sub(gradient * tf.range(DIM, dtype=tf.float32) / 10).op


def _with_a_peak(table, gradient):
    return table.assign_sub(0.1 * gradient).op, tf.reduce_max(gradient)


def _with_noise(table, gradient):
    return table.assign_sub(0.1 * gradient + tf.random.stateless_normal([ROWS, DIM], [1, 2])).op


def _from_old_rows(table, gradient):
    change = 0.1 * gradient
    with tf.control_dependencies([change]):
        step = tf.scatter_add(table, [0], tf.ones([1, DIM])).op
    with tf.control_dependencies([step]):
        return table.assign_sub(change).op


def test_other_dense_updates_stay_static():
    reasons = {
        _by_row: "all its rows",
        _by_column: "all its rows",
        _with_a_peak: "Max .* needs the dense update of all its rows",
        _with_noise: "all its rows",
        _from_old_rows: "as they were before ResourceScatterAdd",
    }

    def model(batch):
        built = {each: table_and_loss(batch, each.__name__[1:], 0.02) for each in reasons}
        return [each(table, *gradient_of(loss, table)) for each, (table, loss) in built.items()]

    assert_matches_stock(model, static={each.__name__[1:]: why for each, why in reasons.items()})


def test_a_static_table_keeps_its_reason_once_a_session_runs():
    tfra_compat.install()
    table = make_table(shape=[ROWS, DIM], parts=None)
    loss = loss_of(tf.nn.embedding_lookup(table, [1])) + tf.nn.l2_loss(table)
    _with_a_peak(table, *gradient_of(loss, table))
    with initialized_session() as session:
        session.run(tf.no_op())
        assert_decisions(static={"table": "Max .* needs the dense update"})


@pytest.mark.parametrize(("storage", "where"), [("redis://127.0.0.1:1", "Redis"), ("gpu", "GPU")])
def test_a_storage_that_cannot_do_it_is_an_error(storage, where):
    tfra_compat.install(tables={"table": tfra_compat.TableOptions(storage=storage)})
    table = make_table()
    loss = loss_of(tf.nn.embedding_lookup(table, [1])) + tf.nn.l2_loss(table)
    tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    with tf.Session() as session, pytest.raises(ValueError, match=f"{where}: .* changes all its"):
        session.run(tf.no_op())
