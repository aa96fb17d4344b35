"""Checkpoints that TensorFlow 1.15, TFRA and the first release of this package really wrote."""

import json
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.data.stock_form.make_fixture import IDS
from checkpoints.data.tf115 import make_fixtures as tf115
from checkpoints.data.version_1 import make_fixture as golden
from checkpoints.jobs import DATA, assert_same_future, forms_in, swapped, write_tensors
from harness import assert_close, assert_decisions, fresh_graph, make_table

import tfra_compat
from tfra_compat.cli import main


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("case", [*tf115.SESSION_MODELS, "wide_deep"])
def test_tensorflow_1_15_goes_on_with_its_recorded_outputs(case, monkeypatch):
    folder = DATA / "tf115" / case
    expected, records = expected_in(folder), []
    restore = tf.train.Saver.restore

    def recording(saver, session, path):
        records.extend(tfra_compat.explain(session.graph))
        restore(saver, session, path)

    monkeypatch.setattr(tf.train.Saver, "restore", recording)
    arguments = str(folder), expected["inputs"], expected["resume"]
    with fresh_graph({"keep_buckets": True}, ref_variables=True):
        if case == "wide_deep":
            results = tf115.run_wide_deep(*arguments)
        else:
            results = tf115.run_session_model(tf115.SESSION_MODELS[case], *arguments)
    assert records and all(record.dynamic for record in records), records
    for actual, wanted in zip(results, [expected["outputs"], expected["resume"]["outputs"]]):
        assert_close(actual, {key: np.array(wanted[key], actual[key].dtype) for key in wanted})


@pytest.mark.parametrize("shards", [1, 3])
def test_format_version_1_still_gives_its_recorded_rows(shards):
    folder = DATA / "version_1"
    expected = expected_in(folder)
    with fresh_graph(golden.OPTIONS), tf.Session() as session:
        model = golden.Model(shards)
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(folder))
        assert_decisions(["adopted", "small", "sparse"], collision_free=["hashed"])
        assert model.read(session) == expected["rows"]
        model.train(session, golden.IDS)
        for name, rows in model.read(session).items():
            assert_close(np.float32(rows), np.float32(expected["rows_after_step"][name]))


def test_format_version_1_still_reads_in_python():
    folder = DATA / "version_1"
    assert main(["inspect", str(folder)]) == 0
    with fresh_graph({}):
        whole = tf.train.load_variable(folder, "adopted")
    assert whole[golden.DECLARED_IDS].tolist() == expected_in(folder)["rows"]["adopted"]


def test_the_stock_form_still_gives_its_recorded_rows():
    folder = DATA / "stock_form"
    expected = {name: np.float32(value) for name, value in expected_in(folder).items()}
    prefix = tf.train.latest_checkpoint(folder)
    assert forms_in(prefix) == ["stock", "stock", "keyed"]
    with swapped(parts=2) as job:
        clear = tfra_compat.table(job.table).clear()
        assert_same_future(job.restore(prefix).future(IDS), expected, exact=False)
        job.session.run(clear)
        np.testing.assert_array_equal(job.read(IDS), expected["initial"])


TFRA_CASES = {
    "tensors_adam": lambda: tf.train.AdamOptimizer(0.1),
    "tensors_rmsprop_int32": lambda: tf.train.RMSPropOptimizer(0.1, momentum=0.5),
    "beside_ftrl": lambda: tf.train.FtrlOptimizer(0.1),
    "files_adagrad": lambda: tf.train.AdagradOptimizer(0.1),
}


def look_up(ids, name="model/items", width=3, parts=3):
    table = make_table(name, (23, width), parts, initializer=tf.constant_initializer(7))
    return tf.nn.embedding_lookup(table, tf.constant(ids, tf.int64))


def initialized():
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session


@pytest.mark.parametrize("case", TFRA_CASES)
def test_tfra_warm_starts_a_table_with_its_slots(case):
    expected = expected_in(DATA / "tfra" / case)
    with fresh_graph({"lazy_adam": True}):
        rows = look_up([*expected["ids"], 2])
        step = TFRA_CASES[case]().minimize(tf.reduce_sum(tf.sin(rows)))
        tf.train.warm_start(str(DATA / "tfra" / case), [".*"])
        assert_decisions(["model/items"])
        with initialized() as session:
            assert session.run(rows).tolist() == [*expected["rows"], [7, 7, 7]]
            session.run(step)
            assert_close(session.run(rows)[:-1], np.float32(expected["rows_after_step"]))


def test_tfra_restores_through_a_saver_under_another_name():
    folder = DATA / "tfra" / "beside_ftrl"
    with fresh_graph({}), tf.Session() as session:
        rows = look_up(expected_in(folder)["ids"], "other", parts=None)
        saver = tf.train.Saver({"model/items": tf.global_variables()[0]})
        saver.restore(session, tf.train.latest_checkpoint(str(folder)))
        assert_decisions(["other"])
        assert session.run(rows).tolist() == expected_in(folder)["rows"]


@pytest.mark.parametrize(
    ("width", "victim", "keep", "message"),
    [
        (4, None, None, "not rows of 4 float values"),
        (3, "keys", None, "in 2 shards, of which 1 are there"),
        (3, "values", None, "a part of it is missing"),
        (3, "values", 50, "not rows of 3 float values"),
    ],
)
def test_tfra_files_that_do_not_fit_are_refused(tmp_path, width, victim, keep, message):
    folder = shutil.copytree(DATA / "tfra" / "files_adagrad", tmp_path / "files")
    path = folder / f"model_items_mht_2of2_rank0_size1-{victim}"
    if keep:
        path.write_bytes(path.read_bytes()[:keep])
    elif victim:
        path.unlink()
    with fresh_graph({}):
        look_up([0], width=width)
        tf.train.warm_start(str(folder))
        with pytest.raises(tf.errors.OpError, match=f"table 'model/items'.*{message}"):
            initialized()


def test_tfra_names_that_flatten_alike_are_not_guessed_between(tmp_path):
    tensors = {}
    for value, scope in enumerate(["a/b", "a_b"]):
        tensors[f"{scope}/a_b_mht_1of1-keys"] = np.int64([5, 6])
        tensors[f"{scope}/a_b_mht_1of1-values"] = np.float32([[value, 2, 3], [4, 5, 6]])
    prefix = write_tensors(tmp_path / "model", tensors)
    with fresh_graph({}):
        rows = look_up([5], "a/b")
        tf.train.warm_start(prefix)
        with pytest.raises(tf.errors.InvalidArgumentError, match="both a/b/a_b and a_b/a_b"):
            initialized()
    with fresh_graph({}):
        rows = look_up([5], "a/b")
        tf.train.init_from_checkpoint(prefix, {"a_b/a_b": "a/b"})
        assert initialized().run(rows).tolist() == [[1, 2, 3]]
