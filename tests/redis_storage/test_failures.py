"""Redis fails, and the table says so: no initial values, no hang, no update applied twice."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import fresh_graph, redis_proxy, redis_servers
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal

from tfra_compat import TableOptions

# Also the time that a healthy Redis has to answer on a loaded machine.
SHORT = {"timeout_ms": 1000}


def unreachable(cause=""):
    return pytest.raises(
        tf.errors.DeadlineExceededError, match=f"table 'table'.*no answer within 1000 ms.*{cause}"
    )


def lost(message="no longer has the rows"):
    return pytest.raises(tf.errors.DataLossError, match=message)


def test_down_at_the_start():
    with redis_servers.Server() as server, Job(server.url(**SHORT), None) as job:
        with unreachable("refused"):
            job.initialize()
        with pytest.raises(tf.errors.FailedPreconditionError, match="uninitialized"):
            job.find()
        server.start()
        assert list(job.initialize().train([3]).contents()) == [3]


def test_an_estimator_raises_instead_of_restarting_for_ever(tmp_path):
    column = tf.feature_column.categorical_column_with_identity("ids", 10)
    with redis_servers.Server() as server:
        options = {"tables": {"": TableOptions(storage=server.url(timeout_ms=100))}}
        with fresh_graph(options), pytest.raises(tf.errors.DeadlineExceededError, match="Redis"):
            estimator = tf.estimator.LinearRegressor([column], str(tmp_path))
            estimator.train(lambda: ({"ids": tf.constant([[1]])}, tf.ones([1, 1])), steps=1)


def test_killed_and_back_with_its_data():
    config = ["appendonly yes", "appendfsync always"]
    with redis_servers.standalone(*config) as server, Job(server.url(**SHORT), None) as job:
        rows = job.initialize().train().find()
        server.kill()
        # Large, so that it is still being sent when the connection is found broken.
        for attempt in (lambda: job.find(range(100_000)), job.train):
            with unreachable():
                attempt()
        server.start()
        assert_array_equal(job.find(), rows)
        assert (job.train().find() != rows).any()


def test_back_empty(tmp_path):
    with redis_servers.standalone() as server, Job(server.url()) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        rows, sharer = job.find(), Job(server.url(mode="share")).initialize()
        server.kill()
        server.start()
        for attempt in (job.find, job.train, job.contents, sharer.find, sharer.train):
            with lost():
                attempt()
        # Nor does a table that another job starts afresh pass for the old one.
        with Job(server.url(mode="share")) as newcomer:
            newcomer.initialize()
            with lost():
                sharer.find()
        server.client.flushall()
        assert_array_equal(job.restore(checkpoint).find(), rows)
        job.train()


def test_part_of_the_table_is_evicted(server, url, tmp_path):
    with Job(url(), None) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        rows = job.find(range(30))
        namespace = url().rpartition("namespace=")[2]
        server.client.delete(*server.client.keys(f"tfra_compat:{namespace}:table:0:*:5"))
        for attempt in (lambda: job.find(range(30)), lambda: job.save(tmp_path / "next")):
            with lost():
                attempt()
        assert_array_equal(job.restore(checkpoint).find(range(30)), rows)


def test_stalled(server, url):
    with Job(url(**SHORT), None, initializer=tf.zeros_initializer()) as job:
        job.initialize().add_one([1])
        with server.stalled():
            for attempt in (job.find, lambda: job.add_one([1])):
                with unreachable():
                    attempt()
        job.add_one([1])
        assert job.find([1])[0, 0] == 2


def test_out_of_memory(tmp_path):
    with redis_servers.standalone() as server, Job(server.url(), None) as job:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        evaluator, saved = Job(server.url(), None).restore(checkpoint), job.contents()
        rows, keys = job.train().contents(), set(server.client.keys())
        server.client.config_set("maxmemory", 1)
        assert evaluator.contents() == saved
        (tmp_path / "rescue").mkdir()
        job.save(tmp_path / "later")
        evaluator.save(tmp_path / "rescue/best")
        rescued = job.save(tmp_path / "rescue/model")
        with pytest.raises(tf.errors.ResourceExhaustedError, match="Redis is out of memory"):
            job.train([1, 500])
        assert job.contents() == rows
        with pytest.raises(tf.errors.ResourceExhaustedError, match="Redis is out of memory"):
            job.restore(checkpoint)
        assert set(server.client.keys()) == keys
        with Job(server.url(mode="read"), None) as reader:
            assert reader.contents() == rows
        server.client.config_set("maxmemory", 0)
        assert 500 in job.restore(checkpoint).train([500]).contents()
        with Job(server.url(), None) as restarted:
            assert restarted.restore(rescued).train([]).contents() == rows


def lossy_proxy(server, before_hanging_up):
    """Lets every third write of rows reach Redis, and hangs up in place of passing on the reply."""
    writes = []

    def watch():
        doomed = []

        def request(data):
            if b"EXEC\r" in data or (b"EVALSHA" in data and b"writer" in data):
                writes.append(data)
                doomed[:] = [True] * (len(writes) % 3 == 1)
            return True

        def reply(_):
            if doomed:
                before_hanging_up()
            return not doomed

        return request, reply

    return redis_proxy.proxy(server, watch)


def test_a_write_whose_reply_is_lost_counts_once(server):
    settings, ids, rival_steps = {"namespace": "lossy", "mode": "share"}, range(12), []
    rival = Job(server.url(**settings), None, initializer=tf.zeros_initializer()).initialize()

    # It overwrites the rows before the retry, so that only the receipt can tell what happened.
    def interfere():
        rival_steps.append(rival.add_one(ids))

    with lossy_proxy(server, interfere) as port:
        job = Job(redis_servers.url("redis", [port], **settings), None).initialize()
        for _ in range(15):
            job.add_one(ids)
    assert len(rival_steps) >= 5
    assert_array_equal(rival.find(ids), np.full((12, 4), 15 + len(rival_steps)))


def test_scripts_that_redis_forgot_are_sent_again(server, url):
    with Job(url()) as job:
        job.initialize().train([1])
        server.client.script_flush()
        assert sorted(job.train([2]).contents()) == [1, 2]


def test_a_write_waits_for_the_replicas_that_the_url_asks_for(url):
    with Job(url(replicas=1, **SHORT), None) as job, unreachable():
        job.initialize()
