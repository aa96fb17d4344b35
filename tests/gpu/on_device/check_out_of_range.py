"""Ids outside the declared rows, where stock TensorFlow would run the lookup on a GPU."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import ROWS, fresh_graph, initialized_session, make_table, train
from harness.out_of_range import (
    BEYOND,
    assert_ids_beyond_start_fresh,
    assert_reads_zeros,
    assert_refuses,
    job,
)


def test_a_table_on_the_gpu_starts_them_fresh(tmp_path):
    assert_ids_beyond_start_fresh(tmp_path, storage="gpu")


def test_a_table_on_the_gpu_refuses_them(tmp_path):
    assert_refuses(tmp_path, parts=None, storage="gpu")


@pytest.mark.parametrize("storage", ["memory", "gpu"])
def test_they_read_zeros_by_default(storage, tmp_path, capfd):
    assert_reads_zeros(job(2, "div", pretrained=True, storage=storage), tmp_path)
    assert "is out of range, so it reads zeros" in capfd.readouterr().err


def test_they_are_keys_where_stock_would_use_the_cpu(device_type):
    hidden = tf.ConfigProto(device_count={device_type: 0})
    for arguments in ({"device": "/cpu:0"}, {"config": hidden}, {"negative_ids": True}):
        with job(**arguments) as model:
            assert model.read(BEYOND).all(), arguments


def test_an_optimizer_without_a_gpu_kernel_keeps_stock_on_the_cpu():
    with fresh_graph({}):
        rows = tf.nn.embedding_lookup(make_table(), [ROWS])
        train(rows, optimizer=tf.train.MomentumOptimizer(0.1, 0.5))
        with initialized_session() as session:
            assert session.run(rows).all()


@pytest.mark.parametrize("trained", [1, ROWS])
def test_a_checkpoint_with_such_a_row_keeps_them_keys_in_every_partition(trained, tmp_path):
    with job(device="/cpu:0") as model:
        model.train([trained])
        expected = model.read(BEYOND)
        model.save(tmp_path / "model")
    with job() as model:
        model.restore(tmp_path / "model")
        np.testing.assert_array_equal(model.read(BEYOND), expected * (trained == ROWS))
