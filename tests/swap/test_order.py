"""Control dependencies keep their meaning, and a value keeps the rows that it was read with."""

import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    assert_decisions,
    assert_matches_stock,
    fresh_graph,
    initialized_session,
    make_table,
)
from harness.graphs import without_graph_rewrites
from harness.optimizers import OPTIMIZERS

import tfra_compat
from tfra_compat.graph.order import Order

variable_kinds = pytest.mark.parametrize("ref_variables", [False, True], ids=["resource", "ref"])
lookup = tf.nn.embedding_lookup


def counting_table(parts=None):
    """Each step adds 1 to row 1."""
    partitioner = parts and tf.fixed_size_partitioner(parts)
    table = tf.get_variable("t", initializer=tf.range(4.0), partitioner=partitioner)
    ids = tf.placeholder_with_default(np.int64([1]), [None])
    loss = -tf.reduce_sum(lookup(table, ids, "div"))
    return table, ids, tf.train.GradientDescentOptimizer(1).minimize(loss)


def late(ids):
    """An update that nothing holds back is over before these arrive."""
    return tf.reshape(tf.py_func(lambda: time.sleep(0.05) or np.int64(ids), [], tf.int64), [-1])


def assert_same(build, static=None, **behaviour):
    """`build` returns the fetches of each run."""
    results = []
    for install in (None, {}):
        with fresh_graph(install, **behaviour):
            runs = build()
            with initialized_session(config=without_graph_rewrites()) as session:
                results.append([session.run(fetches) for fetches in runs])
            if install is not None:
                assert_decisions([] if static else ["t"], static and {"t": static})
    np.testing.assert_equal(results[1], results[0])


def lookup_after_a_step(parts=None):
    table, ids, step = counting_table(parts)
    with tf.control_dependencies([step]):
        return [lookup(table, ids, "div")] * 2


@variable_kinds
@pytest.mark.parametrize("parts", [None, 2])
def test_a_lookup_runs_the_step_that_it_waits_for(parts, ref_variables):
    assert_same(lambda: lookup_after_a_step(parts), ref_variables=ref_variables)


@pytest.mark.parametrize("fuse", [False, True])
def test_grappler_cannot_take_the_wait_away_with_a_needless_reshape(fuse):
    with fresh_graph({"fuse": fuse}, ref_variables=True):
        table, _, step = counting_table(2)
        fed = tf.placeholder(tf.int64, [None])
        ids = tf.reshape(fed + 1, [-1])
        with tf.control_dependencies([step]):
            rows = lookup(table, ids, "div")
        with initialized_session() as session:
            assert [session.run(rows, {fed: [0]}).tolist() for _ in range(2)] == [[2], [3]]
        assert_decisions(["t"], None)


def test_grappler_cannot_count_on_a_lookup_that_the_run_leaves_out_of_a_message():
    with fresh_graph({}):
        with tf.device("/job:localhost/replica:0/task:0"):
            table = tf.get_variable("t", initializer=tf.range(4.0))
        counter, fed = tf.get_variable("counter", initializer=0), tf.placeholder(tf.int64, [None])
        with tf.control_dependencies([tf.assign_add(counter, 1, name="count").op]):
            ids, other_ids = tf.identity(fed), tf.identity(fed)
        rows, _ = lookup(table, ids), lookup(table, -other_ids)
        with initialized_session() as session:
            session.run(rows, {fed: [1]})
            assert session.run(counter) == 1
        assert_decisions(["t"], None)


def test_a_v2_branch_that_looks_up_a_ref_variable_waits_for_its_decay():
    def build():
        table, ids, _ = counting_table(2)
        part, flag = next(iter(table)), tf.placeholder_with_default(True, [])
        with tf.control_dependencies([tf.assign(part, part * 0.5)]):
            return [tf.cond(flag, lambda: lookup(table, ids, "div"), lambda: tf.zeros([1]))] * 2

    assert_same(build, ref_variables=True, control_flow_v2=True)


@variable_kinds
def test_a_decay_runs_the_step_that_it_waits_for(ref_variables):
    def build():
        table, ids, step = counting_table()
        keep = tf.placeholder_with_default(0.5, [])
        with tf.control_dependencies([step]):
            decay = tf.assign(table, table * keep).op
        return [decay, decay, lookup(table, ids)]

    assert_same(build, ref_variables=ref_variables)


@pytest.mark.parametrize("penalty", [0, 0.1], ids=["sparse_rule", "sweep"])
def test_dense_adam_reads_its_ref_powers_after_the_step_before(penalty):
    def model(batch):
        table, optimizer, step = make_table(parts=None), tf.train.AdamOptimizer(0.1), tf.no_op()
        for ids in [batch.ids() for _ in range(3)]:
            with tf.control_dependencies([step]):
                loss = tf.nn.l2_loss(tf.gather(tf.tanh(table), ids) - 1)
                step = optimizer.minimize(
                    loss + penalty * tf.nn.l2_loss(table) if penalty else loss
                )
        return step

    assert_matches_stock(model, dynamic=["table"], ref_variables=True)


def test_a_whole_ref_is_read_after_the_step_in_a_function_and_beside_another_variable():
    def build():
        table, _, step = counting_table()
        other, flag = tf.Variable(2.0), tf.placeholder_with_default(True, [])
        with tf.control_dependencies([late([0])]):
            second = tf.scatter_add(table, [2], [1.0])
        with tf.control_dependencies([step, second]):
            return [tf.cond(flag, lambda: table * 2, lambda: table * 3), table * tf.identity(other)]

    assert_same(build, ref_variables=True)


def test_a_lookup_in_a_loop_waits_for_the_round_before():
    def build():
        table = tf.get_variable("t", initializer=tf.range(4.0), use_resource=True)

        def body(number, total):
            with tf.control_dependencies([total]):
                rows = tf.gather(old, ids)
            return number + 1, total + rows

        old, ids = table.read_value(), tf.placeholder_with_default([1], [1])
        with tf.control_dependencies([tf.assign_add(tf.Variable(0), 1)]):
            start = tf.constant([0.0])
        return [tf.while_loop(lambda number, _: number < 3, body, (0, start))[1]]

    assert_same(build)


@pytest.mark.parametrize("options", [{}, {"regularize": "touched"}], ids=["summary", "penalty"])
def test_a_statistic_of_a_ref_sees_the_step_that_it_waits_for(options):
    with fresh_graph(options, ref_variables=True):
        table = tf.get_variable("t", [4], initializer=tf.zeros_initializer())
        lookup(table, [1])
        step = tf.scatter_add(table, late([1]), [3.0])
        with tf.control_dependencies([step]):
            total = tf.reduce_sum(tf.square(table)) if options else tf.reduce_sum(table)
            result = total if options else tf.summary.scalar("total", total)
        value = initialized_session().run(result)
        assert_decisions(["t"])
    assert value == 9 if options else tf.Summary.FromString(value).value[0].simple_value == 3


def test_an_op_between_the_parts_of_adam_is_not_dropped():
    def build():
        table, ids, _ = counting_table()
        counter, optimizer = tf.Variable(0), tf.train.AdamOptimizer(1.0)
        step = optimizer.minimize(tf.reduce_sum(lookup(table, ids)), var_list=[table])
        by_type = {op.type: op for op in tf.get_default_graph().get_operations()}
        with tf.control_dependencies([by_type["ScatterAdd"]]):
            by_type["AssignSub"]._add_control_input(tf.assign_add(counter, 1).op)
        return [step, counter]

    assert_same(build, ref_variables=True)


@pytest.mark.parametrize("name", ["adam", "keras_adamax"])
def test_steps_that_wait_for_each_other_are_swapped(name):
    def build():
        table, ids, step = counting_table()
        optimizer = OPTIMIZERS[name]()
        for _ in range(2):
            with tf.control_dependencies([step]):
                [gradient] = tf.gradients(tf.nn.l2_loss(lookup(table, ids)), [table])
                step = optimizer.apply_gradients([(gradient, table)])
        return [step, tf.round(lookup(table, ids) * 1000)]

    assert_same(build)


def awaited_value(table):
    old = table.read_value()
    with tf.control_dependencies([old]):
        return [old, tf.scatter_add(table, [1], [100.0]).op]


def late_lookup(table):
    old = table.read_value()
    return [tf.gather(old, late([1])), tf.scatter_add(table, [1], tf.gather(old, [3])).op]


def late_sum(table):
    old = table.read_value()
    total = tf.reduce_sum(old * tf.cast(late([1]), tf.float32))
    return [total, tf.scatter_add(table, [1], tf.gather(old, [3])).op]


def old_product(table):
    half = table * 0.5
    with tf.control_dependencies([half]):
        update = tf.scatter_add(table, [1], [100.0])
    with tf.control_dependencies([update]):
        return tf.assign(table, half).op


def value_from_before_a_loop(table):
    old = table.read_value()

    def body(number):
        with tf.control_dependencies([number]):
            rows = tf.gather(old, [1])
        with tf.control_dependencies([tf.scatter_add(table, [1], rows)]):
            return number + 1

    return tf.while_loop(lambda number: number < 3, body, [0])


def late_lookup_in_a_function(table):
    return tf.function(lambda: late_lookup(table)[0], autograph=False)()


def joined_refs(table):
    old = tf.concat(list(table), 0)
    with tf.control_dependencies([tf.scatter_add(next(iter(table)), [1], tf.gather(old, [3]))]):
        return tf.gather(old, [1])


@pytest.mark.parametrize(
    ("use", "behaviour"),
    [
        (awaited_value, {}),
        (late_lookup, {}),
        (late_sum, {}),
        (old_product, {}),
        (old_product, {"ref_variables": True}),
        (value_from_before_a_loop, {}),
        (value_from_before_a_loop, {"control_flow_v2": False}),
        (late_lookup_in_a_function, {}),
        (joined_refs, {"ref_variables": True}),
    ],
)
def test_a_value_that_must_outlast_an_update_keeps_the_table_static(use, behaviour):
    def build():
        partitioner = tf.fixed_size_partitioner(2) if use is joined_refs else None
        table = tf.get_variable("t", initializer=tf.range(4.0), partitioner=partitioner)
        return [use(table), lookup(table, [1], "div")]

    assert_same(build, static="as they were before", **behaviour)


def test_a_run_cannot_both_update_a_table_and_fetch_its_old_value_whole():
    tfra_compat.install()
    table = tf.get_variable("t", initializer=tf.range(4.0))
    old, half = table.read_value(), table * 0.5
    update, decay = tf.scatter_add(table, [1], tf.gather(old, [3])).op, tf.assign(table, half).op
    session = initialized_session()
    assert_decisions(["t"])
    for fetches in ([old, update], [half, decay]):
        with pytest.raises(ValueError, match="all of the table 't' as it was before"):
            session.run(fetches)
    session.run(update)
    np.testing.assert_equal(session.run([old, half]), [[0, 4, 2, 3], [0, 2, 1, 1.5]])


def test_an_update_that_is_added_late_cannot_overtake_a_lookup():
    tfra_compat.install()
    table = tf.get_variable("t", initializer=tf.range(4.0))
    old = table.read_value()
    rows, other = tf.gather(old, [1]), tf.gather(old, [3])
    session = initialized_session()
    with pytest.raises(tf.errors.OpError, match="as they were before"):
        session.run([rows, tf.scatter_add(table, [1], other).op])
    assert session.run(rows) == [1]


def test_the_verifier_sees_a_dropped_edge(monkeypatch):
    monkeypatch.setattr(Order, "lost", lambda *args: [])
    with fresh_graph({}, ref_variables=True):
        lookup_after_a_step()
        with pytest.raises(AssertionError, match=r"no longer runs after .*GradientDescent"):
            tfra_compat.explain()
