"""Python's view of a dynamic checkpoint."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import BEYOND, DECLARED, WORDS, stock, swapped, trained_checkpoint
from harness import DIM, assert_close, fresh_graph, loss_of, make_table, minimize

from tfra_compat.checkpoints import Checkpoint, Level, draw_rows


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_the_reader_answers_as_for_the_static_checkpoint(tmp_path, strategy):
    static, _ = trained_checkpoint(tmp_path / "static", stock(strategy=strategy), DECLARED)
    with swapped(strategy=strategy) as job:
        dynamic = job.restore(static).save(tmp_path / "dynamic")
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
