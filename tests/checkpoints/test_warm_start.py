"""Every way to start a new model from an old checkpoint."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim
from checkpoints.jobs import (
    DECLARED,
    WORDS,
    assert_same_future,
    running,
    stock,
    swapped,
    trained_checkpoint,
)
from harness import DIM, ROWS, assert_decisions, fresh_graph, loss_of, make_table, minimize

import tfra_compat


def by_regex(job, prefix):
    tf.train.warm_start(prefix, "new", var_name_to_prev_var_name={"new": "old/table"})
    job.initialize()


def by_variable_list(job, prefix):
    tf.train.warm_start(prefix, list(job.table), var_name_to_prev_var_name={"new": "old/table"})
    job.initialize()


def by_name(job, prefix):
    tf.train.init_from_checkpoint(prefix, {"old/table": "new"})
    job.initialize()


def by_partitions(job, prefix):
    tf.train.init_from_checkpoint(prefix, {"old/table": list(job.table)})
    job.initialize()


def by_saver(job, prefix):
    tf.train.Saver({"old/table": job.table}).restore(job.initialize().session, prefix)


def by_slim_feeds(job, prefix):
    assign, feeds = tf_slim.assign_from_checkpoint(prefix, {"old/table": list(job.table)})
    job.initialize().session.run(assign, feeds)


def by_slim_function(job, prefix):
    variables = {"old/table": list(job.table), "absent": job.scale}
    tf_slim.assign_from_checkpoint_fn(prefix, variables, True)(job.initialize().session)


ROUTES = [by_regex, by_variable_list, by_name, by_partitions, by_saver]
ROUTES += [by_slim_feeds, by_slim_function]


@pytest.fixture(scope="module", params=["static", "dynamic"])
def source(request, tmp_path_factory):
    job = running(None if request.param == "static" else {}, name="old/table", hashed=True)
    return trained_checkpoint(tmp_path_factory.mktemp("source"), job, WORDS)


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_brings_every_row_under_a_new_name_and_shard_count(source, route):
    prefix, expected = source
    with swapped(name="new", hashed=True, parts=2) as job:
        route(job, prefix)
        np.testing.assert_array_equal(job.read(WORDS), expected["rows"])
        assert job.session.run([job.scale, job.global_step]) == [1, 0]


def test_a_scope_brings_the_slots_too(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, swapped(name="old/table", hashed=True), WORDS)
    with swapped(name="old/table", hashed=True, parts=5) as job:
        tf.train.warm_start(str(tmp_path), [".*"])
        assert_same_future(job.initialize().future(WORDS), expected)
    with swapped(name="new/table", hashed=True, parts=None) as job:
        tf.train.init_from_checkpoint(prefix, {"old/": "new/"})
        np.testing.assert_array_equal(job.initialize().read(WORDS), expected["rows"])


def test_slots_that_are_not_warm_started_begin_afresh_as_in_stock(tmp_path):
    prefix, _ = trained_checkpoint(tmp_path, stock(), DECLARED)
    futures = []
    for options in (None, {}):
        with running(options, ref_variables=True) as job:
            tf.train.warm_start(prefix)
            futures.append(job.initialize().future(DECLARED))
    assert_same_future(*futures, exact=False)


def test_one_saved_table_starts_two_variables(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, swapped(), DECLARED)
    with fresh_graph({}), tf.Session() as session:
        rows = [tf.nn.embedding_lookup(make_table(name), DECLARED) for name in "ab"]
        tf.train.warm_start(prefix, var_name_to_prev_var_name={"a": "table", "b": "table"})
        session.run(tf.global_variables_initializer())
        assert_decisions(["a", "b"])
        np.testing.assert_array_equal(session.run(rows), [expected["rows"]] * 2)


def test_another_shape_is_refused_as_in_stock(tmp_path):
    prefix, _ = trained_checkpoint(tmp_path, swapped(), DECLARED)
    with swapped(parts=None, shape=(ROWS, DIM + 1)) as job:
        with pytest.raises(ValueError, match="doesn't match with shape"):
            tf.train.warm_start(prefix)
        with pytest.raises(ValueError, match=r"saved with shape \[23, 4\]"):
            tf_slim.assign_from_checkpoint(prefix, [job.table])


@pytest.mark.parametrize("options", [None, {}])
@pytest.mark.parametrize("strategy", ["div", "mod"])
def test_words_keep_their_rows_when_the_vocabulary_changes(tmp_path, options, strategy):
    old, new = list("abcdefg"), list("gxbcyaz")
    for name, words in {"old": old, "new": new}.items():
        (tmp_path / name).write_text("\n".join(words) + "\n")
    job = running(options, shape=(7, DIM), strategy=strategy)
    prefix, saved = trained_checkpoint(tmp_path, job, list(range(7)))
    fresh = np.ones(DIM, np.float32)
    expected = [saved["rows"][old.index(word)] if word in old else fresh for word in [*new, "oov"]]
    info = tf.train.VocabInfo(
        str(tmp_path / "new"), 7, 1, str(tmp_path / "old"), -1, tf.ones_initializer()
    )
    for parts in (None, 2):
        with swapped(shape=(8, DIM), strategy=strategy, parts=parts) as job:
            tf.train.warm_start(prefix, var_name_to_vocab_info={"table": info})
            np.testing.assert_array_equal(job.initialize().read(list(range(8))), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_static_variable_remaps_a_saved_table_as_stock_remaps_its_tensor(tmp_path, axis):
    (tmp_path / "old").write_text("a\nb\nc\nd\n")
    (tmp_path / "new").write_text("d\nx\nb\na\n")
    info = tf.train.VocabInfo(str(tmp_path / "new"), 4, 0, str(tmp_path / "old"), axis=axis)
    start, _ = trained_checkpoint(tmp_path / "start", stock(shape=(4, 4)), [0, 1, 2, 3])
    with swapped(shape=(4, 4)) as job:
        dynamic = job.restore(start).save(tmp_path / "dynamic")
    values = []
    for options, prefix in [(None, start), ({}, dynamic)]:
        with fresh_graph(options), tf.Session() as session:
            matrix = make_table(shape=(4, 4), parts=2).as_tensor()
            tf.train.warm_start(prefix, var_name_to_vocab_info={"table": info})
            session.run(tf.global_variables_initializer())
            values.append(session.run(matrix))
    np.testing.assert_array_equal(*values)
    assert np.count_nonzero(values[0]) == 12


class Exporter(tf.train.SessionRunHook):
    """Keeps the keys and rows that an Estimator's table ends its training with."""

    def build(self, table):
        self._export = tfra_compat.table(table).export()
        return self

    def end(self, session):
        assert_decisions(["table"], graph=session.graph)
        self.keys, self.rows = session.run(self._export)


def train_estimator(model_dir, ids, warm_start_from=None):
    exporter = Exporter()

    def model_fn(features, mode):
        table = make_table(shape=(10**6, DIM))
        loss = loss_of(tf.nn.embedding_lookup(table, features))
        hooks = [exporter.build(table)]
        return tf.estimator.EstimatorSpec(mode, None, loss, minimize(loss), training_hooks=hooks)

    estimator = tf.estimator.Estimator(model_fn, str(model_dir), warm_start_from=warm_start_from)
    estimator.train(lambda: tf.constant(ids, tf.int64), steps=1)
    return dict(zip(exporter.keys.tolist(), exporter.rows.tolist()))


def test_an_estimator_warm_starts_once_and_its_model_dir_wins_after(tmp_path):
    with fresh_graph({}):
        first = train_estimator(tmp_path / "a", list(range(100)))
        second = train_estimator(tmp_path / "b", [100, 101], str(tmp_path / "a"))
        settings = tf.estimator.WarmStartSettings(str(tmp_path / "a"), "tab.*")
        third = train_estimator(tmp_path / "b", [0], settings)
    assert sorted(second) == list(range(102))
    assert {key: second[key] for key in range(100)} == first
    assert [key for key in range(102) if third[key] != second[key]] == [0]


@pytest.mark.parametrize(
    "source, model",
    [
        (stock, {"ref_variables": True}),
        (stock, {"ref_variables": True, "control_flow_v2": False}),
        (swapped, {"shape": (2 * 10**9, DIM), "parts": None}),
        (swapped, {"hashed": True}),
        (swapped, {"hashed": True, "ref_variables": True}),
    ],
)
def test_a_moving_average_starts_as_its_warm_started_table(tmp_path, source, model):
    ids = WORDS if model.get("hashed") else DECLARED
    prefix, saved = trained_checkpoint(tmp_path, source(**model), ids)
    with swapped(**model) as job:
        tf.train.init_from_checkpoint(prefix, {"table": "table"})
        parts = [job.table] if "parts" in model else list(job.table)
        averages = tf.train.ExponentialMovingAverage(0.5)
        averages.apply(parts)
        shadows = list(map(averages.average, parts))
        keys = job.ids
        if model.get("hashed"):
            keys = tf.strings.to_hash_bucket_fast(tf.as_string(keys), ROWS)
        averaged = tf.nn.embedding_lookup(shadows, keys)
        alone = tf.variables_initializer(shadows)
        # While the table has no value, and then while it gets one.
        for initializer in (alone, tf.global_variables_initializer()):
            job.session.run(initializer)
            np.testing.assert_array_equal(job.session.run(averaged, {job.ids: ids}), saved["rows"])
        trained = job.train(ids).read(ids)
        job.session.run(alone)
        np.testing.assert_array_equal(job.read(ids), trained)
        np.testing.assert_array_equal(job.session.run(averaged, {job.ids: ids}), trained)


def test_reading_the_initial_value_of_a_warm_started_table_does_not_reset_it(tmp_path):
    prefix, saved = trained_checkpoint(tmp_path, stock(parts=None), DECLARED)
    with swapped(parts=None) as job:
        tf.train.init_from_checkpoint(prefix, {"table": "table"})
        anchor = tf.Variable(job.table.initial_value, False)
        trained = job.initialize().train(DECLARED).read(DECLARED)
        job.session.run(anchor.initializer)
        np.testing.assert_array_equal(job.session.run(anchor), saved["rows"])
        np.testing.assert_array_equal(job.read(DECLARED), trained)
