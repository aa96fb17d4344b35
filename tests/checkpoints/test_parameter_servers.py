"""Tables on two parameter servers, which run in this process beside a worker."""

import socket
import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    DECLARED,
    WORDS,
    Job,
    assert_same_future,
    files_in,
    forms_in,
    stock,
    swapped,
    trained_checkpoint,
)
from harness import DIM, ROWS, fresh_graph


@pytest.fixture(scope="module")
def servers():
    sockets = [socket.create_server(("localhost", 0)) for _ in range(3)]
    addresses = [f"localhost:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    spec = tf.train.ClusterSpec({"ps": addresses[:2], "worker": addresses[2:]})
    return spec, [tf.train.Server(spec, *task) for task in [("ps", 0), ("ps", 1), ("worker", 0)]]


@pytest.fixture
def empty_cluster(servers):
    spec, (*_, worker) = servers

    def reset():
        tf.Session.reset(worker.target)
        return types.SimpleNamespace(
            target=worker.target, device_setter=lambda: tf.train.replica_device_setter(cluster=spec)
        )

    return reset


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize("incremental", [False, True])
def test_each_saves_and_restores_its_own_shards(tmp_path, empty_cluster, sharded, incremental):
    model, words = {"hashed": True, "shape": (1000, DIM)}, np.arange(9000)
    with swapped({"incremental_saves": incremental}, cluster=empty_cluster(), **model) as job:
        saver = tf.train.Saver(sharded=sharded, max_to_keep=1)
        job.initialize().train(words).save(tmp_path, saver)
        prefix = job.train(WORDS).save(tmp_path, saver)
        expected = job.future(words)
    others = [x for x in files_in(tmp_path) if not x.startswith(("checkpoint", "model.ckpt-2."))]
    assert [name.split("/")[0] for name in others] == ["tfra_compat_bases"] * 6 * incremental
    with swapped(cluster=empty_cluster(), parts=5, **model) as job:
        tf.train.Saver(sharded=sharded).restore(job.session, prefix)
        assert_same_future(job.future(words), expected)


def test_values_that_were_fetched_go_back_onto_the_servers(empty_cluster):
    with swapped(cluster=empty_cluster(), hashed=True) as job:
        variables = tf.global_variables()
        best = job.initialize().train(WORDS[::2]).session.run(variables)
        expected = job.future(WORDS)
        for variable, value in zip(variables, best):
            variable.load(value, job.session)
        assert_same_future(job.future(WORDS), expected)


def test_a_stock_estimators_model_moves_onto_the_servers(tmp_path, empty_cluster):
    def model_fn(features, mode):
        job = Job(None, parts=None)
        rows = tf.nn.embedding_lookup(job.table, features)
        return tf.estimator.EstimatorSpec(mode, rows, tf.reduce_sum(rows), tf.no_op())

    with fresh_graph():
        estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
        estimator.train(lambda: tf.data.Dataset.range(1).batch(1))
        prefix, expected = estimator.latest_checkpoint(), estimator.get_variable_value("table")
    with swapped(cluster=empty_cluster(), parts=5) as job:
        np.testing.assert_array_equal(job.restore(prefix).read(DECLARED), expected)


def test_the_files_of_every_server_are_kept_at_the_swap(tmp_path, empty_cluster):
    prefix, expected = trained_checkpoint(
        tmp_path, stock(cluster=empty_cluster(), hashed=True), WORDS
    )
    original = files_in(tmp_path)
    assert "model.ckpt-3.data-00001-of-00002" in original
    with swapped(cluster=empty_cluster(), hashed=True) as job:
        assert job.restore(prefix).save(tmp_path) == prefix
        np.testing.assert_array_equal(
            job.initialize().restore(prefix).read(WORDS), expected["rows"]
        )
    assert files_in(tmp_path / "tfra_compat_kept/stock-model.ckpt-3") == original
    assert {path.name for path in tmp_path.iterdir()} == {*original, "tfra_compat_kept"}


def test_a_late_worker_does_not_warm_start_again(tmp_path, empty_cluster):
    prefix, start = trained_checkpoint(tmp_path, swapped(hashed=True), WORDS)
    cluster = empty_cluster()
    with swapped(cluster=cluster, hashed=True) as chief:
        tf.train.warm_start(prefix)
        np.testing.assert_array_equal(chief.initialize().read(WORDS), start["rows"])
        trained = chief.train(WORDS).read(WORDS)
    with swapped(cluster=cluster, hashed=True) as worker:
        tf.train.warm_start(prefix)
        with tf.train.MonitoredTrainingSession(cluster.target, is_chief=False) as session:
            np.testing.assert_array_equal(session.run(worker.rows, {worker.ids: WORDS}), trained)


@pytest.mark.parametrize("sharded", [True, False])
def test_each_chooses_the_form_of_its_own_shards(tmp_path, empty_cluster, sharded):
    ids = [*DECLARED, ROWS + 1]
    with swapped(cluster=empty_cluster()) as job:
        saver = tf.train.Saver(sharded=sharded)
        whole = job.initialize().train(DECLARED[::2]).save(tmp_path, saver)
        declared = job.future(DECLARED)
        mixed = job.train(ids).save(tmp_path, saver)
        expected = job.future(ids)
    assert forms_in(whole) == ["stock"] * 3 and forms_in(mixed) == ["stock", "keyed", "stock"]
    with stock() as job:
        assert_same_future(job.restore(whole).future(DECLARED), declared, exact=False)
    with swapped(cluster=empty_cluster(), parts=2) as job:
        assert_same_future(job.restore(mixed).future(ids), expected)
