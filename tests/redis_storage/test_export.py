"""An export serves the live rows, and can only read them."""

import contextlib
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import fresh_graph, initialized_session, make_table, redis_proxy, redis_servers
from harness.exports import nodes_of, prefix_of, simple_save, variables_of
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal

from tfra_compat import TableOptions, native

IDS = [*range(32), 10**12, 10**12 + 1]


def load(folder):
    session = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.loader.load(session, ["serve"], str(folder)).signature_def
    [inputs], [outputs] = (
        list(each.values())
        for each in (signature["serving_default"].inputs, signature["serving_default"].outputs)
    )
    return lambda value: session.run(outputs.name, {inputs.name: value})


def test_it_follows_training_restores_and_new_partitions(url, tmp_path):
    with Job(url(), 3) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        job.export(tmp_path / "export")
        ours = {node.op for node in nodes_of(tmp_path / "export") if "TfraCompat" in node.op}
        assert ours == {"TfraCompatRedisFind"}
        assert all(shape[:1] in ([], [1]) for shape in variables_of(tmp_path / "export").values())
        with pytest.raises(tf.errors.FailedPreconditionError, match="holds none of its rows"):
            job.restore(prefix_of(tmp_path / "export"))
        serve = load(tmp_path / "export")
        assert_array_equal(job.train([4, 10**12 + 1]).find(IDS), serve(IDS))
        assert serve([]).shape == (0, 4)
        with pytest.raises(tf.errors.InvalidArgumentError, match="negative"):
            serve([-1])
    for parts in (5, None):
        with Job(url(), parts) as job:
            assert_array_equal(job.restore(checkpoint).train([parts or 9]).find(IDS), serve(IDS))


def test_a_server_needs_only_the_op_library(url, tmp_path):
    with Job(url()) as job:
        job.initialize().train().export(tmp_path)
        expected = job.train([5]).find(IDS)
    program = (
        "import sys, numpy, tensorflow as tf; tf.load_op_library(sys.argv[1]);"
        "model = tf.saved_model.load(sys.argv[2]);"
        f"rows = model.signatures['serving_default'](ids=tf.constant({IDS}, tf.int64))['y'];"
        "numpy.save(sys.argv[2] + '/rows', rows); assert 'tfra_compat' not in sys.modules"
    )
    subprocess.run([sys.executable, "-I", "-c", program, native.LIBRARY, tmp_path], check=True)
    assert_array_equal(np.load(tmp_path / "rows.npy"), expected)


def test_exporting_an_older_checkpoint_leaves_the_table_alone(url, tmp_path):
    with Job(url()) as trainer:
        checkpoint = trainer.initialize().train().save(tmp_path / "model")
        rows = trainer.train([4]).find(IDS)
        with Job(url()) as exporter:
            exporter.restore(checkpoint).export(tmp_path / "export")
        assert_array_equal(trainer.find(IDS), rows)
        assert_array_equal(load(tmp_path / "export")(IDS), rows)
    (tmp_path / "other").mkdir()
    with Job("memory") as other, Job(url()) as exporter:
        exporter.restore(other.initialize().save(tmp_path / "other/model"))
        with pytest.raises(tf.errors.FailedPreconditionError, match="an export would serve"):
            exporter.export(tmp_path / "wrong")


def test_an_estimator_without_buckets(url, tmp_path):
    column = tf.feature_column.categorical_column_with_hash_bucket("word", 3)
    words = [["a"], ["b"], ["c"], ["d"], ["e"]]
    with fresh_graph({"tables": {"": TableOptions(storage=url())}}):
        estimator = tf.estimator.DNNRegressor(
            [4], [tf.feature_column.embedding_column(column, 2)], str(tmp_path)
        )
        estimator.train(lambda: ({"word": tf.constant(words[:4])}, tf.range(4.0)), steps=3)
        predicted = estimator.predict(
            lambda: tf.data.Dataset.from_tensors({"word": words}), yield_single_examples=False
        )
        [expected] = [each["predictions"] for each in predicted]
        inputs = {"word": tf.placeholder(tf.string, [None, 1])}
        folder = estimator.export_saved_model(
            str(tmp_path / "export"),
            tf.estimator.export.build_raw_serving_input_receiver_fn(inputs),
        )
    model = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.loader.load(model, ["serve"], folder).signature_def["predict"]
    served = model.run(
        signature.outputs["predictions"].name, {signature.inputs["word"].name: words}
    )
    assert "TfraCompatRedisFind" in {node.op for node in nodes_of(folder)}
    np.testing.assert_allclose(served, expected, rtol=1e-6)


def test_lookups_in_a_loop(url, tmp_path):
    with fresh_graph({"tables": {"": TableOptions(storage=url())}}):
        table, ids = make_table(), tf.placeholder(tf.int64, [None, 2])
        rows = tf.map_fn(lambda pair: tf.nn.embedding_lookup(table, pair), ids, tf.float32)
        with initialized_session() as session:
            simple_save(session, tmp_path, {"ids": ids}, {"y": rows})
            expected = session.run(rows, {ids: [[1, 2], [7, 1]]})
    assert_array_equal(load(tmp_path)([[1, 2], [7, 1]]), expected)


def test_a_whole_read_is_refused(url, tmp_path):
    with fresh_graph({"tables": {"": TableOptions(storage=url())}}):
        table, ids = make_table(parts=None), tf.placeholder(tf.int64, [None])
        scores = tf.matmul(tf.nn.embedding_lookup(table, ids), table, transpose_b=True)
        with initialized_session() as session, pytest.raises(ValueError, match="is in Redis"):
            simple_save(session, tmp_path, {"ids": ids}, {"y": scores})


def test_an_empty_redis_fails_requests_until_the_table_is_restored(tmp_path):
    with redis_servers.standalone() as server, Job(server.url()) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        job.export(tmp_path / "export")
        serve = load(tmp_path / "export")
        rows = serve(IDS)
        server.client.flushall()
        with Job(server.url()) as evaluator:
            evaluator.initialize().find()
            with pytest.raises(tf.errors.DataLossError, match="no longer has the rows"):
                serve(IDS)
            with pytest.raises(tf.errors.NotFoundError, match="has no table"):
                load(tmp_path / "export")(IDS)
        job.restore(checkpoint)
        assert_array_equal(serve(IDS), rows)


@contextlib.contextmanager
def serving_while(server, trainer, folder, pattern, interruptions, **settings):
    """An export of `trainer`'s table. A request that matches waits for the next interruption."""
    pending = iter(())

    def request(data):
        if re.search(pattern, data):
            next(pending, lambda: None)()
        return True

    with redis_proxy.proxy(server, lambda: (request, lambda _: True)) as port:
        url = redis_servers.url("redis", [port], namespace=folder.name, mode="read", **settings)
        with Job(url, trainer.parts) as exporter:
            exporter.initialize().export(folder / "export")
        serve, pending = load(folder / "export"), iter(interruptions)
        yield serve
        pending = iter(())


@pytest.mark.parametrize("request_for", [rb"x4\r", b"HMGET"], ids=["layout", "rows"])
def test_a_request_outlasts_many_restores(server, tmp_path, request_for):
    with Job(server.url(namespace=tmp_path.name), None) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        expected, done = job.find(IDS), []
        job.train([4])
        restores = [lambda: done.append(job.restore(checkpoint))] * 10
        with serving_while(server, job, tmp_path, request_for, restores) as serve:
            assert_array_equal(serve(IDS), expected)
        assert len(done) == 10


def test_restores_without_end_are_a_timeout_and_not_a_loss(server, tmp_path):
    with Job(server.url(namespace=tmp_path.name), None) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        restores = itertools.repeat(lambda: job.restore(checkpoint))
        with (
            serving_while(server, job, tmp_path, b"HMGET", restores, timeout_ms=1000) as serve,
            pytest.raises(tf.errors.DeadlineExceededError, match="restoring it for 1000 ms"),
        ):
            serve(IDS)


@pytest.mark.parametrize("parts", [None, 2, 5])
def test_the_partitions_change_while_a_request_looks_for_them(server, tmp_path, parts):
    url = server.url(namespace=tmp_path.name)
    with Job(url, 3) as old, Job(url, parts) as new:
        new.restore(old.initialize().train().save(tmp_path / "model"))
        with serving_while(server, old, tmp_path, b":table:1\r", [new.train]) as serve:
            served = serve(IDS)
        assert_array_equal(served, new.find(IDS))
        with pytest.raises(tf.errors.FailedPreconditionError):
            old.train([0])


def test_a_page_that_redis_lost_is_not_taken_for_a_restore(server, tmp_path):
    with Job(server.url(namespace=tmp_path.name), 3) as job:
        job.initialize().train().export(tmp_path)
    serve = load(tmp_path)
    serve(IDS)
    for pages_layout_or_head in (":*:*", ":*", ""):
        pattern = f"tfra_compat:{tmp_path.name}:table:1{pages_layout_or_head}"
        server.client.delete(*server.client.keys(pattern))
        with pytest.raises(tf.errors.DataLossError, match=r"no longer has .*table:1"):
            serve(IDS)
