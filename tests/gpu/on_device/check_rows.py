"""Checkpoints between the GPU and host memory, limits, and spilling."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import DIM, ROWS, fresh_graph, initialized_session, make_table, train

import tfra_compat
from tfra_compat import TableOptions


def run(storage, batches, start=None, save=None, parts=1, dim=DIM, **options):
    """Trains a hashed table. Returns its keys and rows, and what some words read."""
    with fresh_graph({"tables": {"": TableOptions(storage=storage, **options)}}):
        table, words = make_table(shape=(ROWS, dim), parts=parts), tf.placeholder(tf.string, [None])
        rows = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(words, ROWS))
        step, saver = train(rows)["train"], tf.train.Saver()
        export = tfra_compat.table(table).export()
        with initialized_session() as session:
            if start:
                saver.restore(session, str(start))
            for batch in batches:
                session.run(step, {words: np.asarray(batch).astype(str)})
            if save:
                saver.save(session, str(save), write_meta_graph=False)
            keys, values = session.run(export)
            order = np.argsort(keys)
            return keys[order], values[order], session.run(rows, {words: ["1", "2", "unseen"]})


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected):
        np.testing.assert_array_equal(got, wanted)


def test_a_model_moves_to_the_gpu_and_back_with_the_same_bits(tmp_path):
    first, second, third = np.random.default_rng(0).integers(200, size=(3, 2, 60))
    run("memory", first, save=tmp_path / "host", parts=2)
    expected = run("memory", [*second, *third], tmp_path / "host", parts=2)
    assert len(expected[0]) > 5 * ROWS

    run("gpu", second, tmp_path / "host", tmp_path / "gpu", parts=3)
    assert_same(run("memory", third, tmp_path / "gpu", parts=2), expected)


@pytest.mark.parametrize("gpu_memory_bytes", [None, 1])
def test_rows_past_the_budget_train_alike(tmp_path, gpu_memory_bytes):
    """These 2 MB are also past the stand-in's default budget."""
    batches = np.random.default_rng(1).integers(4000, size=(2, 3000))
    run("memory", [], save=tmp_path / "start", dim=64)
    expected = run("memory", batches, tmp_path / "start", dim=64)
    actual = run("gpu", batches, tmp_path / "start", dim=64, gpu_memory_bytes=gpu_memory_bytes)
    assert_same(actual, expected)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("storages", [("memory", "gpu"), ("gpu", "memory")])
def test_the_order_of_eviction_moves_with_the_model(tmp_path, evict, storages):
    limit = {"max_rows": 4, "evict": evict}
    before, after = [[1], [1], [1], [2], [3], [2], [4]], [[5], [6]]
    run("memory", [], save=tmp_path / "start")
    expected = run("memory", before + after, tmp_path / "start", **limit)
    assert len(expected[0]) == 4

    run(storages[0], before, tmp_path / "start", tmp_path / "moved", **limit)
    assert_same(run(storages[1], after, tmp_path / "moved", **limit), expected)


def test_an_export_holds_the_rows_and_only_stock_ops(tmp_path):
    with fresh_graph({"tables": {"": TableOptions(storage="gpu", out_of_range="key")}}):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(make_table(), ids)
        step, feeds = train(rows)["train"], {ids.name: [3, 10**12, 5]}
        with initialized_session() as session:
            session.run(step, {ids: [3, 10**12]})
            expected = session.run(rows, feeds)
            tf.saved_model.simple_save(session, str(tmp_path / "out"), {"ids": ids}, {"rows": rows})
    with fresh_graph(), tf.Session() as session:
        exported = tf.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        assert not any(node.op.startswith("TfraCompat") for node in exported.graph_def.node)
        np.testing.assert_array_equal(session.run(rows.name, feeds), expected)


def test_float64_is_refused():
    with fresh_graph({"tables": {"": TableOptions(storage="gpu")}}):
        tf.nn.embedding_lookup(make_table(dtype=tf.float64), [1])
        with pytest.raises(tf.errors.UnimplementedError, match="half and bfloat16, not double"):
            initialized_session()


def test_a_session_that_hides_the_gpu_is_told_so(device_type):
    with fresh_graph({"tables": {"": TableOptions(storage="gpu")}}):
        tf.nn.embedding_lookup(make_table(), [1])
        session = tf.Session(config=tf.ConfigProto(device_count={device_type: 0}))
        with session, pytest.raises(tf.errors.UnimplementedError, match="TensorFlow has no device"):
            session.run(tf.global_variables_initializer())
