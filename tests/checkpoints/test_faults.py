"""Saves that are killed, run out of space, or race with training."""

import contextlib
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.crashing_trainer import KEYS, Counter
from checkpoints.jobs import files_in, swapped
from harness import DIM, fresh_graph, initialized_session

from tfra_compat.checkpoints import Checkpoint, Level
from tfra_compat.cli import main


def test_the_newest_checkpoint_survives_a_hundred_kills(tmp_path):
    script = Path(__file__).with_name("crashing_trainer.py")
    result = subprocess.run(
        [sys.executable, script, tmp_path, "100"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 10, "too few kills came during a save"


@contextlib.contextmanager
def files_limited_to(size):
    """Writes fail as on a full disk. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("count", [40_000, 400_000])
def test_a_full_disk_is_an_error_that_leaves_the_last_checkpoint(tmp_path, incremental, count):
    ids = np.arange(count)
    with swapped({"incremental_saves": incremental}, shape=(10**6, DIM), parts=None) as job:
        good = job.initialize().train([1, 2]).save(tmp_path)
        saved, before = job.read(ids), files_in(tmp_path)
        trained = job.train(ids).read(ids)
        with files_limited_to(1 << 20), pytest.raises(tf.errors.OpError, match="File too large"):
            job.save(tmp_path)
        assert {name: data for name, data in files_in(tmp_path).items() if len(data) > 1000} == {
            name: data for name, data in before.items() if len(data) > 1000
        }
        assert tf.train.latest_checkpoint(tmp_path) == good
        later = job.save(tmp_path)
        np.testing.assert_array_equal(job.restore(good).read(ids), saved)
        np.testing.assert_array_equal(job.restore(later).read(ids), trained)


@pytest.mark.parametrize("form", ["static", "npz"])
def test_a_conversion_onto_a_full_disk_leaves_nothing(tmp_path, capsys, form):
    with swapped(shape=(10**5, DIM)) as job:
        prefix = job.initialize().train(np.arange(10**5)).save(tmp_path / "model")
    with files_limited_to(1 << 20):
        assert main(["convert", prefix, str(tmp_path / "out" / "new"), "--to", form]) == 1
    assert "File too large" in capsys.readouterr().err
    assert files_in(tmp_path / "out") == {}


def own_rows(prefix, name):
    shards = Checkpoint(prefix).table(name).shards
    return map(np.concatenate, zip(*(each for shard in shards for each in shard.chunks(Level.OWN))))


@pytest.mark.parametrize("incremental", [False, True])
def test_a_save_during_training_holds_each_row_once_with_its_slot(tmp_path, incremental):
    done, present = threading.Event(), 20 * KEYS
    with fresh_graph({"incremental_saves": incremental}):
        counter = Counter()
        session = initialized_session()
    session.run(counter.step, {counter.ids: np.arange(present)})

    def train(seed):
        random = np.random.default_rng(seed)
        while not done.is_set():
            ids = np.unique([*random.integers(KEYS, size=500), *random.integers(10**9, size=50)])
            session.run(counter.step, {counter.ids: ids})

    with ThreadPoolExecutor() as pool:
        trainers = [pool.submit(train, seed) for seed in range(2)]
        try:
            for step in range(12):
                prefix = counter.saver.save(session, f"{tmp_path}/model", step, None, "", False)
                (keys, weights), (_, n) = (own_rows(prefix, x) for x in ("table", "table/Momentum"))
                assert len(np.unique(keys)) == len(keys) and np.sum(keys < present) == present
                np.testing.assert_array_equal(weights, -n * (n + 1) / 2)
        finally:
            done.set()
    assert [each.result() for each in trainers] == [None] * 2
    assert len(keys) > present and n.max() > 2
