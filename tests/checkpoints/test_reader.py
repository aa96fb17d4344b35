"""Python's view of a dynamic checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import BEYOND, DECLARED, WORDS, in_form, stock, swapped, trained_checkpoint
from harness import DIM, assert_close, fresh_graph, loss_of, make_table, minimize

from tfra_compat.checkpoints import Checkpoint, Level, draw_rows
from tfra_compat.lowering.core import outlook
from tfra_compat.patches import forking


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_the_reader_answers_as_for_the_static_checkpoint(tmp_path, strategy):
    static, _ = trained_checkpoint(tmp_path / "static", stock(strategy=strategy), DECLARED)
    with swapped(strategy=strategy) as job:
        dynamic = in_form("keyed", job.restore(static).save(tmp_path / "dynamic"))
    reader = tf.train.NewCheckpointReader(static)
    with fresh_graph({}):
        assert Checkpoint(dynamic).table_names == ["table", "table/Adagrad"]
        assert tf.train.list_variables(dynamic) == tf.train.list_variables(static)
        for ours in (tf.train.NewCheckpointReader(dynamic), tf.train.load_checkpoint(dynamic)):
            assert ours.get_variable_to_dtype_map() == reader.get_variable_to_dtype_map()
            assert ours.has_tensor("table") and not ours.has_tensor("other")
            assert b"table (DT_FLOAT) [23,4]\n" in ours.debug_string()
        for name in reader.get_variable_to_shape_map():
            value = tf.train.load_variable(tmp_path / "dynamic", name + ":0")
            np.testing.assert_array_equal(value, reader.get_tensor(name), strict=True)
        with pytest.raises(tf.errors.NotFoundError):
            tf.train.load_variable(dynamic, "other")
        with pytest.raises(tf.errors.NotFoundError):
            tf.train.NewCheckpointReader(str(tmp_path / "absent"))
    assert "table" not in dict(tf.train.list_variables(dynamic))


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.float16, tf.bfloat16])
def test_unwritten_rows_read_as_the_table_draws_them(tmp_path, dtype):
    ids = np.arange(30_000)
    with swapped(shape=(len(ids), 3), strategy="div", dtype=dtype, optimizer=sgd) as job:
        prefix = job.initialize().train([5, 29_999]).save(tmp_path)
        np.testing.assert_array_equal(tf.train.load_variable(prefix, "table"), job.read(ids))


def sgd():
    return tf.train.GradientDescentOptimizer(0.1)


def test_keys_rows_and_pool_give_every_row_of_a_huge_table(tmp_path):
    rows, unwritten = 2**40, np.array([0, 7, 2**31, 2**40 - 1, 2**40 + 7, 2**63 - 2])
    with swapped(shape=(rows, DIM)) as job:
        prefix = job.initialize().train(BEYOND).save(tmp_path)
        table = Checkpoint(prefix).table("table")
        chunks = [chunk for shard in table.shards for chunk in shard.chunks(Level.OWN)]
        keys, values = map(np.concatenate, zip(*chunks))
        assert sorted(keys) == BEYOND
        np.testing.assert_array_equal(values, job.read(keys))
        drawn = draw_rows(table.shards[0].pool(), unwritten % rows, table.row_shape)
        np.testing.assert_array_equal(drawn, job.read(unwritten))
        with pytest.raises(tf.errors.ResourceExhaustedError, match=r"table 'table'.*--to npz"):
            tf.train.load_variable(prefix, "table")


@pytest.mark.parametrize(
    ("hashed", "ids", "message"),
    [(True, WORDS, "without hash buckets"), (False, BEYOND, "outside its 23 declared rows")],
)
def test_the_reader_refuses_to_lose_keys(tmp_path, hashed, ids, message):
    prefix, _ = trained_checkpoint(tmp_path, swapped(hashed=hashed), ids)
    refused = pytest.raises(tf.errors.FailedPreconditionError, match=f"table 'table'.*{message}")
    with fresh_graph({}), refused:
        tf.train.load_variable(prefix, "table")


def test_an_estimator_gives_its_variables_by_name(tmp_path):
    def model_fn(features, mode):
        table = make_table(initializer=tf.ones_initializer())
        loss = loss_of(tf.nn.embedding_lookup(table, features))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=minimize(loss))

    values = []
    for side, options in enumerate([None, {}]):
        with fresh_graph(options):
            estimator = tf.estimator.Estimator(model_fn, str(tmp_path / str(side)))
            estimator.train(lambda: tf.constant([1, 5, 22]), steps=2)
            assert bool(Checkpoint(estimator.latest_checkpoint()).table_names) == bool(side)
            names = estimator.get_variable_names()
            values.append({name: estimator.get_variable_value(name) for name in names})
    assert_close(*values)


def rows_in(checkpoint):
    shards = checkpoint.table("table").shards
    chunks = [chunk for shard in shards for chunk in shard.chunks(Level.OWN)]
    return {key: row for keys, rows in chunks for key, row in zip(keys.tolist(), rows.tolist())}


def test_rows_are_read_in_any_mode_thread_or_fork_and_with_no_op(tmp_path):
    with swapped() as job:
        prefix = job.initialize().train(BEYOND).save(tmp_path / "dåta 100%")
        expected = dict(zip(BEYOND, job.read(BEYOND).tolist()))
    checkpoint = Checkpoint(prefix)
    assert rows_in(checkpoint) == expected
    with tf.Graph().as_default() as graph:
        assert rows_in(Checkpoint(prefix)) == expected and not graph.get_operations()
    assert forking.call(lambda: rows_in(Checkpoint(prefix)), 60) == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rows_in, [checkpoint] * 40)) == [expected] * 40


@pytest.mark.parametrize(("untrained", "count"), [(0, 11), (1, 3)], ids=["stock", "keyed"])
def test_a_stream_is_bounded_and_outlives_its_checkpoint_object(tmp_path, untrained, count):
    ids = np.arange(20_000)
    with swapped(shape=(len(ids) + untrained, 64), parts=None, optimizer=sgd) as job:
        prefix = job.initialize().train(ids).save(tmp_path)
        chunks = list(Checkpoint(prefix).table("table").shards[0].chunks(Level.OWN))
        assert len(chunks) == count and all(rows.nbytes <= 2 << 20 for _, rows in chunks)
        keys, rows = map(np.concatenate, zip(*chunks))
        np.testing.assert_array_equal(rows[np.argsort(keys)], job.read(ids))


def test_a_lowering_opens_a_checkpoint_once_for_all_its_tables(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(outlook, "Checkpoint", lambda path: opened.append(path) or Checkpoint(path))
    prefix = str(tmp_path / "model")
    for resumes in (False, True):
        with fresh_graph({}), tf.Session() as session:
            for name in "abc":
                ids = tf.strings.to_hash_bucket_fast(["ann"], 9)
                table = make_table(name, shape=(9, DIM), parts=None)
                # A sum over distinct ids keeps the buckets, unless the checkpoint has lost them.
                rows = tf.nn.embedding_lookup(table, tf.unique(ids).y if resumes else ids)
                minimize(loss_of(rows))
            if resumes:
                tf.train.Saver().restore(session, prefix)
            else:
                session.run(tf.global_variables_initializer())
                tf.train.Saver().save(session, prefix)
    assert opened == [prefix]
