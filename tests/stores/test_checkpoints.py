"""Saves, restores, kept checkpoints and bases on stores that have no folders, links or renames."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import DATA, WORDS, assert_same_future, stock, swapped, trained_checkpoint
from harness import DIM, fresh_graph, initialized_session, make_table
from numpy.testing import assert_array_equal
from stores.object_store import BUFFER_BYTES, names_in, read, upload, write

from tfra_compat.checkpoints import Checkpoint, keeping, partitions
from tfra_compat.cli import main

INCREMENTAL = {"incremental_saves": True}
LARGE = {"shape": (20_000, DIM), "parts": None, "initializer": tf.ones_initializer()}
IDS = np.arange(12_000)


def bases_in(folder):
    return {name.split(".")[0] for name in names_in(f"{folder}/tfra_compat_bases")}


def test_a_save_over_a_checkpoint_leaves_a_whole_one_wherever_it_fails(stores, folder):
    with swapped() as job, tf.Session() as reader:
        add = tf.scatter_add(job.table._get_variable_list()[0], [0], tf.ones([1, DIM]))
        prefix = job.initialize().train([0, 1]).save(folder)
        for allowed in itertools.count():
            old = job.restore(prefix).read([0, 1])
            job.session.run(add.op)
            new = job.read([0, 1])
            with stores.failing("change", after=allowed) as traffic:
                try:
                    job.saver.save(job.session, prefix, write_meta_graph=False, write_state=False)
                except tf.errors.UnknownError:
                    acceptable = [old, new]
                else:
                    acceptable = [new]
            job.saver.restore(reader, prefix)
            found = reader.run(job.rows, {job.ids: [0, 1]})
            assert any(np.array_equal(found, each) for each in acceptable)
            if not traffic.of("failure"):
                break
    assert allowed > 10 and not np.array_equal(old, new)


def test_a_new_checkpoint_is_copied_no_more_often_than_stock_s(stores, folder):
    copies = []
    for name, job in {"stock": stock(), "swapped": swapped()}.items():
        with job as job, stores.watching() as traffic:
            job.initialize().train([1]).save(f"{folder}/{name}")
        copies.append(len(traffic.of("copy", ".data-")))
    assert copies[0] == copies[1] > 0


def test_the_checkpoint_with_buckets_is_kept_after_it_was_saved_over(folder):
    with swapped({"keep_buckets": True}, hashed=True) as job:
        prefix = job.initialize().train(WORDS).save(folder)
        job.session.run(job.scale.assign(2))
        assert job.save(folder) == prefix
        expected = job.future(WORDS)
    with swapped(hashed=True) as job:
        job.restore(prefix).save(folder)
    kept = tf.train.latest_checkpoint(f"{folder}/tfra_compat_kept/buckets-model.ckpt-1")
    with swapped({"keep_buckets": True}, hashed=True) as job:
        assert_same_future(job.restore(kept).future(WORDS), expected)
    assert not [name for name in names_in(folder) if "temp" in name or "part" in name]


@pytest.mark.parametrize(
    ("operation", "text"), [("stat", ".index"), ("stat", ""), ("list", ""), ("write", ".data-")]
)
def test_nothing_is_saved_while_the_old_checkpoint_cannot_be_kept(stores, s3, operation, text):
    prefix, expected = trained_checkpoint(s3, stock(), WORDS[:10])
    before = names_in(s3)
    with swapped() as job:
        job.restore(prefix).train([1])
        refused = pytest.raises(tf.errors.OpError, match="could not be kept")
        with stores.failing(operation, text), refused:
            job.save(s3)
        assert [name for name in names_in(s3) if "partial" not in name] == before
        job.save(s3)
    with stock() as job:
        job.restore(tf.train.latest_checkpoint(f"{s3}/tfra_compat_kept/stock-model.ckpt-3"))
        assert_same_future(job.future(WORDS[:10]), expected)


def test_a_conversion_spares_a_target_that_only_looks_missing(stores, s3, capsys):
    prefix, _ = trained_checkpoint(f"{s3}/source", swapped(), [1, 2, 3])
    write(f"{s3}/target/checkpoint", b"precious")
    write(f"{s3}/target.npz", b"precious")
    with stores.failing("stat", "/target"):
        for target, form in (("target", "static"), ("target.npz", "npz")):
            assert main(["convert", prefix, f"{s3}/{target}", "--to", form]) == 2
            assert "exists" in capsys.readouterr().err
    assert read(f"{s3}/target/checkpoint") == read(f"{s3}/target.npz") == b"precious"


def test_an_empty_file_is_kept_too(folder):
    upload(DATA / "tfra/beside_ftrl", folder)
    write(f"{folder}/TFRADynamicEmbedding-3/unused_mht_1of1_rank0_size1-keys", b"")
    before = {name: read(f"{folder}/{name}") for name in names_in(folder) if "-3" in name}
    kept = keeping.keep(f"{folder}/model.ckpt-3", {"model/items": False}, folder)
    assert b"" in before.values()
    assert {name: read(f"{kept.folder}/{name}") for name in before} == before


@pytest.mark.parametrize("place", ["tmp_path", "s3", "gcs"])
def test_a_foreign_index_does_not_keep_old_bases(request, place):
    folder = str(request.getfixturevalue(place))
    write(f"{folder}/faiss.index", b"not a checkpoint" * 9)
    write(f"{folder}/empty.index", b"")
    write(f"{folder}/search.index/segment", b"x")
    with swapped(INCREMENTAL, **LARGE) as job:
        saver = tf.train.Saver(max_to_keep=1)
        first = job.initialize().train(IDS).save(folder, saver)
        old = bases_in(folder)
        job.restore(first).train([1]).save(folder, saver)
        job.train([1]).save(folder, saver)
    assert len(old) == len(bases_in(folder)) == 1 and old != bases_in(folder)
    assert read(f"{folder}/faiss.index") == b"not a checkpoint" * 9


@pytest.mark.parametrize("trouble", ["read", "stat", "half copied"])
def test_a_checkpoint_that_cannot_be_read_just_now_keeps_its_base(stores, s3, trouble):
    with swapped(INCREMENTAL, **LARGE) as job:
        first = job.initialize().train(IDS).save(s3)
        expected, index = job.read(IDS), read(f"{first}.index")
        job.restore(first).train([1]).save(s3)
        if trouble == "half copied":
            write(f"{first}.index", index[: len(index) // 2])
        with stores.failing(trouble, f"{first}.index") as traffic:
            job.train([1]).save(s3)
        assert traffic.of("failure") or trouble == "half copied"
        write(f"{first}.index", index)
        assert_array_equal(job.restore(first).read(IDS), expected)


def test_a_doubled_slash_does_not_hide_checkpoints_from_their_bases(gcs):
    with swapped(INCREMENTAL, **LARGE) as job:
        first = job.initialize().train(IDS).save(gcs + "/")
        expected = job.read(IDS)
        job.restore(first).train([1]).save(gcs + "/")
        assert "//model" in first and len(bases_in(gcs)) == 2
        assert_array_equal(job.restore(first).read(IDS), expected)


def test_many_static_tensors_share_a_reader(stores, gcs):
    opens = []
    for count in (1, 30):
        with swapped() as job:
            others = [tf.get_variable(f"dense_{i}", [3]) for i in range(count)]
            prefix = job.initialize().train([1]).save(f"{gcs}/{count}")
            expected = job.session.run(others)
            with stores.watching() as traffic:
                job.restore(prefix)
                assert main(["inspect", prefix]) == 0
                assert main(["convert", prefix, f"{gcs}/out_{count}", "--to", "static"]) == 0
        opens.append(len(traffic.of("open")))
        last = tf.train.load_variable(f"{gcs}/out_{count}", f"dense_{count - 1}")
        assert_array_equal(last, expected[-1])
    assert opens[0] == opens[1]


def test_static_tensors_are_read_in_batches_of_bounded_size(stores, gcs, monkeypatch):
    monkeypatch.setattr(partitions, "_BATCH_BYTES", 1000)
    variables = [tf.get_variable(f"dense_{i}", [100]) for i in range(6)]
    with initialized_session() as session:
        checkpoint = Checkpoint(tf.train.Saver().save(session, f"{gcs}/model"))
        with stores.watching() as traffic:
            values = [value for _, value in partitions.read_static(checkpoint)]
        assert_array_equal(values, session.run(variables))
    assert len(traffic.of("open", ".data-")) == 3


def test_a_table_in_many_data_files_is_restored_with_few_buffers(stores, gcs):
    values = np.arange(24 * DIM, dtype=np.float32).reshape(24, DIM)
    parts = [f"{gcs}/parts/{i}" for i in range(12)]
    for i, part in enumerate(parts):
        partition = partitions.Partition("table", f"24 {DIM} {2 * i},2:-", tf.float32)
        partitions.write(part, {partition: values[2 * i : 2 * i + 2]})
    with tf.Session() as session:
        session.run(
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=f"{gcs}/m")
        )
    with fresh_graph({}), tf.Session() as session:
        rows = tf.nn.embedding_lookup(make_table("table", (24, DIM), parts=None), tf.range(24))
        saver = tf.train.Saver()
        with stores.watching() as traffic:
            saver.restore(session, f"{gcs}/m")
        assert_array_equal(session.run(rows), values)
    assert len({each.path for each in traffic.of("fetch", ".data-")}) == 12
    assert traffic.most_buffers() <= 2


@pytest.mark.parametrize("rows", [10**6, 90_000], ids=["some rows", "all rows"])
def test_a_restore_fetches_a_checkpoint_about_once(stores, gcs, rows):
    """With all its rows, a table is saved as ordinary tensors."""
    model = {"shape": (rows, 32), "parts": 2, "optimizer": tf.train.AdamOptimizer}
    model["initializer"], ids = tf.ones_initializer(), np.arange(90_000)
    with swapped(**model) as job:
        prefix = job.initialize().train(ids).save(gcs)
        expected = job.read(ids)
    size = sum(tf.io.gfile.stat(path).length for path in tf.io.gfile.glob(f"{prefix}.data-*"))
    with swapped(**model) as job:
        with stores.watching() as traffic:
            job.restore(prefix)
        assert_array_equal(job.read(ids), expected)
    assert size > 30 * BUFFER_BYTES and traffic.bytes("fetch") < 1.5 * size
    assert len(traffic.of("open", ".data-")) <= 8
