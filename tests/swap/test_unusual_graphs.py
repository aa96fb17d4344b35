"""Graphs in which a careless rewrite would give a wrong number instead of an error."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    Batch,
    InTurn,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    assert_script_matches_stock,
    distinct_rows,
    initialized_session,
    loss_of,
    make_table,
    minimize,
    table_of,
    train,
)

import tfra_compat

lookup = tf.nn.embedding_lookup
HUGE = [2_000_000_000, DIM]


def in_cond(table, ids):
    return tf.cond(ids[0] % 2 > 0, lambda: lookup(table, ids), lambda: lookup(table, ids // 2))


def in_map_fn(table, ids):
    return tf.map_fn(lambda each: lookup(table, each), ids, tf.float32)


def in_cond_in_map_fn(table, ids):
    return tf.map_fn(lambda each: in_cond(table, each[None])[0], ids, tf.float32)


def in_function(table, ids):
    return tf.function(lambda ids: lookup(table, ids), autograph=False)(ids)


CAPTURES = [in_cond, in_map_fn, in_cond_in_map_fn, in_function]


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_function_that_captures_the_value_of_a_table(capture):
    def model(batch):
        table, ids = make_table(parts=None), batch.ids()
        return InTurn(train(lookup(table, ids)), capture(tf.identity(table), ids))

    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_value_is_never_read_whole(capture):
    tfra_compat.install()
    table, ids = make_table(shape=HUGE, parts=None), tf.constant([3, 10**12 + 1], tf.int64)
    captured, direct = capture(tf.identity(table), ids), lookup(table, ids)
    with initialized_session() as session:
        assert_close(*session.run([captured, direct]))


def test_ref_variables_train_through_a_v2_cond():
    def model(batch):
        return train(in_cond(make_table(parts=2), batch.ids()))

    assert_matches_stock(model, dynamic=["table"], ref_variables=True)


@pytest.mark.parametrize("control_flow_v2", [False, True])
def test_a_one_part_sparse_lookup_in_a_cond(control_flow_v2):
    def model(batch):
        table, ids = make_table(parts=None), batch.sparse_ids()

        def combined(combiner):
            return lambda: tf.nn.embedding_lookup_sparse(table, ids, None, combiner=combiner)

        return train(tf.cond(batch.flag(), combined("sum"), combined("mean")))

    assert_matches_stock(model, dynamic=["table"], control_flow_v2=control_flow_v2)


def test_a_lookup_in_a_value_from_before_the_update_keeps_the_table_static():
    def model(batch):
        table, ids = make_table(parts=None), batch.ids()
        before = tf.identity(table)
        with tf.control_dependencies([before]):
            step = train(lookup(table, ids))
        with tf.control_dependencies([step["train"]]):
            return lookup(before, ids)

    assert_matches_stock(model, static={"table": "as they were before"})


def test_a_table_that_is_padded_before_its_lookup():
    def model(batch):
        padded = tf.concat([tf.zeros([1, DIM]), make_table()], 0)
        return train(lookup(padded, batch.ids()))

    assert_matches_stock(model, dynamic=["table"])


def test_a_table_under_tf_pad_stays_static():
    def model(batch):
        return train(lookup(tf.pad(make_table(), [[1, 0], [0, 0]]), batch.ids()))

    assert_matches_stock(model, static={"table": "Pad"})


def test_a_table_concatenated_with_an_excluded_one_stays_static():
    def model(batch):
        joined = tf.concat([make_table(), make_table("other")], 0)
        return train(lookup(joined, batch.ids(2 * ROWS)))

    static = {"table": "together with 'other'", "other": "exclude"}
    assert_matches_stock(model, static=static, exclude="other")


@pytest.mark.parametrize("factor", [0.5, -0.5])
def test_scaling_the_whole_table(factor):
    def model(batch):
        table = make_table(parts=None)
        return InTurn(train(lookup(table, batch.ids())), tf.assign(table, table * factor).op)

    assert_matches_stock(model, dynamic=["table"])


def test_a_summary_that_depends_on_the_order_of_the_rows_gets_them_all():
    def model(batch):
        table = make_table()
        rows = lookup(table, batch.ids())
        best = tf.argmax(tf.matmul(tf.ones([1, DIM]), table, transpose_b=True), 1)
        summary = tf.summary.scalar("best", tf.reduce_sum(best))
        return InTurn(train(rows), summary)

    assert_matches_stock(model, dynamic=["table"])


def test_variables_that_share_a_random_initial_value_start_alike():
    tfra_compat.install()
    value = tf.random_normal([70_000, 2])
    first, second = tf.Variable(value, name="first"), tf.Variable(value, name="second")
    rows = [lookup(each, [0, 69_999]) for each in (first, second)]
    with initialized_session() as session:
        np.testing.assert_array_equal(*session.run(rows))
    assert_decisions(dynamic=["first", "second"])


def test_an_initializer_that_differs_by_partition_or_by_column():
    def by_partition(shape, dtype, partition_info):
        return tf.fill(shape, float(partition_info.var_offset[0]))

    tfra_compat.install()
    parted = make_table("parted", [90_000, 2], initializer=by_partition)
    scaled = tf.Variable(tf.random_uniform([90_000, 2], 1, 2) * [1.0, -1.0], name="scaled")
    repeated = tf.Variable(tf.random_normal([1, 2]) + tf.zeros([90_000, 2]), name="repeated")
    ids = [0, 30_000, 89_999]
    rows = [lookup(each, ids, "div") for each in (parted, scaled, repeated)]
    with initialized_session() as session:
        parted, scaled, repeated = session.run(rows)
    assert parted[:, 0].tolist() == [0, 30_000, 60_000]
    assert np.sign(scaled).tolist() == [[1, -1]] * 3
    assert len(np.unique(repeated, axis=0)) == 1
    assert_decisions(dynamic=["parted", "repeated", "scaled"])


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
@pytest.mark.parametrize("parts", [None, 3])
def test_hashed_integers_part_through_a_cast_and_a_unique(parts, dtype):
    """Grappler fuses AsString with the hash, and must keep the whole bucket count."""
    tfra_compat.install()
    table = make_table(shape=[3, DIM], parts=parts)
    numbers = tf.placeholder_with_default(tf.range(40), [None])
    buckets = tf.strings.to_hash_bucket_fast(tf.as_string(numbers % 20), 3)
    ids, positions = tf.unique(tf.cast(buckets, dtype))
    rows = tf.gather(lookup(table, ids), positions)
    step = minimize(loss_of(rows))
    with initialized_session() as session:
        assert len(np.unique(session.run(rows), axis=0)) == 3
        session.run(step)
        after = session.run(rows)
        with pytest.raises(ValueError, match=r"cannot be fetched.*keep_buckets=True"):
            session.run(ids)
    assert len(np.unique(after, axis=0)) == 20
    np.testing.assert_array_equal(after[:20], after[20:])
    assert_decisions(collision_free=["table"])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sparse_lookup_of_constant_words_trains_without_buckets(weighted):
    """TensorFlow counts the distinct buckets while it builds the graph."""
    tfra_compat.install()
    table = make_table(shape=[3, DIM])
    ids = tf.sparse.from_dense([[str(number)] for number in range(12)])
    ids = ids.with_values(tf.strings.to_hash_bucket_fast(ids.values, 3))
    weights = ids.with_values(tf.ones([12])) if weighted else None
    rows = tf.nn.embedding_lookup_sparse(table, ids, weights)
    step = minimize(
        tf.nn.l2_loss(rows - distinct_rows(12, DIM)), tf.train.GradientDescentOptimizer(1)
    )
    with initialized_session() as session:
        session.run(step)
        assert_close(session.run(rows), distinct_rows(12, DIM))
    assert_decisions(collision_free=["table"])


def test_constant_words_that_the_model_makes_distinct_keep_their_buckets():
    def model(batch):
        ids, positions = tf.unique(tf.strings.to_hash_bucket_fast(list("abcdefghij"), 3))
        return train(tf.gather(lookup(make_table(shape=[3, DIM]), ids), positions))

    assert_matches_stock(model, dynamic=["table"], keep_buckets=None)


def test_distinct_buckets_that_a_static_table_needs_too_are_kept():
    def model(batch):
        ids, positions = tf.unique(tf.strings.to_hash_bucket_fast(batch.words(99), ROWS))
        rows = lookup(make_table(), ids) + lookup(make_table("other"), ids)
        return train(tf.gather(rows, positions))

    assert_matches_stock(
        model, dynamic=["table"], static={"other": "exclude"}, exclude="other", keep_buckets=None
    )


def test_late_uses_of_a_widened_table():
    tfra_compat.install()
    table = make_table()
    rows = lookup(table, tf.strings.to_hash_bucket_fast(list("abcdefghij"), ROWS))
    with initialized_session() as session:
        optimizer = tf.train.AdamOptimizer(0.1)
        step = optimizer.minimize(loss_of(rows))
        again = lookup(table, tf.strings.to_hash_bucket_fast(list("abcdefghij"), ROWS))
        by_bucket, size = lookup(table, [1, 2]), tfra_compat.table(table).size()
        session.run(tf.variables_initializer(optimizer.variables()))
        session.run(step)
        assert session.run(size) == 10
        np.testing.assert_array_equal(*session.run([rows, again]))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"no hashes.*exclude='table'"):
            session.run(by_bucket)
        assert_decisions(collision_free=["table"])


def test_a_variable_that_ran_before_its_lookup_was_built_stays_static():
    def script():
        table = table_of(distinct_rows(ROWS, DIM))
        session = initialized_session()
        return session, session.run(lookup(table, [1, 2]))

    tfra_compat.install()
    session, _ = script()
    with session:
        assert_decisions(static={"table": "Build the graph first"})


def test_a_name_that_is_also_a_scope_can_be_added_fed_and_waited_for_after_a_run():
    def script():
        table = table_of(distinct_rows(ROWS, DIM))
        step = train(lookup(table, [1, 2]))
        session = initialized_session()
        with tf.name_scope(None), tf.control_dependencies([step["train"]]):
            late = tf.identity(tf.constant(1.0), name="gradients/")
        return session, [session.run(late + 1), session.run(late + 1, {late: 5})]

    assert_script_matches_stock(script, dynamic=["table"])


def test_a_graph_imported_twice_shares_its_variables_as_in_stock():
    make_table(parts=None)
    lookup(tf.global_variables()[0], [1])
    graph_def = tf.get_default_graph().as_graph_def()
    tfra_compat.install()
    tf.import_graph_def(graph_def, name="copy")
    assert_decisions(static={"table": "shared_name", "copy/table": "shared_name"})


@pytest.mark.parametrize(
    "clip",
    [
        lambda gradients: tf.clip_by_global_norm(gradients, 0.5)[0],
        lambda gradients: [tf.clip_by_norm(each, 0.5) for each in gradients],
        lambda gradients: [tf.clip_by_value(each, -0.2, 0.2) for each in gradients],
    ],
    ids=["global_norm", "norm", "value"],
)
@pytest.mark.parametrize("optimizer", [tf.train.AdamOptimizer, tf.keras.optimizers.legacy.Adam])
def test_a_touched_penalty_is_stocks_when_every_row_is_in_the_batch(clip, optimizer):
    def model(batch):
        tables = [make_table(), make_table("other", parts=None)]
        rows = [lookup(each, tf.concat([batch.ids(), np.arange(ROWS)], 0)) for each in tables]
        penalty = tf.add_n([tf.reduce_sum(tf.square(each)) for each in tables])
        loss = loss_of(*rows) * tf.get_variable("scale", initializer=1.0) + penalty / 3
        variables = tf.trainable_variables()
        gradients = clip(tf.gradients(loss, variables))
        with tf.control_dependencies([loss]):
            return loss, tf.group(optimizer(0.05).apply_gradients(zip(gradients, variables)))

    ops = assert_matches_stock(model, dynamic=["table", "other"], regularize="touched")
    assert "TfraCompatReadDeclaredRows" not in ops


@pytest.mark.parametrize("optimizer", [tf.train.AdamOptimizer, tf.keras.optimizers.legacy.Adam])
@pytest.mark.parametrize("parts", [None, 3])
def test_a_touched_penalty_never_needs_the_declared_rows(parts, optimizer):
    tfra_compat.install(regularize="touched")
    batch = Batch()
    table = make_table(shape=HUGE, parts=parts, regularizer=tf.nn.l2_loss)
    rows = lookup(table, tf.strings.to_hash_bucket_fast(batch.words(5), HUGE[0]))
    scale = tf.get_variable("scale", initializer=1.0)
    step = train(rows * scale, penalty=tf.losses.get_regularization_loss(), optimizer=optimizer())
    size = tfra_compat.table(table).size()
    with initialized_session() as session:
        for number in range(6):
            session.run(step, batch.feeds(number))
        assert session.run(size) == 5
    assert_decisions(collision_free=["table"])


def test_a_table_on_an_accelerator_moves_to_the_host():
    tfra_compat.install()
    with tf.device("/gpu:0"):
        table = make_table(parts=None)
    rows, size = lookup(table, [1, 2]), tfra_compat.table(table).size()
    with tf.Session(config=tf.ConfigProto(allow_soft_placement=True)) as session:
        session.run(table.initializer)
        assert session.run(rows).shape == (2, DIM)
        assert session.run(size) == 0
