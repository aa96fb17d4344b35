"""The tools around training read a swapped job's checkpoints, with the package not installed."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import forms_in
from harness import DIM, ROWS, assert_decisions, fresh_graph, loss_of, make_table, minimize
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.tools import freeze_graph, inspect_checkpoint

FEATURES = {"user": np.array([f"u{n}" for n in range(60)]), "item": np.arange(60) % 15}


def model_fn(features, mode):
    buckets = tf.strings.to_hash_bucket_fast(features["user"], ROWS)
    users = tf.nn.embedding_lookup(make_table("users"), buckets)
    items = tf.nn.embedding_lookup(make_table("items", parts=None), features["item"])
    scores = tf.reduce_sum(users * items, 1, name="scores")
    loss = loss_of(scores)
    return tf.estimator.EstimatorSpec(mode, scores, loss, minimize(loss))


def input_fn():
    return {name: tf.constant(value) for name, value in FEATURES.items()}


def scores_of(estimator, prefix=None):
    return next(estimator.predict(input_fn, checkpoint_path=prefix, yield_single_examples=False))


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """The directory, its checkpoints, and what the swapped job read from the last."""
    folder = str(tmp_path_factory.mktemp("trial"))
    with fresh_graph({"keep_buckets": True}):
        config = tf.estimator.RunConfig(folder, save_checkpoints_steps=2)
        estimator = tf.estimator.Estimator(model_fn, config=config).train(input_fn, steps=4)
        scores = scores_of(estimator)
    prefixes = list(tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths)
    assert len(prefixes) == 3
    assert forms_in(prefixes[-1], "users") + forms_in(prefixes[-1], "items") == ["stock"] * 4
    with fresh_graph({"keep_buckets": True}), tf.Session() as session:
        items = tf.nn.embedding_lookup(make_table("items", parts=None), np.arange(ROWS))
        tf.train.Saver().restore(session, prefixes[-1])
        assert_decisions(dynamic=["items"])
        return folder, prefixes, {"scores": scores, "items": session.run(items)}


def test_the_readers_list_what_a_stock_checkpoint_has(trial, capsys):
    folder, prefixes, expected = trial
    tables = [(name, [ROWS, DIM]) for name in ("items", "items/Adagrad", "users", "users/Adagrad")]
    assert tf.train.list_variables(folder) == [("global_step", []), *tables]
    np.testing.assert_array_equal(tf.train.load_variable(folder, "items"), expected["items"])
    inspect_checkpoint.print_tensors_in_checkpoint_file(prefixes[-1], "items", False)
    assert str(expected["items"]) in capsys.readouterr().out


def test_a_plain_estimator_predicts_alike(trial):
    folder, _, expected = trial
    with fresh_graph(None):
        scores = scores_of(tf.estimator.Estimator(model_fn, folder))
    np.testing.assert_allclose(scores, expected["scores"], rtol=0, atol=1e-6)


def test_tensorboards_projector_shows_the_rows(trial):
    plugin = pytest.importorskip("tensorboard.plugins.projector.projector_plugin")
    from tensorboard.plugins.base_plugin import TBContext
    from werkzeug.test import Client

    folder, _, expected = trial
    routes = plugin.ProjectorPlugin(TBContext(logdir=folder)).get_plugin_apps()
    info = json.loads(Client(routes["/info"]).get("/?run=.").data)
    names = sorted(each["tensorName"] for each in info["embeddings"])
    assert names == ["items", "items/Adagrad", "users", "users/Adagrad"]
    shown = Client(routes["/tensor"]).get("/?run=.&name=items").data
    assert shown == expected["items"].tobytes()


def test_freeze_graph_takes_the_checkpoint_and_its_meta_graph(trial, tmp_path):
    _, prefixes, expected = trial
    with fresh_graph(None):
        frozen = freeze_graph.freeze_graph(
            *("", "", True, prefixes[-1], "scores", "", "", str(tmp_path / "frozen.pb"), True, ""),
            input_meta_graph=prefixes[-1] + ".meta",
        )
    with fresh_graph(None), tf.Session() as session:
        (scores,) = tf.import_graph_def(frozen, return_elements=["scores:0"])
        np.testing.assert_allclose(session.run(scores), expected["scores"], rtol=0, atol=1e-6)


def test_an_average_of_checkpoints_restores_on_both_sides(trial, tmp_path):
    """The usual script: it averages every name that the first checkpoint lists."""
    folder, prefixes, expected = trial
    with fresh_graph(None), tf.Session() as session:
        for name, _ in tf.train.list_variables(prefixes[0]):
            values = [tf.train.load_variable(each, name) for each in prefixes]
            tf.Variable(np.mean(values, axis=0).astype(values[0].dtype), name=name)
        session.run(tf.global_variables_initializer())
        average = tf.train.Saver().save(session, str(tmp_path / "average"))
    scores = []
    for options in (None, {"keep_buckets": True}):
        with fresh_graph(options):
            scores.append(scores_of(tf.estimator.Estimator(model_fn, folder), average))
    np.testing.assert_allclose(*scores, rtol=0, atol=1e-6)
    assert np.abs(scores[0] - expected["scores"]).max() > 0.01


def test_keras_loads_the_weights_that_its_estimator_trained(tmp_path):
    keras = tf.keras

    def build():
        ids = keras.Input([], dtype="int64", name="item")
        rows = keras.layers.Embedding(ROWS, DIM, name="items")(ids)
        model = keras.Model(ids, keras.layers.Dense(1, name="z")(rows))
        model.compile(keras.optimizers.legacy.SGD(0.1), "mse")
        return model

    def batches():
        labels = np.float32(FEATURES["item"] % 2)
        return tf.data.Dataset.from_tensors(({"item": FEATURES["item"]}, labels)).repeat()

    with fresh_graph({}):
        estimator = keras.estimator.model_to_estimator(
            build(), model_dir=str(tmp_path), checkpoint_format="checkpoint"
        )
        prefix = estimator.train(batches, steps=4).latest_checkpoint()
        expected = next(estimator.predict(batches, yield_single_examples=False))["z"]
    assert forms_in(prefix, "layer_with_weights-0/embeddings/.ATTRIBUTES/VARIABLE_VALUE") == [
        "stock"
    ]
    with eager_mode():
        model = build()
        model.load_weights(prefix).expect_partial()
        np.testing.assert_allclose(model(FEATURES["item"]), expected, rtol=0, atol=1e-6)
