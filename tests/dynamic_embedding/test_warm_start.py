"""TensorFlow's own warm starts and variable lists, with no `install()`."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close

import tfra_compat
from tfra_compat import dynamic_embedding as de
from tfra_compat import embedding_variable as ev

v1 = tf.compat.v1
IDS = np.int64([5, -7])


class Model:
    """From zero, the first step adds 1 to the bias and the rows, and the second 1.5."""

    def __init__(self, scope="model", **table):
        with v1.variable_scope(scope):
            self.table = de.get_variable("items", devices=["/CPU:0"] * 2, **table)
            self.bias = v1.get_variable("bias", initializer=0.0)
        self.rows, self.wrapper = de.embedding_lookup(
            self.table, IDS, name="user", return_trainable=True
        )
        again = de.embedding_lookup(self.table, IDS, name="again")
        self.loss = -(tf.reduce_sum(self.rows + again) / 2 + self.bias)
        optimizer = de.DynamicEmbeddingOptimizer(v1.train.MomentumOptimizer(1, 0.5))
        self.step = optimizer.minimize(self.loss, v1.train.get_or_create_global_step())

    def values(self, session):
        rows, bias = session.run([self.rows, self.bias])
        assert rows[0] == rows[1]
        return rows.item(0), bias

    def after_a_step(self, session):
        session.run(v1.global_variables_initializer())
        session.run(self.step)
        return self.values(session)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("source"))
    with tf.Graph().as_default(), v1.Session() as session:
        model = Model(restrict_policy=de.FrequencyRestrictPolicy)
        assert model.after_a_step(session) == (1, 1)
        v1.train.Saver().save(session, f"{folder}/model")
    return folder


EMPTY, LOADED, WITH_SLOTS = 1, 2, 2.5
SELECTIONS = {
    "default": (lambda model: ".*", (LOADED, LOADED)),
    "name": (lambda model: "model/items", (LOADED, EMPTY)),
    "whole name": (lambda model: "model/items$", (LOADED, EMPTY)),
    "others": (lambda model: ".*bias", (EMPTY, LOADED)),
    "all but": (lambda model: "(?!model/items:0)", (EMPTY, LOADED)),
    "none": (lambda model: None, (EMPTY, EMPTY)),
    "regexes": (lambda model: ["model/"], (WITH_SLOTS, WITH_SLOTS)),
    "regexes without slots": (lambda model: ["model/items[^/]"], (LOADED, EMPTY)),
    "table": (lambda model: [model.table, model.bias], (LOADED, LOADED)),
    "wrappers": (lambda model: v1.trainable_variables(), (LOADED, LOADED)),
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_warm_start_selects_a_table_as_a_variable(source, session, selection):
    model, (select, expected) = Model(), SELECTIONS[selection]
    v1.train.warm_start(source, select(model))
    assert model.after_a_step(session) == expected


def test_slots_follow_a_renamed_table(source, session):
    model = Model("new")
    v1.train.warm_start(source, ["new/items"], None, {"new/items": "model/items"})
    assert model.after_a_step(session) == (WITH_SLOTS, EMPTY)


def test_two_tables_start_from_one(source, session):
    tables = [de.get_variable(name) for name in "ab"]
    v1.train.warm_start(source, ".*", None, dict.fromkeys("ab", "model/items"))
    session.run(v1.global_variables_initializer())
    assert session.run([table.size() for table in tables]) == [2, 2]


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (lambda model: {"model/": "new/"}, (WITH_SLOTS, WITH_SLOTS)),
        (lambda model: {"model/items": "new/items"}, (LOADED, EMPTY)),
        (lambda model: {"model/items": model.table, "model/bias": model.bias}, (LOADED, LOADED)),
    ],
    ids=["scope", "name", "objects"],
)
def test_init_from_checkpoint(source, session, assignments, expected):
    model = Model("new")
    v1.train.init_from_checkpoint(source, assignments(model))
    assert model.after_a_step(session) == expected


def test_frozen_tables_and_counts_are_loaded_if_they_are_there(source, session):
    with v1.variable_scope("model"):
        table = de.get_variable(
            "items", trainable=False, restrict_policy=de.FrequencyRestrictPolicy
        )
    new = de.get_variable("new", trainable=False)
    v1.train.warm_start(source)
    session.run(v1.global_variables_initializer())
    assert session.run([table.size(), table.restrict_policy.status.size(), new.size()]) == [2, 2, 0]


def test_an_embedding_variable(source, session):
    variable = ev.get_variable("model/items", 1)
    v1.train.warm_start(source)
    session.run(v1.global_variables_initializer())
    assert session.run(tf.gather(variable, IDS)).tolist() == [[1], [1]]


def test_a_checkpoint_of_tfra(session):
    folder = Path(__file__).parents[1] / "checkpoints/data/tfra/beside_ftrl"
    expected = json.loads((folder / "expected.json").read_text())
    rows = de.embedding_lookup(de.get_variable("model/items", dim=3), expected["ids"])
    optimizer = de.DynamicEmbeddingOptimizer(v1.train.FtrlOptimizer(0.1))
    step = optimizer.minimize(tf.reduce_sum(tf.sin(rows)))
    v1.train.warm_start(str(folder / "model.ckpt-3"), ["model/items"])
    session.run(v1.global_variables_initializer())
    session.run(step)
    assert_close(session.run(rows), np.float32(expected["rows_after_step"]))


def test_rows_are_loaded_before_workers_may_start_and_only_once(source, session):
    model = Model()
    assignment = model.bias.initializer
    v1.train.warm_start(source, "model/items")
    session.run(assignment)
    assert session.run(model.table.size()) == 2
    assert [model.after_a_step(session)[0] for _ in range(2)] == [2, 3.5]


def test_a_session_that_has_run_and_a_second_warm_start(source, session):
    model = Model()
    session.run(model.table.size())
    v1.train.warm_start(source, "model/items")
    assert model.after_a_step(session) == (LOADED, EMPTY)
    session.run(model.table.clear())
    v1.train.warm_start(source, "model/bias")
    assert model.after_a_step(session) == (LOADED, LOADED)


def test_beside_a_swapped_table(source):
    tfra_compat.install()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            swapped = v1.get_variable("swapped", [4, 1], initializer=tf.ones_initializer())
            table = de.get_variable("model/items")
            rows = tf.nn.embedding_lookup(swapped, [9]) + de.embedding_lookup(table, IDS)
            v1.train.warm_start(source, "model")
            session.run(v1.global_variables_initializer())
            assert session.run(rows).tolist() == [[2], [2]]
            assert [each.dynamic for each in tfra_compat.explain()] == [True]
    finally:
        tfra_compat.uninstall()


VOCABULARY = {"model/items": v1.train.VocabInfo("new.txt", 2, 0, "old.txt")}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["user"], ValueError, "matches the lookup 'user/user:0', but not its dynamic table"),
        ([["model/items/"]], ValueError, "is a slot: warm-start it with its table"),
        ([None, VOCABULARY], ValueError, "'model/items' is keyed by its ids"),
        ([".*", None, {"model/items": "other"}], tf.errors.NotFoundError, "other"),
    ],
)
def test_what_cannot_be_loaded_is_an_error(source, session, arguments, error, message):
    model = Model()
    with pytest.raises(error, match=message):
        v1.train.warm_start(source, *arguments)
        model.after_a_step(session)


def model_fn(features, mode, params):
    model = Model(**params)
    values = {"values": tf.stack([model.rows[0, 0], model.bias])[None]}
    return tf.estimator.EstimatorSpec(mode, values, model.loss, model.step)


def predict(estimator):
    return next(estimator.predict(lambda: tf.data.Dataset.from_tensors(0)))["values"].tolist()


def test_an_estimator_starts_from_a_folder_and_then_resumes(source, tmp_path):
    estimator = tf.estimator.Estimator(model_fn, tmp_path, warm_start_from=source)
    assert predict(estimator) == [1, 1]
    assert predict(estimator.train(lambda: 0, steps=1)) == [2, 2]
    assert predict(estimator.train(lambda: 0, steps=1)) == [3.5, 3.5]


def test_the_hook_outranks_an_estimators_settings(source, tmp_path):
    start = tf.estimator.WarmStartSettings(source, "new/items")
    estimator = tf.estimator.Estimator(model_fn, tmp_path, None, {"scope": "new"}, start)
    hook = de.WarmStartHook(source, "new/items", {"new/items": "model/items"})
    assert predict(estimator.train(lambda: 0, [hook], steps=1)) == [LOADED, EMPTY]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "listed",
    [v1.global_variables, lambda: {each.op.name: each for each in v1.global_variables()}],
    ids=["list", "dict"],
)
def test_a_saver_of_all_global_variables_holds_the_tables(tmp_path, listed, sharded):
    path = str(tmp_path / "model")
    with tf.Graph().as_default(), v1.Session() as session:
        Model(restrict_policy=de.FrequencyRestrictPolicy).after_a_step(session)
        v1.train.Saver(listed(), sharded=sharded).save(session, path)
    with tf.Graph().as_default(), v1.Session() as session:
        model = Model(restrict_policy=de.FrequencyRestrictPolicy)
        v1.train.Saver(listed(), sharded=sharded).restore(session, path)
        session.run(model.step)
        assert model.values(session) == (WITH_SLOTS, WITH_SLOTS)
        assert session.run(model.table.restrict_policy.status.lookup(5)) == 2


def test_a_saver_of_all_global_variables_restores_a_checkpoint_without_tables(tmp_path, source):
    path = str(tmp_path / "model")
    with tf.Graph().as_default(), v1.Session() as session:
        Model(checkpoint=False).after_a_step(session)
        v1.train.Saver(v1.global_variables()).save(session, path)
    with tf.Graph().as_default(), v1.Session() as session:
        model = Model()
        v1.train.Saver(v1.global_variables()).restore(session, path)
        assert model.values(session) == (0, 1)
        v1.train.Saver([model.bias]).restore(session, f"{source}/model")
        assert model.values(session) == (0, 1)
