"""Runs programs.py on real TFRA, all in one subprocess, and here with its import changed."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from dynamic_embedding.ported import SOURCE, programs
from dynamic_embedding.public_names import examples
from harness import assert_close, redis_servers

from tfra_compat import dynamic_embedding as de

TFRA = Path(__file__).parents[2] / ".venv-tfra-alone"


@pytest.fixture(scope="module")
def server():
    with redis_servers.standalone() as running:
        yield running


@pytest.fixture(scope="module")
def tfra(tmp_path_factory, server):
    assert TFRA.is_dir(), f"there is no {TFRA}; `make test` installs it"
    theirs, ours = tmp_path_factory.mktemp("tfra"), tmp_path_factory.mktemp("ours")
    programs.write_raw_files(ours)
    run = subprocess.run(
        [sys.executable, SOURCE, theirs, ours, str(server.port)],
        env={**os.environ, "PYTHONPATH": str(TFRA)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-5000:]
    results = pickle.loads((theirs / "results.pickle").read_bytes())
    return types.SimpleNamespace(results=results, folder=theirs)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_gives_tfras_results(tfra, name, tmp_path):
    assert_close(programs.PROGRAMS[name](tmp_path), tfra.results[name])


def test_the_manual_lists_the_names_that_are_missing(tfra):
    objects, missing = examples(de), set()
    for name in tfra.results["public_names"]:
        owner, parts = de, name.split(".")
        for count, part in enumerate(parts, 1):
            path = ".".join(parts[:count])
            if not hasattr(owner, part):
                missing.add(path)
                break
            owner = objects.get(path, getattr(owner, part))
    page = (TFRA.parent / "docs/dynamic-embedding.md").read_text("utf-8")
    section = page.split("\n## What is missing\n")[1].split("\n## ")[0]
    listed = {
        f"{owner}.{name}".removeprefix("dynamic_embedding.")
        for owner, names in re.findall(r"^\| `(.*?)` \|(.*?)\|", section, re.MULTILINE)
        for name in re.findall("`(.*?)`", names)
    }
    assert sorted(listed) == sorted(missing)
    assert len(tfra.results["public_names"]) > 200


@pytest.mark.parametrize("case", programs.ESTIMATORS)
def test_resumes_from_tfras_model_dir(tfra, case, tmp_path):
    model_dir = shutil.copytree(tfra.folder / f"{case}-halfway", tmp_path / "model")
    halfway, end = tfra.results[f"estimator_training-{case}"]
    assert np.abs(end["outputs"] - halfway["outputs"]).max() > 0.01
    assert_close(programs.train_and_predict(model_dir, case, range(3, 6)), end)


def test_each_reads_the_others_raw_files(tfra):
    written = {name: rows for name, (_, _, rows) in programs.raw_tables().items()}
    np.testing.assert_equal(tfra.results["read_raw_files"], written)
    np.testing.assert_equal(programs.read_raw_files(tfra.folder), written)


def test_warm_starts_from_tfras_checkpoint(tfra):
    table = de.Variable(dim=programs.DIM, name="renamed", initializer=programs.ROWS[2])
    folder = tfra.folder / "adam"
    de.warm_start(folder, [table], {"renamed": "model/items"})
    dense = tf.train.load_variable(str(folder), "model/dense")
    _, end = tfra.results["estimator_training-adam"]
    assert_close(table.lookup(programs.KEYS).numpy() * dense, end["outputs"])


def test_tfras_object_checkpoint_is_refused(tfra):
    checkpoint = tf.train.Checkpoint(layer=de.keras.layers.Embedding(programs.DIM, name="saved"))
    with pytest.raises(LookupError, match="DECustomSaver"):
        checkpoint.read(str(tfra.folder / "objects"))


def resume_in_redis(tfra, server, store_mode, tag, saved_in_mode=None):
    def start(table, saver, session):
        if saved_in_mode is not None:
            saver.restore(session, str(tfra.folder / f"redis-{saved_in_mode}"))

    return programs.in_redis(tfra.folder, server.port, store_mode, tag, start)


def test_rows_in_redis_move_over_by_a_checkpoint(tfra, server):
    np.testing.assert_array_equal(resume_in_redis(tfra, server, 0, "mode0", 0), programs.ROWS)
    np.testing.assert_array_equal(resume_in_redis(tfra, server, 2, "mode0"), programs.ROWS)


@pytest.mark.parametrize("store_mode", [1, 2])
def test_a_table_does_not_start_empty_beside_tfras_rows(tfra, server, store_mode):
    with pytest.raises(tf.errors.FailedPreconditionError, match="TFRA has rows for it in Redis"):
        resume_in_redis(tfra, server, store_mode, f"mode{store_mode}")
    assert not resume_in_redis(tfra, server, store_mode, "mode?").any()


def test_a_checkpoint_whose_rows_stayed_in_redis_is_refused(tfra, server):
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows that stay in Redis"):
        resume_in_redis(tfra, server, 1, "elsewhere", 1)
    table = de.Variable(dim=programs.DIM, name="in_memory")
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows that stay in Redis"):
        de.warm_start(str(tfra.folder / "redis-1"), [table], {"in_memory": "model/items"})
