"""Saves that hold only what changed."""

import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import assert_same_future, files_in, stock, swapped
from harness import DIM

import tfra_compat
from tfra_compat.cli import main

ON = {"incremental_saves": True}
# A constant initializer has a pool of one value, which leaves the rows to make up a file's size.
MODEL = {"shape": (20_000, DIM), "parts": 2, "initializer": tf.ones_initializer()}
IDS = np.arange(12_000)


def size_of(prefix):
    return sum(tf.io.gfile.stat(path).length for path in tf.io.gfile.glob(prefix + ".*"))


def bases_in(folder):
    return {name.split(".")[0] for name in tf.io.gfile.listdir(f"{folder}/tfra_compat_bases")}


def test_a_save_holds_only_what_was_written_or_removed(tmp_path):
    with swapped(ON, **MODEL) as job:
        view = tfra_compat.table(job.table)
        remove = view.remove([4, 5, 6])
        job.initialize().train(IDS).save(tmp_path)
        bases = files_in(tmp_path / "tfra_compat_bases")
        job.session.run(remove)
        prefix = job.train([1, 6, 15_000]).save(tmp_path)
        keys, rows = job.session.run(view.export())
        expected = job.future(IDS)
    assert files_in(tmp_path / "tfra_compat_bases") == bases
    assert size_of(prefix) < sum(map(len, bases.values())) / 100

    with swapped(**{**MODEL, "parts": 3}) as job:
        size = tfra_compat.table(job.table).size()
        assert job.restore(prefix).session.run(size) == len(IDS) - 1
        assert_same_future(job.future(IDS), expected)
    assert main(["convert", prefix, str(tmp_path / "rows.npz"), "--to", "npz"]) == 0
    arrays = np.load(tmp_path / "rows.npz")
    assert sorted(zip(arrays["table/keys"], arrays["table/rows"].tolist())) == sorted(
        zip(keys, rows.tolist())
    )
    assert main(["convert", prefix, str(tmp_path / "static"), "--to", "static"]) == 0
    with stock(**MODEL) as job:
        job.restore(tf.train.latest_checkpoint(tmp_path / "static"))
        assert_same_future(job.future(IDS), expected, exact=False)


@pytest.mark.parametrize("place", ["disk", "ram"])
def test_every_retained_checkpoint_restores_and_other_bases_go(tmp_path, place):
    folder = tmp_path if place == "disk" else "ram://incremental"
    random, rows, bases = np.random.default_rng(0), {}, set()
    with swapped(ON, **MODEL) as job:
        saver = tf.train.Saver(sharded=place == "disk", max_to_keep=3)
        job.initialize().train(IDS)
        for _ in range(14):
            prefix = job.train(random.choice(IDS, 3000)).save(folder, saver)
            rows[prefix] = job.read(IDS)
            bases |= bases_in(folder)
            # Another Session, because a restore makes the next save a full one.
            with tf.Session() as reader:
                for kept in saver.last_checkpoints:
                    saver.restore(reader, kept)
                    np.testing.assert_array_equal(reader.run(job.rows, {job.ids: IDS}), rows[kept])
    assert len(bases) == 2 * 4 and len(bases_in(folder)) == 2 * 2


def test_a_checkpoint_that_the_state_file_has_forgotten_keeps_its_base(tmp_path):
    with swapped(ON, **MODEL) as job:
        first = job.initialize().train(IDS).save(tmp_path)
        expected = job.read(IDS)
    with swapped(ON, **{**MODEL, "parts": None}) as job:
        saver = tf.train.Saver(max_to_keep=1)
        job.restore(first).train(IDS).save(tmp_path, saver)
        np.testing.assert_array_equal(job.restore(first).read(IDS), expected)
        tf.train.remove_checkpoint(first)
        for _ in range(2):
            job.train([1]).save(tmp_path, saver)
    assert len(bases_in(tmp_path)) == 1


@pytest.mark.parametrize("lazy_adam", [False, True])
def test_exact_adam_changes_every_row_and_so_saves_in_full(tmp_path, lazy_adam):
    model = {**MODEL, "optimizer": tf.train.AdamOptimizer}
    with swapped({**ON, "lazy_adam": lazy_adam}, **model) as job:
        job.initialize().train(IDS).save(tmp_path)
        prefix = job.train([1]).save(tmp_path)
        expected = job.future(IDS)
        assert len(bases_in(tmp_path)) == (2 if lazy_adam else 4)
        assert_same_future(job.restore(prefix).future(IDS), expected, exact=lazy_adam)


def test_a_missing_base_is_an_error_and_is_not_built_on(tmp_path, capsys):
    with swapped(ON, **MODEL) as job:
        prefix = job.initialize().train(IDS).save(tmp_path)
        expected = job.train([1]).read(IDS)
        shutil.rmtree(tmp_path / "tfra_compat_bases")
        with pytest.raises(tf.errors.DataLossError, match=r"table 'table'.*its base .* is missing"):
            job.restore(prefix)
        assert main(["inspect", prefix]) == 1 and "its base" in capsys.readouterr().err
        np.testing.assert_array_equal(job.restore(job.save(tmp_path)).read(IDS), expected)
