"""The parts of cluster support that one process can show."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import model
from harness import assert_close, assert_decisions, fresh_graph, initialized_session

import tfra_compat
from tfra_compat.native import ops


@pytest.fixture(autouse=True)
def installed():
    with fresh_graph({}):
        yield


def accumulate(table, words, shape=()):
    """Returns the accumulator, the op that feeds it, and the op that applies what it holds."""
    [gradient] = tf.gradients(model.look_up(table, words), [table])
    accumulator = tf.SparseConditionalAccumulator(tf.float32, shape)
    feed = accumulator.apply_indexed_slices_grad(gradient)
    return accumulator, feed, tf.scatter_add(table, *taken(accumulator)).op


def taken(accumulator):
    slices = accumulator.take_indexed_slices_grad(1)
    return slices.indices, slices.values


def colliding_words():
    words = np.array([str(number) for number in range(1000)])
    with tf.Graph().as_default(), tf.Session() as session:
        buckets = session.run(tf.string_to_hash_bucket_fast(words, model.ROWS))
    return list(words[buckets == np.bincount(buckets).argmax()][:2])


def test_colliding_words_part_through_an_accumulator():
    table, words = model.make_table(), tf.placeholder(tf.string, [None])
    _, feed, apply = accumulate(table, words)
    rows, pair = model.look_up(table, words), colliding_words()
    assert_decisions(collision_free=["table"])
    with initialized_session() as session:
        before = session.run(rows, {words: pair})
        session.run(feed, {words: pair[:1]})
        session.run(apply)
        np.testing.assert_array_equal(before[0], before[1])
        assert_close(session.run(rows, {words: pair}), before + np.float32([[1], [0]]))


@pytest.mark.parametrize("parts", [None, 3])
def test_an_accumulator_merges_hashes_as_stock_merges_their_buckets(tmp_path, parts):
    """It averages or sums the gradients of a shared row, depending on the order of the ids."""
    with fresh_graph():
        model.write_start(tmp_path, "sgd", parts)
    results = []
    for options in (None, {}):
        with fresh_graph(options), tf.Session() as session:
            table, words = model.make_table(parts), tf.placeholder(tf.string, [None])
            variables, feeds, applies = tf.trainable_variables(), [], []
            for part, gradient in zip(
                variables, tf.gradients(model.look_up(table, words), variables)
            ):
                accumulator = tf.SparseConditionalAccumulator(tf.float32, ())
                feeds.append(accumulator.apply_indexed_slices_grad(gradient))
                applies.append(tf.scatter_add(part, *taken(accumulator)).op)
            rows = model.look_up(table, model.WORDS)
            tf.train.Saver().restore(session, f"{tmp_path}/model.ckpt-0")
            for worker in range(3):
                session.run(feeds, {words: np.random.default_rng(worker).choice(model.WORDS, 30)})
            session.run(applies)
            results.append(session.run(rows))
            if options is not None:
                assert_decisions(collision_free=["table"])
    assert_close(*results)


@pytest.mark.parametrize("obstacle", ["bounded", "fed ids", "taken twice"])
def test_accumulator_that_needs_buckets_keeps_them(obstacle):
    shape = [model.ROWS, model.DIM] if obstacle == "bounded" else ()
    accumulator, _, _ = accumulate(model.make_table(), tf.placeholder(tf.string, [None]), shape)
    if obstacle == "fed ids":
        accumulator.apply_grad(tf.placeholder(tf.int64, [1]), tf.ones([1, model.DIM]))
    if obstacle == "taken twice":
        taken(accumulator)
    assert_decisions(dynamic=["table"])


def test_buckets_cannot_enter_a_running_accumulator_of_hashes():
    accumulator, _, _ = accumulate(model.make_table(), tf.placeholder(tf.string, [None]))
    with initialized_session() as session:
        late = accumulator.apply_grad(tf.range(2, dtype=tf.int64), tf.ones([2, model.DIM]))
        with pytest.raises(tf.errors.InvalidArgumentError, match="which are no hashes"):
            session.run(late)


@pytest.mark.parametrize("control_flow_v2", [False, True])
@pytest.mark.parametrize(
    ("branch", "widens"),
    [(lambda ids: tf.reverse(ids, [0]), True), (lambda ids: ids // 2, False)],
    ids=["hands them on", "computes with them"],
)
def test_hashes_pass_a_conditional_that_only_hands_them_on(control_flow_v2, branch, widens):
    pair = colliding_words()
    with fresh_graph({}, control_flow_v2=control_flow_v2):
        words, flag = tf.placeholder(tf.string, [2]), tf.placeholder(tf.bool, [])
        ids, table = tf.string_to_hash_bucket_fast(words, model.ROWS), model.make_table()
        chosen = tf.cond(flag, lambda: branch(ids), lambda: ids)
        write = tf.scatter_update(table, chosen[:1], tf.ones([1, model.DIM])).op
        rows = tf.nn.embedding_lookup(table, ids)
        assert_decisions(**{"collision_free" if widens else "dynamic": ["table"]})
        with initialized_session() as session:
            session.run(write, {words: pair, flag: widens})
            written = (session.run(rows, {words: pair}) == 1).all(axis=1)
    assert list(written) == [not widens, True]


def test_variable_that_is_only_named_like_a_mirror_is_its_own_table():
    tables = [tf.get_variable(name, [model.ROWS, model.DIM]) for name in ("a", "a/replica_1")]
    rows = [tf.nn.embedding_lookup(table, [1, 2]) for table in tables]
    assert_decisions(dynamic=["a", "a/replica_1"])
    with initialized_session() as session:
        assert (session.run(rows[0]) != session.run(rows[1])).all()


def test_asynchronous_must_be_a_flag():
    with pytest.raises(TypeError, match="asynchronous must be True or False"):
        tfra_compat.TableOptions(asynchronous="yes")


def column(name):
    return ops.tfra_compat_column(
        **dict.fromkeys(["shared_name", "shard_name", "table_name"], name),
        dtype=tf.float32,
        row_shape=[3],
        declared_rows=5,
        shards=1,
        shard=0,
        strategy="div",
        wide=True,
        negative_ids=False,
    )


def test_packed_column_is_copied_whole_and_a_damaged_one_is_refused():
    source, copy, keys = column("source"), column("copy"), [0, 4, 7, 1 << 60, 8]
    legacy, own = np.arange(15.0).reshape(5, 3), np.arange(20.0, 26).reshape(2, 3)
    words = tf.placeholder(tf.int64, [None])
    unpack = ops.tfra_compat_unpack(copy, True, words)
    rows = ops.tfra_compat_find(copy, np.int64(keys), tf.float32, [3])
    with tf.Session() as session:
        session.run(ops.tfra_compat_assign(source, np.float32(legacy)))
        session.run(ops.tfra_compat_upsert(source, keys[2:4], np.float32(own)))
        packed = session.run(ops.tfra_compat_pack(source, True))
        session.run(unpack, {words: packed})
        expected = [legacy[0], legacy[4], *own, legacy[3]]
        np.testing.assert_array_equal(session.run(rows), expected)

        for damaged in ([], packed[:-1], [-1], [1 << 62, 0], [*packed, 8, 9]):
            with pytest.raises(tf.errors.InvalidArgumentError, match="is not a copy of it"):
                session.run(unpack, {words: damaged})
        np.testing.assert_array_equal(session.run(rows), expected)
