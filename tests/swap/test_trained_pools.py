"""What whole-table updates do to rows that are not stored, to hashed keys, and to checkpoints."""

import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    assert_estimator_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    table_of,
)

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.checkpoints import Checkpoint, Level, to_static


class Model:
    """A table under L2 and Adam, whose loss is a sum over the looked-up rows."""

    def __init__(self, table, strength=0.01, hash_buckets=None):
        self.keys = tf.placeholder(tf.string if hash_buckets else tf.int64, [None])
        ids = tf.strings.to_hash_bucket_fast(self.keys, hash_buckets) if hash_buckets else self.keys
        self.rows = tf.nn.embedding_lookup(table, ids, "div")
        self.penalty = tf.nn.l2_loss(table)
        loss = tf.nn.l2_loss(self.rows - 1) + strength * self.penalty
        self.step = tf.train.AdamOptimizer(0.002).minimize(loss)
        self.saver = tf.train.Saver()

    def train(self, session, batches):
        return [session.run([self.penalty, self.step], {self.keys: each})[0] for each in batches]

    def read(self, session, keys):
        return session.run(self.rows, {self.keys: keys})


def test_unseen_rows_of_a_huge_table_decay_as_a_small_static_copy_does():
    random = np.random.default_rng(0)
    ids = random.integers(2_000_000_000, size=40)
    batches = random.integers(20, size=(100, 8))
    with fresh_graph({}):
        model = Model(make_table(shape=[2_000_000_000, 16], parts=2))
        assert_decisions(dynamic=["table"])
        with initialized_session() as session:
            start = model.read(session, ids)
            penalties = model.train(session, ids[batches])
            actual = model.read(session, ids)
    with fresh_graph():
        model = Model(table_of(start))
        with initialized_session() as session:
            model.train(session, batches)
            assert_close(actual, model.read(session, range(40)))
    assert np.abs(actual[20:] - start[20:]).mean() > 0.1
    # Half the variance of the initializer for each element, as far as a pool's samples show it.
    assert penalties[0] == pytest.approx(2e9 * 16 * 0.25 / 2, rel=0.02)
    assert penalties[-1] < 0.7 * penalties[0]


BUCKETS = 7
START = distinct_rows(BUCKETS, DIM)


def words_by_bucket():
    words = np.arange(100).astype(str)
    with fresh_graph(), tf.Session() as session:
        buckets = session.run(tf.strings.to_hash_bucket_fast(words, BUCKETS))
    return [words[buckets == each] for each in range(BUCKETS)]


@pytest.mark.parametrize("parts", [None, 2])
def test_without_collisions_a_table_without_buckets_equals_stock(parts):
    words = np.array([each[0] for each in words_by_bucket()])
    # The last word comes late, and starts from a bucket that has decayed.
    batches = [*words[np.random.default_rng(0).integers(4, size=(99, 3))], words[4:5]]

    def run(install):
        with fresh_graph(install):
            model = Model(table_of(START, parts=parts), 0.5, BUCKETS)
            if install is not None:
                assert_decisions(collision_free=["table"])
            with initialized_session() as session:
                return model.train(session, batches), model.read(session, words)

    assert_close(run({}), run(None))


@pytest.mark.parametrize("options", [{}, {"regularize": "touched"}])
def test_a_graph_that_does_not_train_opens_what_a_regularizer_trained(options, tmp_path):
    regularizers = {
        "plain": tf.nn.l2_loss,
        "keras": tf.keras.regularizers.l1_l2(),
        "inside": lambda table: tf.reduce_sum(0.1 * tf.abs(table)),
    }
    words, results = words_by_bucket()[0][:2], []
    for mode in ("train", "evaluate", "predict"):
        with fresh_graph(options):
            ids = tf.strings.to_hash_bucket_fast(words, BUCKETS)
            rows = [
                tf.nn.embedding_lookup(table_of(START, name, None, regularizer=each), ids)
                for name, each in regularizers.items()
            ]
            if mode != "predict":
                loss = loss_of(*rows) + tf.losses.get_regularization_loss()
            if mode == "train":
                step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
            saver = tf.train.Saver()
            assert_decisions(collision_free=regularizers)
            with initialized_session() as session:
                if mode == "train":
                    session.run(step)
                    saver.save(session, f"{tmp_path}/model")
                saver.restore(session, f"{tmp_path}/model")
                results.append(session.run(rows))
    assert_close(results[1:], results[:1] * 2)


def test_each_further_key_of_a_bucket_adds_its_row_to_the_sums():
    [first, second, third, *_], *others = words_by_bucket()
    tfra_compat.install()
    table, words = table_of(START, parts=None), tf.placeholder(tf.string, [None])
    rows = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(words, BUCKETS))
    penalty = tf.nn.l2_loss(table)
    gradients, norm = tf.clip_by_global_norm(tf.gradients(tf.reduce_sum(rows) + penalty, table), 99)
    step = tf.train.GradientDescentOptimizer(0.5).apply_gradients(zip(gradients, [table]))
    assert_decisions(collision_free=["table"])
    with initialized_session() as session:
        values = session.run([penalty, norm, step], {words: [first, second]})
        assert_close(values[0], np.float32(np.square(START).sum() / 2))
        assert_close(values[1], np.linalg.norm([START[0] + 1, START[0] + 1, *START[1:]]))
        trained = START[0] - (START[0] + 1) / 2
        keys = [first, second, third, others[0][0]]
        assert_close(session.run(rows, {words: keys}), np.stack([trained, trained, *START[:2] / 2]))
        terms = np.square([trained, trained, *START[1:] / 2])
        assert_close(session.run(penalty), np.float32(terms.sum() / 2))


@pytest.mark.parametrize("ref_variables", [False, True])
def test_assignments_that_are_run_by_fetching_their_results(ref_variables):
    def run(install):
        with fresh_graph(install, ref_variables):
            turns, tables = [], []
            for name in ("none", "gain", "clear"):
                table = table_of(START, name, parts=None)
                ids = tf.strings.to_hash_bucket_fast(["a", "b"], BUCKETS)
                tables.append(tf.nn.embedding_lookup(table, ids))
                [gradient] = tf.gradients(loss_of(tables[-1]) + tf.nn.l2_loss(table), table)
                total = tf.Variable(tf.zeros(table.shape), trainable=False)
                add, clear = total.assign_add(gradient), total.assign(tf.zeros(table.shape))
                turns += [
                    add if name == "gain" else tf.group(add),
                    tf.train.GradientDescentOptimizer(0.1).apply_gradients([(total, table)]),
                    clear if name == "clear" else tf.group(clear),
                ]
            if install is not None:
                assert_decisions(dynamic=["gain", "clear"], collision_free=["none"])
            with initialized_session() as session:
                fetched = [session.run(each) for each in turns * 2]
                return [each for each in fetched if each is not None], session.run(tables[1:])

    assert_close(run({}), run(None))


ROWS = 40_000
IDS = np.arange(0, ROWS, 97)


def test_trained_pools_are_saved_resharded_and_converted(tmp_path):
    batches = IDS[np.random.default_rng(0).integers(100, size=(9, 8))]
    with fresh_graph({"incremental_saves": True}):
        # Large enough for an incremental save.
        table = make_table(shape=[ROWS, 32])
        model, seen = Model(table), np.arange(0, ROWS, 3)
        with initialized_session() as session:
            model.train(session, [seen])
            for batch in batches[:3]:
                model.train(session, [batch])
                path = model.saver.save(session, f"{tmp_path}/model")
            saved = model.read(session, IDS)
            expected = model.train(session, batches[3:]), model.read(session, IDS)
    assert all(each.base for each in Checkpoint(path).table("table").shards)

    (tmp_path / "static").mkdir()
    to_static.convert(Checkpoint(path), str(tmp_path / "static"), None, lambda *_: None)
    for install, prefix in (({}, path), (None, f"{tmp_path}/static/model")):
        with fresh_graph(install), tf.Session() as session:
            model = Model(make_table(shape=[ROWS, 32], parts=2))
            model.saver.restore(session, prefix)
            np.testing.assert_array_equal(model.read(session, IDS), saved)
            penalties = model.train(session, batches[3:])
            assert_close(model.read(session, IDS), expected[1])
            # A static variable sums the very rows, where a table takes the mean of its pool.
            np.testing.assert_allclose(
                penalties, expected[0], rtol=5e-3 if install is None else 1e-5
            )


@pytest.mark.parametrize("amsgrad", [False, True])
def test_momentum_from_a_penalty_runs_out_under_sparse_steps(amsgrad, tmp_path):
    def run(install):
        with fresh_graph(install):
            table = make_table(shape=[ROWS, DIM], parts=None, initializer=tf.ones_initializer())
            loss, rows = loss_of(tf.gather(table, [1, 2, 1])), tf.gather(table, [1, 2, 3])
            adam = tf.keras.optimizers.legacy.Adam(0.01, beta_1=0.2, amsgrad=amsgrad)
            dense, sparse = (
                tf.group(adam.get_updates(each, [table]))
                for each in (loss + tf.nn.l2_loss(table), loss)
            )
            saver, results = tf.train.Saver(), []
            if install is not None:
                assert_decisions(dynamic=["table"])
            with initialized_session() as session:
                session.run(dense)
                path = saver.save(session, f"{tmp_path}/{install is None}")
            with tf.Session() as session:
                saver.restore(session, path)
                for step in [sparse] * 60 + [dense, sparse]:
                    session.run(step)
                    results.append(session.run(rows))
            return results

    assert_close(run({}), run(None))


def test_pools_that_are_some_steps_apart_are_not_expanded(tmp_path):
    with fresh_graph({}):
        table = make_table(shape=[2**40, DIM], parts=2)
        rows = tf.nn.embedding_lookup(table, tf.constant([5, 2**39 + 5], tf.int64), "div")
        first, second = (tf.assign_sub(each, each / 4).op for each in table)
        saver = tf.train.Saver()
        with initialized_session() as session:
            start = session.run(rows)
            for step in (first, second, first):
                session.run(step)
            path = saver.save(session, f"{tmp_path}/apart")
    with fresh_graph({}), tf.Session() as session:
        table = make_table(shape=[2**40, DIM], parts=3)
        rows = tf.nn.embedding_lookup(table, tf.constant([5, 2**39 + 5], tf.int64), "div")
        saver = tf.train.Saver()
        saver.restore(session, path)
        assert_close(session.run(rows), start * np.float32(0.75**2))
        saved = Checkpoint(saver.save(session, f"{tmp_path}/again")).table("table")
    assert [sum(len(keys) for keys, _ in each.chunks(Level.BASE)) for each in saved.shards] == [
        0
    ] * 3


def test_concurrent_steps_lose_no_update():
    tfra_compat.install()
    table = make_table(shape=[ROWS, DIM], parts=None, initializer=tf.zeros_initializer())
    ids = tf.placeholder(tf.int64, [None])
    rows = tf.nn.embedding_lookup(table, ids)
    [gradient] = tf.gradients(tf.reduce_sum(rows), table)
    step = table.assign(table + tf.convert_to_tensor(gradient) + 2).op
    assert_decisions(dynamic=["table"])

    def work(own):
        for number in range(100):
            session.run(step, {ids: [0, own + number]})

    with initialized_session() as session:
        workers = [threading.Thread(target=work, args=[100 * each]) for each in (1, 2, 3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, workers))
        assert session.run(rows, {ids: range(401)})[:, 0].tolist() == (
            [900] + [600] * 99 + [601] * 300 + [600]
        )


def test_a_key_that_waits_or_is_evicted_reads_the_decayed_pool():
    tfra_compat.install(tables={"table": TableOptions(admit_after=2, max_rows=1)})
    table, ids = make_table(shape=[ROWS, DIM], parts=None), tf.placeholder(tf.int64, [None])
    rows = tf.nn.embedding_lookup(table, ids)
    step = tf.train.GradientDescentOptimizer(0.5).minimize(
        tf.reduce_sum(rows) + tf.nn.l2_loss(table)
    )
    with initialized_session() as session:
        start = session.run(rows, {ids: [1, 2, 3]})
        for batch in ([1], [1], [2, 3], [2]):
            session.run(step, {ids: batch})
        assert_close(
            session.run(rows, {ids: [1, 2, 3]}), start / 16 - np.float32([[0], [0.5], [0]])
        )


def test_estimator_trains_evaluates_and_predicts_with_an_average():
    def model_fn(features, mode):
        table = make_table(regularizer=lambda each: 0.1 * tf.nn.l2_loss(each))
        averages = tf.train.ExponentialMovingAverage(0.5)
        rows = tf.nn.embedding_lookup(table, features["ids"])
        loss = loss_of(rows) + tf.losses.get_regularization_loss()
        if mode != "train":
            scaffold = tf.train.Scaffold(
                saver=tf.train.Saver(
                    {
                        "table/ExponentialMovingAverage": table,
                        "global_step": tf.train.get_global_step(),
                    }
                )
            )
            return tf.estimator.EstimatorSpec(mode, rows, loss, scaffold=scaffold)
        step = tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        with tf.control_dependencies([step]):
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=averages.apply(list(table)))

    assert_estimator_matches_stock(
        lambda **config: tf.estimator.Estimator(model_fn, config=tf.estimator.RunConfig(**config)),
        lambda batch: ({"ids": batch.ids()}, None),
        dynamic=["table"],
    )
