"""Whatever an Estimator trains, it also evaluates, predicts and exports."""

import collections
import logging
import random
import re
import sys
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


def shifts_the_ids(table, ids):
    return looks_up(table, ROWS - 1 - ids)


def pools_distinct_buckets(table, ids):
    return looks_up(table, ids) + tf.reduce_sum(looks_up(table, tf.unique(ids)[0]), 0)


def leaves_it_unused(table, ids):
    return tf.to_float(ids)


class Model:
    """Each mode uses `items` in its own way, and all look `users` up."""

    def __init__(self, to_ids=hashed, **uses):
        self.to_ids, self.uses = to_ids, uses
        self.calls = collections.Counter()

    def model_fn(self, features, mode, config):
        self.calls[mode] += 1
        ids = self.to_ids(features)
        items = table_of(distinct_rows(ROWS, DIM), "items", parts=2)
        users = table_of(distinct_rows(ROWS, DIM, seed=1), "users", parts=None)
        outputs = {"items": self.uses.get(mode, looks_up)(items, ids)}
        loss = loss_of(outputs["items"], looks_up(users, self.to_ids(features)))
        if mode != "train":
            return tf.estimator.EstimatorSpec(mode, outputs, loss)
        features.clear()
        self.graph = tf.get_default_graph()
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=minimize(loss))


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
        ("infer", shifts_the_ids, "in prediction, its ids come from Sub"),
        ("infer", pools_distinct_buckets, "in prediction, Sum .* depends on which ids"),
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
        estimator = estimator_of(Model(infer=ranks_all_items).model_fn, tmp_path / "model")
        expected = predictions(estimator.train(words, steps=1))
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
        LAST_MODE.update({"is_training": mode == "train", mode: spec.loss})
        return spec

    def before_run(self, run_context):
        self.seen = [self.mode, *self.draw(), LAST_MODE["is_training"]]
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
