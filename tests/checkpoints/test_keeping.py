"""The checkpoint that a job goes on from is kept, if the job's own cannot stand in for it."""

import logging
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    DATA,
    DECLARED,
    WORDS,
    assert_same_future,
    files_in,
    stock,
    swapped,
    trained_checkpoint,
)
from harness import DIM, ROWS, assert_decisions, fresh_graph, loss_of, make_table, minimize

from tfra_compat import dynamic_embedding as de
from tfra_compat.checkpoints import Checkpoint, keeping

KEPT = "tfra_compat_kept"


@pytest.fixture
def said(log):
    with log.at_level(logging.INFO, "tfra_compat"):
        yield lambda: [each for each in log.messages if " is kept in " in each]


@pytest.fixture(scope="module")
def trained_on_stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, trained_checkpoint(folder, stock(), DECLARED)[1]


@pytest.fixture
def model_in(trained_on_stock):
    """Puts a stock checkpoint of step 3 in a folder. Returns its prefix and its future."""
    source, future = trained_on_stock

    def copy(folder):
        return f"{shutil.copytree(source, folder, dirs_exist_ok=True)}/model.ckpt-3", future

    return copy


def kept_in(folder):
    return sorted(path.name for path in Path(folder, KEPT).glob("*"))


def checkpoint_files(folder, name):
    return {key: data for key, data in files_in(folder).items() if key.startswith(name + ".")}


def assert_stock_resumes(folder, expected, ids=DECLARED, **model):
    with stock(**model) as job:
        assert_same_future(job.restore(tf.train.latest_checkpoint(folder)).future(ids), expected)


def estimator_in(folder, **arguments):
    def model_fn(features, mode):
        ids = tf.strings.to_hash_bucket_fast(features, ROWS)
        rows = tf.nn.embedding_lookup(make_table(), ids)
        loss = loss_of(rows)
        return tf.estimator.EstimatorSpec(mode, rows, loss, minimize(loss))

    config = tf.estimator.RunConfig(str(folder), keep_checkpoint_max=1)
    return tf.estimator.Estimator(model_fn, config=config, **arguments)


def words():
    return tf.constant(list(map(str, WORDS)))


def test_estimator(tmp_path, said):
    model, warm = tmp_path / "model", tmp_path / "warm"
    estimator_in(model).train(words, steps=1)
    original = checkpoint_files(model, "model.ckpt-1")
    kept = model / KEPT / "stock-model.ckpt-1"
    assert "model.ckpt-1.meta" in original

    with fresh_graph({"strict": True}):
        estimator_in(model).evaluate(words, steps=1)
        estimator_in(warm, warm_start_from=str(model)).train(words, steps=1)
        assert kept_in(model) == kept_in(warm) == said() == []
        for _ in range(2):
            estimator_in(model).train(words, steps=1)
    assert Checkpoint(f"{model}/model.ckpt-3").table("table").wide
    assert said() == [f"tfra_compat: the checkpoint from before the swap is kept in {kept}"]
    assert kept_in(model) == [kept.name] and not checkpoint_files(model, "model.ckpt-1")
    assert checkpoint_files(kept, "model.ckpt-1") == original
    moved = shutil.move(kept, tmp_path / "moved")
    assert estimator_in(moved).train(words, steps=1).get_variable_value("global_step") == 2


@pytest.mark.parametrize(("place", "sharded"), [("disk", True), ("ram", False)])
def test_a_saver_that_always_writes_one_name(tmp_path, place, sharded):
    folder = str(tmp_path) if place == "disk" else "ram://keeping"
    tf.io.gfile.makedirs(folder)
    path = f"{folder}/model"
    with stock() as job:
        tf.train.Saver(sharded=sharded).save(job.initialize().train(DECLARED).session, path)
        expected = job.future(DECLARED)
    data = Path(path + ".data-00000-of-00001")
    inode = place == "disk" and data.stat().st_ino
    with swapped() as job:
        saver = tf.train.Saver(sharded=sharded)
        job.restore(path)
        for _ in range(3):
            saver.save(job.train(DECLARED).session, path, write_meta_graph=False)
            rows = job.read(DECLARED)
            np.testing.assert_array_equal(job.initialize().restore(path).read(DECLARED), rows)
    assert_stock_resumes(f"{folder}/{KEPT}/stock-model", expected)
    if place == "disk":
        assert (tmp_path / KEPT / "stock-model" / data.name).stat().st_ino == inode


def test_the_checkpoint_that_was_resumed_from_need_not_be_the_latest(tmp_path):
    with stock() as job:
        first = job.initialize().train(DECLARED).save(tmp_path)
        expected = job.future(DECLARED)
        for _ in range(2):
            job.train(DECLARED).save(tmp_path)
    with swapped() as job:
        job.restore(os.path.relpath(first)).train(DECLARED).save(tmp_path)
    assert kept_in(tmp_path) == ["stock-model.ckpt-1", "stock-model.ckpt-4"]
    assert_stock_resumes(tmp_path / KEPT / "stock-model.ckpt-1", expected)


def test_a_job_that_starts_afresh_keeps_what_it_saves_over(tmp_path, model_in):
    _, expected = model_in(tmp_path)
    (tmp_path / "checkpoint").unlink()
    with swapped() as job:
        job.initialize().train([1], [2], [3]).save(tmp_path)
    assert_stock_resumes(tmp_path / KEPT / "stock-model.ckpt-3", expected)


def test_rotation_can_reach_into_the_folder_that_was_resumed_from(tmp_path, model_in):
    prefix, expected = model_in(tmp_path / "old")
    with swapped():
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=1))
        hook = tf.train.CheckpointSaverHook(str(tmp_path / "new"), save_steps=9, scaffold=scaffold)
        creator = tf.train.ChiefSessionCreator(scaffold, checkpoint_dir=str(tmp_path / "old"))
        tf.train.MonitoredSession(creator, [hook]).close()
    assert not tf.train.checkpoint_exists(prefix)
    assert_stock_resumes(tmp_path / "new" / KEPT / "stock-model.ckpt-3", expected)


def test_checkpoint_manager(tmp_path):
    def resume(options, folder, saves):
        with fresh_graph(options), tf.Session() as session:
            table = make_table(parts=None)
            rows = tf.nn.embedding_lookup(table, tf.constant(DECLARED))
            step = minimize(loss_of(rows), tf.train.GradientDescentOptimizer(0.1))
            checkpoint = tf.train.Checkpoint(table=table, step=tf.train.get_global_step())
            manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=1)
            checkpoint.restore(manager.latest_checkpoint).initialize_or_restore()
            if options is not None:
                assert_decisions(["table"])
            for _ in range(saves):
                session.run(step)
                manager.save()
            return session.run(rows)

    expected = resume(None, tmp_path, saves=1)
    resume({}, tmp_path, saves=2)
    assert kept_in(tmp_path) == ["stock-ckpt-1"] and not checkpoint_files(tmp_path, "ckpt-1")
    np.testing.assert_array_equal(resume(None, tmp_path / KEPT / "stock-ckpt-1", 0), expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_v1_format(tmp_path, sharded):
    with stock() as job:
        saver = tf.train.Saver(write_version=tf.train.SaverDef.V1, sharded=sharded)
        prefix = job.initialize().train(DECLARED).save(tmp_path, saver)
        expected = job.future(DECLARED)
    with swapped() as job:
        job.restore(prefix).save(tmp_path)
    (name,) = kept_in(tmp_path)
    assert_stock_resumes(tmp_path / KEPT / name, expected)


def test_a_second_migration_keeps_both_and_the_same_checkpoint_once(tmp_path):
    futures = []
    for ids in (DECLARED, DECLARED[::-1], DECLARED):
        prefix, expected = trained_checkpoint(tmp_path, stock(), ids)
        futures.append(expected)
        with swapped() as job:
            job.restore(prefix).save(tmp_path)
    first, second = kept_in(tmp_path)
    assert second == first + ".2"
    assert_stock_resumes(tmp_path / KEPT / first, futures[0])
    assert_stock_resumes(tmp_path / KEPT / second, futures[1], DECLARED[::-1])


def test_a_kept_folder_that_was_trained_in_is_left_alone(tmp_path, model_in):
    prefix, expected = model_in(tmp_path)
    kept = keeping.keep(prefix, {"table": False}, str(tmp_path)).folder
    with stock() as job:
        job.restore(tf.train.latest_checkpoint(kept)).train([1]).save(kept)
    tf.train.remove_checkpoint(f"{kept}/model.ckpt-3")
    before = files_in(kept)
    assert keeping.keep(prefix, {"table": False}, str(tmp_path)).folder == kept + ".2"
    assert files_in(kept) == before
    assert_stock_resumes(kept + ".2", expected)


def test_the_last_checkpoint_with_buckets_is_kept_with_its_bases(tmp_path, said):
    model, ids = {"hashed": True, "shape": (9000, DIM), "parts": 2}, list(range(20_000))
    with_buckets = {"keep_buckets": True, "incremental_saves": True}
    prefix, expected = trained_checkpoint(tmp_path, swapped(with_buckets, **model), ids)
    bases = set(files_in(tmp_path / "tfra_compat_bases"))
    with swapped({"incremental_saves": True}, **model) as job:
        job.restore(prefix).save(tmp_path)
        job.train(ids).save(tmp_path)
    kept = tmp_path / KEPT / "buckets-model.ckpt-3"
    assert bases and bases.isdisjoint(files_in(tmp_path / "tfra_compat_bases"))
    assert said() == [f"tfra_compat: the last checkpoint with hash buckets is kept in {kept}"]
    with swapped(with_buckets, **model) as job:
        assert_same_future(job.restore(tf.train.latest_checkpoint(kept)).future(ids), expected)


@pytest.mark.parametrize("options", [None, {}], ids=["alone", "installed"])
def test_a_checkpoint_of_tfra_is_kept_with_its_raw_files(tmp_path, options):
    shutil.copytree(DATA / "tfra/beside_ftrl", tmp_path, dirs_exist_ok=True)
    original = {key: data for key, data in files_in(tmp_path).items() if "-3" in key}
    prefix = f"{tmp_path}/model.ckpt-3"
    sizes = []
    for _ in range(2):
        with fresh_graph(options), tf.Session() as session:
            size = de.get_variable("model/items", dim=3).size()
            saver = tf.train.Saver(sharded=True)
            saver.restore(session, prefix)
            assert saver.save(sess=session, save_path=prefix) == prefix
            sizes.append(session.run(size))
        assert tf.train.latest_checkpoint(tmp_path) == prefix and Checkpoint(prefix).table_names
    assert sizes[0] == sizes[1] > 0 and kept_in(tmp_path) == ["tfra-model.ckpt-3"]
    kept = files_in(tmp_path / KEPT / "tfra-model.ckpt-3")
    assert kept.pop("checkpoint") and kept == original and len(original) > 3


def test_nothing_is_saved_if_the_checkpoint_cannot_be_kept(tmp_path, model_in):
    prefix, _ = model_in(tmp_path)
    (tmp_path / KEPT).write_text("in the way")
    before = files_in(tmp_path)
    with swapped() as job:
        with pytest.raises(
            tf.errors.OpError, match=r"nothing was saved.*ckpt-3' could not be kept"
        ):
            job.restore(prefix).save(tmp_path)
        assert files_in(tmp_path) == before
        (tmp_path / KEPT).unlink()
        job.save(tmp_path)
    assert kept_in(tmp_path) == ["stock-model.ckpt-3"]


def test_what_is_no_checkpoint_does_not_hold_up_a_save(tmp_path):
    junk = {"model.ckpt-0.index": "", "model.ckpt-1.index": "x" * 99, "model.ckpt-2": "x" * 99}
    with swapped() as job:
        job.initialize()
        for name, text in junk.items():
            (tmp_path / name).write_text(text)
            (tmp_path / "checkpoint").write_text("")
            rows = job.read(DECLARED)
            np.testing.assert_array_equal(job.restore(job.save(tmp_path)).read(DECLARED), rows)
            job.train(DECLARED)
    assert kept_in(tmp_path) == []


def test_tasks_that_all_keep_and_save_at_once(tmp_path, model_in):
    """As the ranks of a job do that forgets to let only one of them save."""
    prefix, _ = model_in(tmp_path / "source")
    original = files_in(tmp_path / "source")
    with swapped() as job:
        saver, start = tf.train.Saver(), threading.Barrier(4, timeout=60)
        sessions = [tf.Session() for _ in range(start.parties)]
        for session in sessions:
            saver.restore(session, prefix)

        def save(session, path):
            start.wait()
            session.run(saver.saver_def.save_tensor_name, {"save/Const:0": path})

        for round in range(5):
            folder = shutil.copytree(tmp_path / "source", tmp_path / str(round))
            path = f"{folder}/model.ckpt-3"
            with ThreadPoolExecutor(start.parties) as pool:
                list(pool.map(save, sessions, [path] * start.parties))
            assert files_in(folder / KEPT / "stock-model.ckpt-3") == original
            assert kept_in(folder) == ["stock-model.ckpt-3"]
            assert Checkpoint(path).table_names and job.restore(path)


def test_a_slow_task_does_not_keep_what_a_quick_one_has_saved(tmp_path, model_in, monkeypatch):
    prefix, expected = model_in(tmp_path)
    link = os.link

    def link_late(*paths):
        monkeypatch.undo()
        with swapped() as job:
            job.restore(prefix).save(tmp_path)
        os.makedirs(os.path.dirname(paths[1]), exist_ok=True)
        link(*paths)

    monkeypatch.setattr(os, "link", link_late)
    keeping.keep(prefix, {"table": False}, str(tmp_path))
    assert kept_in(tmp_path) == ["stock-model.ckpt-3"] and Checkpoint(prefix).table_names
    assert_stock_resumes(tmp_path / KEPT / "stock-model.ckpt-3", expected)


@pytest.mark.parametrize("migrated", [True, False])
def test_errors_of_whole_reads_name_the_kept_checkpoint(tmp_path, migrated):
    def assert_advises(error):
        kept = tmp_path / KEPT / "stock-model.ckpt-3"
        named = re.findall("from before the swap is kept in (.*)", error.value.message)
        assert set(named) == ({str(kept)} if migrated else set())

    start = migrated and trained_checkpoint(tmp_path, stock(hashed=True), WORDS)[0]
    with swapped(hashed=True) as job:
        prefix = (job.restore(start) if start else job.initialize()).train(WORDS).save(tmp_path)
        with pytest.raises(tf.errors.InvalidArgumentError, match="whole would drop") as error:
            job.session.run(list(job.table))[0].sum()
        assert_advises(error)
        with pytest.raises(tf.errors.FailedPreconditionError, match="without hash") as error:
            tf.train.load_variable(prefix, "table")
        assert_advises(error)
    # One graph keeps the buckets to rank all rows, and in the other the table is static.
    for looks_up in (True, False):
        with fresh_graph({}), tf.Session() as session:
            table = make_table(parts=None)
            if looks_up:
                tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(["a"], ROWS))
            tf.matmul(tf.ones([1, DIM]), table, transpose_b=True)
            with pytest.raises(tf.errors.FailedPreconditionError, match="without hash") as error:
                tf.train.Saver().restore(session, prefix)
        assert_advises(error)
