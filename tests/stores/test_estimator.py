"""The whole life of an Estimator's model, on an object store."""

import io

import numpy as np
import tensorflow.compat.v1 as tf
from harness import fresh_graph
from harness.checks import assert_decisions
from numpy.testing import assert_allclose, assert_array_equal
from stores.object_store import names_in, read

from tfra_compat.cli import main

ROWS, DIM = 4000, 8
IDS = np.arange(0, ROWS, 100)


def model_fn(features, mode):
    table = tf.get_variable("table", [ROWS, DIM], partitioner=tf.fixed_size_partitioner(2))
    y = tf.nn.embedding_lookup(table, features["ids"]) @ tf.get_variable("dense", [DIM, 1])
    loss = tf.reduce_mean(tf.square(y - 1))
    step = None
    if mode == tf.estimator.ModeKeys.TRAIN:
        step = tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, {"y": y}, loss, step)


def inputs():
    return {"ids": tf.constant(IDS)}


def estimator(folder):
    config = tf.estimator.RunConfig(folder, 1, save_checkpoints_steps=2, keep_checkpoint_max=2)
    return tf.estimator.Estimator(model_fn, config=config)


def predictions(model):
    return next(model.predict(inputs, yield_single_examples=False))["y"]


class Swapped(tf.train.SessionRunHook):
    def after_create_session(self, session, coord):
        assert_decisions(["table"], graph=session.graph)


def test_migrate_resume_export_and_run_every_command(folder, tmp_path, capsys):
    home = f"{folder}/model"
    before = predictions(estimator(home).train(inputs, steps=2))
    oracle = predictions(estimator(str(tmp_path)).train(inputs, steps=8))

    with fresh_graph({"incremental_saves": True}):
        for _ in range(2):
            model = estimator(home).train(inputs, [Swapped()], steps=3)
        trained = predictions(model)
        ids = tf.placeholder(tf.int64, [None])
        receiver = tf.estimator.export.build_raw_serving_input_receiver_fn({"ids": ids})
        export = model.export_saved_model(f"{folder}/export", receiver)
    assert_allclose(trained, oracle, rtol=0, atol=1e-5)
    assert np.abs(trained - before).min() > 1e-2
    assert not [name for name in names_in(folder) if "temp" in name or "part" in name]

    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], export).signature_def["serving_default"]
        served = session.run(signature.outputs["y"].name, {signature.inputs["ids"].name: IDS})
    assert_allclose(served, trained, rtol=0, atol=1e-6)

    assert main(["inspect", home]) == 0
    assert f"{home}/tfra_compat_bases/" in capsys.readouterr().out
    assert main(["convert", home, f"{folder}/rows.npz", "--to", "npz"]) == 0
    assert sorted(np.load(io.BytesIO(read(f"{folder}/rows.npz")))["table/keys"]) == [*range(ROWS)]
    assert main(["convert", home, f"{folder}/fewer", "--to", "dynamic", "--drop-untouched"]) == 0
    with fresh_graph({}):
        assert_array_equal(predictions(estimator(f"{folder}/fewer")), trained)
    assert main(["convert", home, f"{folder}/static", "--to", "static"]) == 0
    assert_array_equal(predictions(estimator(f"{folder}/static")), trained)
    kept = f"{home}/tfra_compat_kept/stock-model.ckpt-2"
    assert_array_equal(predictions(estimator(kept)), before)

    which, rows = ["--table", "table", "--id", "100"], []
    for number, source in enumerate((home, export.decode())):
        assert main(["rows", source, *which, "--out", f"{folder}/{number}.npz"]) == 0
        rows.append(np.load(io.BytesIO(read(f"{folder}/{number}.npz")))["rows"])
    dense = tf.train.load_variable(f"{folder}/static", "dense")
    assert_allclose(np.concatenate(rows) @ dense, trained[[1, 1]], rtol=0, atol=1e-6)
    assert main(["rows", home, *which, "--projector", f"{folder}/projector"]) == 0
    assert "projector_config.pbtxt" in names_in(f"{folder}/projector")
    assert main(["forget", home, *which]) == 0
    with fresh_graph({}):
        assert IDS[(predictions(estimator(home)) != trained)[:, 0]].tolist() == [100]
