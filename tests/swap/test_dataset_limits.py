"""What else may touch a dataset that hashes. Each case is right, keeps the buckets, or fails."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    minimize,
    table_of,
)
from harness.exports import simple_save
from harness.graphs import without_graph_rewrites

import tfra_compat

Dataset = tf.data.Dataset
BUCKETS = 3
WORDS = np.arange(8).astype(str)
ROWS = distinct_rows(BUCKETS + 1, DIM)


@tf.autograph.experimental.do_not_convert
def to_ids(words):
    return tf.strings.to_hash_bucket_fast(words, BUCKETS) + 1


def hashed():
    return Dataset.from_tensors(WORDS).map(to_ids).repeat()


def plain():
    return Dataset.from_tensors(np.arange(8) % 4).repeat()


def bare_iterator():
    return tf.data.Iterator.from_structure(tf.int64, [8])


def model(ids, name="table"):
    """Its step gives each of the eight ids another gradient."""
    rows = tf.nn.embedding_lookup(table_of(ROWS, name, parts=None), ids)
    return rows, tf.train.GradientDescentOptimizer(0.1).minimize(loss_of(rows))


def session_of_tables():
    return initialized_session(config=without_graph_rewrites())


def rows_after_a_step(session, rows, step, feeds=None):
    session.run(step, feeds)
    return session.run(rows, feeds)


def count_distinct(rows):
    return len(np.unique(rows, axis=0))


def assert_keeps_its_buckets(reason):
    assert_decisions(dynamic=["table"])
    assert reason in tfra_compat.explain()[0].reason


@pytest.mark.parametrize("beside_a_hash_in_the_model", [False, True])
def test_buckets_stay_by_default(beside_a_hash_in_the_model):
    tfra_compat.install()
    ids = hashed().take(1).get_single_element()
    rows, step = model(tf.concat([ids, to_ids(WORDS)], 0) if beside_a_hash_in_the_model else ids)
    assert_keeps_its_buckets("keep_buckets=False would remove those of StringToHashBucketFast")
    with session_of_tables() as session:
        assert count_distinct(rows_after_a_step(session, rows, step)) == BUCKETS


def cached_in_a_file(folder):
    return hashed().take(1).cache(str(folder / "cache")).repeat()


def cached_under_a_fed_name(folder):
    name = tf.placeholder_with_default(str(folder / "cache"), [])
    return hashed().take(1).cache(name).map(tf.identity).repeat()


def in_a_snapshot(folder):
    return hashed().take(1).snapshot(str(folder)).repeat()


def made_distinct(folder):
    return hashed().take(1).unbatch().unique().repeat().batch(8)


def made_distinct_in_a_map(folder):
    return hashed().map(lambda ids: tf.gather(*tf.unique(ids)))


def beside_plain_ids(folder):
    return hashed().take(2).concatenate(plain())


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (cached_in_a_file, "Hash after the cache"),
        (cached_under_a_fed_name, "Hash after the cache"),
        (in_a_snapshot, "pass through SnapshotDataset"),
        (made_distinct, "pass through UniqueDataset"),
        (made_distinct_in_a_map, "works on the distinct buckets"),
        (beside_plain_ids, "which are no hashes"),
    ],
)
def test_pipeline_that_keeps_its_buckets(dataset, reason, tmp_path):
    def run():
        iterator = tf.data.make_initializable_iterator(dataset(tmp_path))
        rows, step = model(iterator.get_next())
        with session_of_tables() as session:
            session.run(iterator.initializer)
            return [rows_after_a_step(session, rows, step) for _ in range(2)]

    # Stock writes the files that the swapped side reads.
    with fresh_graph():
        expected = run()
    tfra_compat.install(keep_buckets=False)
    np.testing.assert_allclose(run(), expected, atol=1e-6)
    assert_keeps_its_buckets(reason)


def test_file_cache_before_the_hash_is_no_obstacle(tmp_path):
    tfra_compat.install(keep_buckets=False)
    dataset = Dataset.from_tensors(WORDS).cache(str(tmp_path / "cache")).map(to_ids)
    rows, step = model(tf.data.make_one_shot_iterator(dataset.repeat()).get_next())
    with session_of_tables() as session:
        assert count_distinct(rows_after_a_step(session, rows, step)) == len(WORDS)


def with_saved_state():
    iterator = tf.data.make_one_shot_iterator(hashed().shuffle(2))
    tf.train.Saver([tf.data.experimental.make_saveable_from_iterator(iterator)])
    return iterator


def with_a_plain_initializer():
    iterator = bare_iterator()
    iterator.make_initializer(hashed())
    iterator.make_initializer(plain())
    return iterator


def with_a_plain_handle():
    tf.data.make_one_shot_iterator(hashed())
    tf.data.make_one_shot_iterator(plain())
    return tf.data.Iterator.from_string_handle(tf.placeholder(tf.string, []), tf.int64, [8])


def with_a_handle_in_a_function():
    iterator = tf.data.make_one_shot_iterator(hashed())
    read = tf.function(lambda h: tf.data.Iterator.from_string_handle(h, tf.int64, [8]).get_next())
    read(iterator.string_handle())
    return iterator


def with_a_shared_name():
    return tf.data.make_initializable_iterator(hashed(), "shared")


def with_no_initializer():
    hashed()
    return bare_iterator()


@pytest.mark.parametrize(
    ("iterator", "reason"),
    [
        (with_saved_state, "keeps an iterator's state in checkpoints"),
        (with_a_plain_initializer, "which are no hashes"),
        (with_a_plain_handle, "which are no hashes"),
        (with_a_handle_in_a_function, "by its string handle"),
        (with_a_shared_name, "has a shared_name"),
        (with_no_initializer, "has no dataset yet"),
    ],
)
def test_iterator_that_keeps_its_buckets(iterator, reason):
    tfra_compat.install(keep_buckets=False)
    model(iterator().get_next())
    assert_keeps_its_buckets(reason)


def test_iterator_that_ran_before_the_model_was_built_keeps_its_buckets():
    tfra_compat.install(keep_buckets=False)
    iterator = tf.data.make_initializable_iterator(hashed())
    with tf.Session() as session:
        session.run(iterator.initializer)
        rows, step = model(iterator.get_next())
        session.run(tf.global_variables_initializer())
        assert count_distinct(rows_after_a_step(session, rows, step)) == BUCKETS
        assert_keeps_its_buckets("a Session was already running IteratorV2")


def test_what_comes_after_the_first_run_is_served_or_refused():
    tfra_compat.install(keep_buckets=False)
    iterator = bare_iterator()
    first = iterator.make_initializer(hashed())
    rows, step = model(ids := iterator.get_next())
    with session_of_tables() as session:
        session.run(first)
        trained, buckets = rows_after_a_step(session, rows, step), session.run(ids)
        assert count_distinct(trained) == len(WORDS)

        another_hash = Dataset.from_tensors(WORDS).map(lambda words: to_ids(words) - 1)
        saver = tf.train.Saver([tf.data.experimental.make_saveable_from_iterator(iterator)])
        for refused, reason in [
            (iterator.make_initializer(plain()), "no hashes"),
            (iterator.make_initializer(another_hash), "other keys"),
            (saver.saver_def.save_tensor_name, "state in checkpoints"),
        ]:
            with pytest.raises(tf.errors.OpError, match=reason):
                session.run(refused)
        with pytest.raises(ValueError, match="keep_buckets"):
            session.run(rows, {ids: buckets})

        backwards = Dataset.from_tensors(WORDS[::-1]).map(to_ids).repeat()
        session.run(iterator.make_initializer(backwards))
        table = tf.global_variables()[0]
        np.testing.assert_equal(session.run(iterator.get_next()), buckets[::-1])
        for each in (rows, tf.nn.embedding_lookup(table, iterator.get_next())):
            np.testing.assert_equal(session.run(each), trained[::-1])

        # Its keys would need a further component.
        later = iterator.get_next()
        late_rows = tf.nn.embedding_lookup(table_of(ROWS[[0, 1, 2, 3, 0]], "late", None), later)
        late_step = tf.train.GradientDescentOptimizer(0.1).minimize(loss_of(late_rows))
        session.run(tf.global_variables("late")[0].initializer)
        assert count_distinct(rows_after_a_step(session, late_rows, late_step)) == BUCKETS
        assert_decisions(["late"], collision_free=["table"])


def test_late_plain_iterator_works_but_cannot_be_fed_to_a_table():
    tfra_compat.install(keep_buckets=False)
    handle, first = tf.placeholder(tf.string, []), tf.data.make_one_shot_iterator(hashed())
    rows, step = model(tf.data.Iterator.from_string_handle(handle, tf.int64, [8]).get_next())
    with session_of_tables() as session:
        feeds = {handle: session.run(first.string_handle())}
        late = tf.data.make_one_shot_iterator(plain())
        np.testing.assert_equal(session.run(late.get_next()), np.arange(8) % 4)
        with pytest.raises(tf.errors.OpError, match="no hashes"):
            session.run(late.string_handle())
        assert count_distinct(rows_after_a_step(session, rows, step, feeds)) == len(WORDS)


def test_other_readers_get_the_stock_elements():
    def run():
        dataset = hashed().take(1)
        iterator = tf.data.make_initializable_iterator(dataset.repeat())
        ids = iterator.get_next()
        models = [model(ids), model(ids - 1, "shifted"), model(ids, "bucketed")]
        total = dataset.reduce(np.zeros(8, np.int64), lambda total, each: total + each)
        with session_of_tables() as session:
            session.run(iterator.initializer)
            others = session.run([ids, total, dataset.get_single_element(), dataset.cardinality()])
            return others, [count_distinct(rows_after_a_step(session, *each)) for each in models]

    with fresh_graph():
        expected, _ = run()
    bucketed = tfra_compat.TableOptions(keep_buckets=True)
    tfra_compat.install(keep_buckets=False, tables={"bucketed": bucketed})
    np.testing.assert_equal(run(), (expected, [len(WORDS), len(WORDS), BUCKETS]))


def test_iterators_that_share_an_unseeded_shuffle_stay_in_step():
    tfra_compat.install(keep_buckets=False)
    tf.set_random_seed(None)
    pairs = Dataset.range(64).map(lambda value: (value % (BUCKETS + 1), value))
    pairs = pairs.shuffle(64, reshuffle_each_iteration=False).batch(64)
    iterators = [tf.data.make_initializable_iterator(pairs) for _ in range(2)]
    (ids, values), (_, labels) = (each.get_next() for each in iterators)
    model(ids)
    assert_keeps_its_buckets("Seed it")
    with session_of_tables() as session:
        session.run([each.initializer for each in iterators])
        np.testing.assert_equal(*session.run([values, labels]))


def test_export_that_takes_the_iterators_ids_is_refused(tmp_path):
    tfra_compat.install(keep_buckets=False)
    rows, step = model(ids := tf.data.make_one_shot_iterator(hashed()).get_next())
    with session_of_tables() as session:
        session.run(step)
        with pytest.raises(ValueError, match="keep_buckets"):
            simple_save(session, tmp_path / "export", {"ids": ids}, {"rows": rows})


def test_estimator(tmp_path):
    def input_fn():
        return Dataset.from_tensors(WORDS).map(lambda words: {"ids": to_ids(words)})

    def model_fn(features, mode):
        rows = tf.nn.embedding_lookup(table_of(ROWS), features["ids"], "div")
        loss = loss_of(rows)
        step = minimize(loss) if mode == "train" else None
        return tf.estimator.EstimatorSpec(mode, rows, loss, step)

    def receiver(dtype, to_ids):
        given = tf.placeholder(dtype, [None], "given")
        return tf.estimator.export.ServingInputReceiver({"ids": to_ids(given)}, given)

    config = tf.estimator.RunConfig(str(tmp_path), session_config=without_graph_rewrites())
    with fresh_graph({"keep_buckets": False}):
        tf.estimator.Estimator(model_fn, config=config).train(input_fn)
    # The checkpoint outranks the default.
    with fresh_graph({}):
        estimator = tf.estimator.Estimator(model_fn, config=config)
        predicted = np.array(list(estimator.train(input_fn).predict(input_fn)))
        assert count_distinct(predicted) == len(WORDS)
        export = estimator.export_saved_model(str(tmp_path), lambda: receiver(tf.string, to_ids))
        with pytest.raises(tf.errors.OpError, match="trained without hash buckets"):
            estimator.export_saved_model(str(tmp_path), lambda: receiver(tf.int64, tf.identity))
        with pytest.raises(tf.errors.OpError, match="trained without hash buckets"):
            estimator.evaluate(lambda: plain().map(lambda ids: {"ids": ids}), steps=1)
    with fresh_graph(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], export).signature_def
        output = signature["serving_default"].outputs["output"].name
        np.testing.assert_equal(session.run(output, {"given:0": WORDS}), predicted)


def test_export_that_hashes_in_a_dataset(tmp_path):
    with fresh_graph({"keep_buckets": False}):
        words = tf.placeholder(tf.string, [None], "words")
        dataset = Dataset.from_tensors(words).map(lambda each: (tf.zeros([2, 2]), to_ids(each)))
        rows, step = model(dataset.get_single_element()[1])
        with session_of_tables() as session:
            expected = rows_after_a_step(session, rows, step, {words: WORDS})
            simple_save(session, tmp_path / "export", {"words": words}, {"rows": rows})
    assert count_distinct(expected) == len(WORDS)
    with fresh_graph(), tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(tmp_path / "export"))
        np.testing.assert_equal(session.run(rows.name, {words.name: WORDS}), expected)
