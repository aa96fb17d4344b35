"""Whatever an Estimator trains, it also evaluates, predicts and exports."""

import collections
import logging
import os
import random
import re
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    loss_of,
    minimize,
    table_of,
)
from harness.graphs import without_graph_rewrites

import tfra_compat
from tfra_compat.patches import look_ahead

ROWS = 5
WORDS = [str(number) for number in range(12)]


def hashed(features):
    return tf.strings.to_hash_bucket_fast(features["word"], ROWS)


def looks_up(table, ids):
    return tf.nn.embedding_lookup(table, ids)


def ranks_all_items(table, ids):
    return tf.matmul(looks_up(table, ids), table, transpose_b=True)


def only_multiplies(table, ids):
    return tf.matmul(tf.to_float(ids)[:, None] * tf.ones([DIM]), table, transpose_b=True)


def halves_the_ids(table, ids):
    return looks_up(table, ids // 2)


def pools_distinct_buckets(table, ids):
    return looks_up(table, ids) + tf.reduce_sum(looks_up(table, tf.unique(ids)[0]), 0)


def leaves_it_unused(table, ids):
    return tf.to_float(ids)


def returns_the_table(table, ids):
    return tf.convert_to_tensor(table)


def returns_the_distinct_rows(table, ids):
    distinct, positions = tf.unique(ids)
    tf.gather(rows := looks_up(table, distinct), positions)
    return rows


class Model:
    """Each mode uses `items` in its own way, and all look `users` up."""

    def __init__(self, to_ids=hashed, **uses):
        self.to_ids, self.uses = to_ids, uses
        # In a file, since the other modes are built in another process.
        self._calls = tempfile.TemporaryFile("a+", buffering=1)  # noqa: SIM115

    @property
    def calls(self):
        self._calls.seek(0)
        return collections.Counter(self._calls.read().split())

    def model_fn(self, features, mode, config):
        print(mode, file=self._calls)
        ids = self.to_ids(features)
        items = table_of(distinct_rows(ROWS, DIM), "items", parts=2)
        users = table_of(distinct_rows(ROWS, DIM, seed=1), "users", parts=None)
        outputs = {"items": self.uses.get(mode, looks_up)(items, ids)}
        outputs["users"] = looks_up(users, self.to_ids(features))
        loss = None if mode == "infer" else loss_of(*outputs.values())
        if mode != "train":
            return tf.estimator.EstimatorSpec(mode, outputs, loss)
        features.clear()
        self.graph = tf.get_default_graph()
        return tf.estimator.EstimatorSpec(mode, {**outputs, ("a", "b"): ids}, loss, minimize(loss))


def estimator_of(model_fn, folder, **arguments):
    config = tf.estimator.RunConfig(
        str(folder), session_config=without_graph_rewrites(), checkpoint_save_graph_def=False
    )
    return tf.estimator.Estimator(model_fn, config=config, **arguments)


def words():
    return tf.data.Dataset.from_tensors({"word": WORDS})


def predictions(estimator, input_fn=words):
    return next(estimator.predict(input_fn, yield_single_examples=False))["items"]


@pytest.mark.parametrize(
    ("mode", "use", "reason"),
    [
        ("eval", ranks_all_items, "in evaluation, MatMul .* reads all its rows"),
        ("infer", only_multiplies, "in prediction, .* reads all its rows"),
        ("infer", halves_the_ids, "in prediction, its ids come from FloorDiv"),
        ("infer", pools_distinct_buckets, "in prediction, Sum .* depends on which ids"),
        ("infer", returns_the_table, "in prediction, DeepCopy 'output_of_model_fn.* all its rows"),
        ("infer", returns_the_distinct_rows, "in prediction, DeepCopy .* depends on which ids"),
        ("eval", leaves_it_unused, "in evaluation, it is never looked up"),
    ],
)
def test_training_keeps_the_buckets_that_another_mode_needs(mode, use, reason, tmp_path):
    model = Model(**{mode: use})
    with fresh_graph():
        expected = predictions(estimator_of(model.model_fn, tmp_path / "a").train(words, steps=1))
    with fresh_graph({}):
        estimator = estimator_of(model.model_fn, tmp_path / "b").train(words, steps=1)
        assert_decisions(["items"], collision_free=["users"], graph=model.graph)
        assert re.search(reason, tfra_compat.explain(model.graph)[0].reason)
        assert np.isfinite(estimator.evaluate(words)["loss"])
        assert_close(predictions(estimator), expected)


def test_a_model_that_ranks_all_items_exports(tmp_path):
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn
    with fresh_graph({}):
        model = Model(infer=ranks_all_items)
        estimator = estimator_of(model.model_fn, tmp_path / "model")
        expected = predictions(estimator.train(words, steps=1))
        assert_decisions(["items"], collision_free=["users"], graph=model.graph)
        features = {"word": tf.placeholder(tf.string, [None], "word")}
        folder = estimator.export_saved_model(str(tmp_path / "export"), receiver(features))
    with fresh_graph(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], folder).signature_def["serving_default"]
        served = session.run(signature.outputs["items"].name, {"word:0": WORDS})
    assert_close(served, expected)


def test_the_input_is_made_once_and_the_other_modes_once_for_each_estimator(tmp_path):
    model, inputs = Model(lambda features: features["bucket"].values), []

    def hashes_after_the_dataset():
        inputs.append(tf.data.make_one_shot_iterator(words()).get_next())
        inputs[-1]["word"] += tf.as_string(tf.train.get_global_step() * 0)
        return {"bucket": tf.sparse.from_dense(inputs[-1]["word"]).with_values(hashed(inputs[-1]))}

    with fresh_graph({}):
        estimator = estimator_of(model.model_fn, tmp_path)
        for _ in range(2):
            estimator.train(hashes_after_the_dataset, steps=1)
            assert_decisions(collision_free=["items", "users"], graph=model.graph)
    assert (len(inputs), model.calls) == (2, {"train": 2, "eval": 1, "infer": 1})


def test_nothing_is_built_that_no_decision_depends_on(tmp_path):
    model = Model()
    with fresh_graph({"exclude": ".*"}):
        estimator_of(model.model_fn, tmp_path).train(words, steps=1)
    assert model.calls == {"train": 1}


@pytest.mark.parametrize("fail", [lambda *_: {}["no such feature"], lambda *_: sys.exit(1)])
def test_a_mode_that_cannot_be_built_has_no_say(fail, tmp_path):
    model = Model(eval=fail)
    with fresh_graph({}):
        estimator_of(model.model_fn, tmp_path).train(words, steps=1)
        assert_decisions(collision_free=["items", "users"], graph=model.graph)


@pytest.mark.parametrize(
    ("fail", "fate"),
    [(lambda *_: os._exit(1), "its process ended"), (lambda *_: threading.Event().wait(), "took")],
)
def test_training_goes_on_if_looking_ahead_dies_or_hangs(fail, fate, tmp_path, monkeypatch, caplog):
    if fate == "took":
        monkeypatch.setattr(look_ahead, "_PATIENCE_SECONDS", 0.2)
        monkeypatch.setattr(look_ahead, "_PATIENCE_FACTOR", 0)
    model = Model(eval=fail)
    with fresh_graph({}):
        estimator_of(model.model_fn, tmp_path).train(words, steps=1)
        assert_decisions(collision_free=["items", "users"], graph=model.graph)
    assert re.search(f"could not build model_fn .* in advance: .*{fate}", caplog.text)


def test_a_model_fn_may_read_its_directory_and_run_a_session(tmp_path):
    model = Model(eval=ranks_all_items)
    (tmp_path / "size.txt").write_text("3")

    def model_fn(features, mode, config):
        with tf.Graph().as_default(), tf.Session() as session:
            assert session.run(tf.read_file(f"{config.model_dir}/size.txt") + "0") == b"30"
            # Large enough to be shared among threads.
            noise = tf.random.normal([512, 512])
            session.run(tf.matmul(noise, noise))
        return model.model_fn(features, mode, config)

    with fresh_graph({}):
        estimator_of(model_fn, tmp_path).train(words, steps=1)
        assert_decisions(["items"], collision_free=["users"], graph=model.graph)


def test_modes_that_split_ids_differently_get_the_rows_that_stock_gives(tmp_path):
    model = Model(infer=tf.gather)
    with fresh_graph():
        expected = predictions(estimator_of(model.model_fn, tmp_path / "a").train(words, steps=1))
    with fresh_graph({}):
        estimator = estimator_of(model.model_fn, tmp_path / "b").train(words, steps=1)
        static = {"items": "in prediction, .*'div'.* in training as 'mod'"}
        assert_decisions(static=static, collision_free=["users"], graph=model.graph)
        assert_close(predictions(estimator), expected)


LAST_MODE = {"is_training": None}


class Talkative(Model, tf.train.SessionRunHook):
    def __init__(self):
        super().__init__()
        own = [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
        self.generators = [random, np.random, *own]

    def draw(self):
        return [generator.random() for generator in self.generators]

    def model_fn(self, features, mode, config):
        print("building", mode)
        logging.getLogger("program").warning("building %s", mode)
        Path(config.model_dir, f"{mode}.txt").touch()
        self.draw()
        spec = super().model_fn(features, mode, config)
        self.mode, self.losses = mode, [*getattr(self, "losses", []), spec.loss]
        Talkative.keep_rate = 0.5 if mode == "train" else 1.0
        LAST_MODE.update({"is_training": mode == "train", mode: spec.loss})
        return spec

    def before_run(self, run_context):
        self.seen = [self.mode, self.keep_rate, *self.draw(), LAST_MODE["is_training"]]
        return tf.train.SessionRunArgs(self.losses)

    def after_run(self, run_context, run_values):
        self.seen += [sorted(LAST_MODE), *run_values.results]


def test_the_program_cannot_tell(tmp_path, capsys, caplog):
    def run(folder):
        random.seed(0), np.random.seed(0), caplog.clear(), folder.mkdir()
        model = Talkative()
        estimator_of(model.model_fn, folder).train(words, [model], steps=1)
        logged = [each.message for each in caplog.records if each.name == "program"]
        files = [each.name for each in folder.glob("*.txt")]
        return model, [model.seen, logged, files, capsys.readouterr().out]

    with fresh_graph():
        _, expected = run(tmp_path / "stock")
    with fresh_graph({}):
        model, actual = run(tmp_path / "swapped")
        assert_decisions(collision_free=["items", "users"], graph=model.graph)
    assert model.calls == {"train": 1, "eval": 1, "infer": 1}
    assert_close(actual, expected)


def test_a_checkpoint_without_buckets_goes_on_resuming(tmp_path):
    model = Model(eval=ranks_all_items)
    with fresh_graph({"keep_buckets": False}):
        estimator_of(model.model_fn, tmp_path / "a").train(words, steps=1)
    with fresh_graph({}):
        estimator_of(model.model_fn, tmp_path / "a").train(words, steps=1)
        # This is all that a worker has to go by, since only the chief restores.
        assert_decisions(collision_free=["items", "users"], graph=model.graph)
        tomorrow = estimator_of(model.model_fn, tmp_path / "b", warm_start_from=str(tmp_path / "a"))
        tomorrow.train(words, steps=1)
        assert_decisions(collision_free=["items", "users"], graph=model.graph)


def numbers(*ids):
    return lambda: tf.data.Dataset.from_tensors({"id": np.int64(ids)})


@pytest.mark.parametrize("use", [ranks_all_items, only_multiplies])
def test_an_id_beyond_the_rows_fails_the_step_if_another_mode_reads_them_all(use, tmp_path):
    model = Model(lambda features: features["id"], eval=use)
    with fresh_graph({}):
        estimator = estimator_of(model.model_fn, tmp_path).train(numbers(0, ROWS - 1), steps=1)
        assert_decisions(["items", "users"], graph=model.graph)
        before = estimator.evaluate(numbers(0, 1))
        message = rf"(?s)'items'.*id {ROWS} is not in \[0, {ROWS}\).*in evaluation, MatMul"
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            estimator.train(numbers(1, ROWS), steps=1)
        assert estimator.evaluate(numbers(0, 1)) == before


def test_rows_beyond_the_declared_ones_go_on_training_once_they_are_saved(tmp_path):
    model, beyond = Model(lambda features: features["id"], eval=ranks_all_items), numbers(ROWS)
    with fresh_graph({"tables": {"items": tfra_compat.TableOptions(out_of_range="key")}}):
        first = predictions(estimator_of(model.model_fn, tmp_path).train(beyond, steps=1), beyond)
    with fresh_graph({}):
        second = predictions(estimator_of(model.model_fn, tmp_path).train(beyond, steps=1), beyond)
    assert (first != second).all()
