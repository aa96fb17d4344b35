"""Ops that wait for Redis hold up neither each other nor the error of their step."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow.compat.v1 as tf
from harness import (
    assert_decisions,
    fresh_graph,
    initialized_session,
    make_table,
    redis_proxy,
    redis_servers,
)
from harness.redis_jobs import Job

from tfra_compat import TableOptions
from tfra_compat.explicit import Table

ONE_THREAD = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
READ, WRITE = b"HMGET", b"WATCH"


@pytest.fixture
def gate():
    return redis_proxy.Gate()


@pytest.fixture
def gated_url(server, gate):
    with redis_proxy.proxy(server, gate) as port:
        namespace = uuid.uuid4().hex
        yield lambda **settings: redis_servers.url("redis", [port], namespace=namespace, **settings)


def run_three_together(gate, word, session, fetch, ids):
    with ThreadPoolExecutor() as pool, gate.holding(word) as held:
        runs = [pool.submit(session.run, fetch, {ids: [key]}) for key in (1, 2, 3)]
        redis_servers.wait_until(lambda: len(held) == 3, "all three have asked")
    return [run.result() for run in runs]


def swapped(url, ids):
    rows = tf.nn.embedding_lookup(make_table(parts=None, initializer=tf.zeros_initializer()), ids)
    step = tf.train.GradientDescentOptimizer(1).minimize(-tf.reduce_sum(rows))
    assert_decisions(["table"])
    return rows, step


def explicit(url, ids):
    table = Table("table", 4, storage=url)
    return table.find(ids), table.accumulate(ids, tf.ones([tf.size(ids), 4]))


@pytest.mark.parametrize("model", [swapped, explicit])
def test_they_do_not_wait_on_tensorflows_thread(gate, gated_url, model):
    with fresh_graph({"tables": {"": TableOptions(storage=gated_url())}}):
        ids = tf.placeholder(tf.int64, [None])
        rows, step = model(gated_url(), ids)
        with initialized_session(config=ONE_THREAD) as session:
            session.run(step, {ids: [1]})
            run_three_together(gate, WRITE, session, step, ids)
            found = run_three_together(gate, READ, session, rows, ids)
    assert [each[0, 0] for each in found] == [2, 1, 1]


def test_nor_do_those_of_an_export(gate, gated_url, tmp_path):
    with Job(gated_url(), None) as job:
        job.initialize().train().export(tmp_path)
        expected = job.find([1, 2, 3]).tolist()
    with tf.Session(graph=tf.Graph(), config=ONE_THREAD) as session:
        model = tf.saved_model.loader.load(session, ["serve"], str(tmp_path))
        signature = model.signature_def["serving_default"]
        rows, ids = signature.outputs["y"].name, signature.inputs["ids"].name
        found = run_three_together(gate, READ, session, rows, ids)
    assert [each[0].tolist() for each in found] == expected


def test_the_tables_of_a_step_do_not_time_out_one_after_another(gate, gated_url):
    url = gated_url(timeout_ms=1000)
    with fresh_graph({"tables": {"": TableOptions(storage=url)}}):
        names = [f"table_{number}" for number in range(6)]
        rows = [tf.nn.embedding_lookup(make_table(name, parts=None), [1]) for name in names]
        assert_decisions(names)
        initializer = tf.global_variables_initializer()
        with tf.Session(config=ONE_THREAD) as session:
            with gate.holding(b"table_") as held, pytest.raises(tf.errors.DeadlineExceededError):
                session.run(initializer)
            asked = {name for name in names for request in held if name.encode() in request}
            assert len(asked) == 1
            session.run(initializer)
            assert len(session.run(rows)) == len(names)
