"""max_rows and expire_after_steps in Redis, against the model that tables in memory follow."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import fresh_graph, redis_proxy, redis_servers
from policies.jobs import Job, options, skewed_batches
from policies.model import Model
from redis_storage.test_export import load
from tensorflow.python.eager import context

from tfra_compat.explicit import Table

BOTH = {"expire_after_steps": 12, "max_rows": 20}


@pytest.mark.parametrize(
    ("policy", "shards", "has_global_step"),
    [
        ({"expire_after_steps": 7}, 3, True),
        ({"expire_after_steps": 7}, 1, False),
        ({"max_rows": 20}, 1, True),
        ({"max_rows": 20, "evict": "lfu"}, 3, True),
        ({**BOTH, "evict": "lfu"}, 1, True),
    ],
    ids=str,
)
def test_matches_the_model(url, tmp_path, monkeypatch, policy, shards, has_global_step):
    monkeypatch.setenv("TFRA_COMPAT_TEST_PAGE_BYTES", "600")
    job = Job(shards, storage=url(), has_global_step=has_global_step, **policy)
    model = Model(shards, **policy)
    job.follow_and_save(model, tmp_path / "model", rounds=2, steps=40)
    stats = job.stats()
    assert stats["rows"] == len(model.rows) and stats["evicted_rows"] + stats["expired_rows"] > 0
    for name in ("evicted_rows", "expired_rows"):
        assert stats[name] == model.totals[name]


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_ages_and_ranks_move_between_memory_and_redis(url, tmp_path, evict):
    model, path = Model(1, **BOTH, evict=evict), None
    for seed, (storage, shards) in enumerate(
        [("memory", 1), (url(), 3), (url(), 2), ("memory", 1)]
    ):
        job, model.shards = Job(shards, storage=storage, **BOTH, evict=evict), shards
        if path:
            assert job.restore(path).gains() == model.gains()
        job.follow(model, skewed_batches(seed, 20))
        path = job.save(tmp_path / "model")
        model.save()


def test_the_owner_changes_the_policy_by_restoring(url, tmp_path):
    plain = Job(storage=url())
    plain.train(range(3000))
    path = plain.save(tmp_path / "model")
    sharer = Job(storage=url(mode="share"))
    bounded = Job(storage=url(), max_rows=100).restore(path)
    assert len(bounded.gains()) == len(sharer.gains()) == 3000
    gains = bounded.train([5000, 7])
    assert len(gains) == 100 and gains[5000] == 1 and gains[7] == 2
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"max_rows=100.*no policy"):
        sharer.train([1])
    assert len(Job(storage=url()).restore(bounded.save(path)).train(range(200, 400))) > 200


def test_readers_and_evaluators_remove_no_live_row(url, tmp_path):
    job = Job(storage=url(), expire_after_steps=5)
    job.train([1], [2])
    path = job.save(tmp_path / "model")
    for mode in ("read", "own"):
        other = Job(storage=url(mode=mode), expire_after_steps=5).restore(path)
        other.run(lambda other=other: other.step.assign(1000))
        other.save(tmp_path / mode)
        assert len(other.gains()) == (2 if mode == "read" else 0)
    assert job.train([3]) == {1: 1, 2: 1, 3: 1}


def test_redis_stays_bounded_and_a_server_sees_rows_go(server, url, tmp_path):
    def bytes_used():
        return sum(len(server.client.dump(key)) for key in server.client.keys("*:stream:*"))

    storage = url(namespace="stream")
    job = Job(storage=storage, max_rows=1500)
    initial = job.lookup([1, 2])
    job.train([1, 2])
    with fresh_graph(options(storage=storage, max_rows=1500)), job.graph.as_default():
        rows = tf.nn.embedding_lookup(job.table, job.ids)
        tf.saved_model.simple_save(job.session, str(tmp_path), {"ids": job.ids}, {"rows": rows})
    serve, sizes = load(tmp_path), []
    for _ in range(3):
        np.testing.assert_allclose(serve([1, 2]), initial + 1)
    for first in range(100, 18_100, 3000):
        job.train(*([2, *range(at, at + 100)] for at in range(first, first + 3000, 100)))
        sizes.append(bytes_used())
    assert max(sizes) < 1.05 * sizes[0]
    np.testing.assert_allclose(serve([1, 2]), initial + np.array([[0], [181]]), atol=1e-3)


def test_a_job_that_outlasts_its_lock_does_not_evict_the_same_excess_again(server):
    gate, settings = redis_proxy.Gate(), {"namespace": "slow", "mode": "share"}
    other = Job(storage=server.url(**settings), max_rows=10)
    other.train(range(10))
    with redis_proxy.proxy(server, gate) as port, ThreadPoolExecutor() as threads:
        slow_url = redis_servers.url("redis", [port], timeout_ms=6000, **settings)
        slow = Job(storage=slow_url, max_rows=10)
        with gate.holding(b"HSCAN") as held:
            step = threads.submit(slow.train, range(10, 15))
            redis_servers.wait_until(lambda: held, "it samples the rows")
            # A lock is renewed after a quarter of the timeout, and cannot lapse sooner.
            renewal = time.monotonic() + 1.5
            assert not server.client.hset("tfra_compat:slow:table:0", "lock_ends", 0)
            kept = other.train([20])
            time.sleep(max(renewal - time.monotonic(), 0))
        step.exception()
        assert len(kept) == 10 and other.gains() == kept and step.result() == kept


def test_a_full_redis_still_saves(server, url, tmp_path):
    # test_failures.py has the save of the owner, which is the first here.
    _, job = (Job(storage=url(mode="share"), expire_after_steps=2) for _ in range(2))
    assert job.train([1], [2], [3]).keys() == {1, 2, 3}
    server.client.config_set("maxmemory", 1)
    try:
        job.save(tmp_path / "model")
    finally:
        server.client.config_set("maxmemory", 0)
    assert job.gains().keys() == {2, 3}


def test_a_table_that_a_program_holds(url, tmp_path):
    with context.eager_mode():
        table = Table("t", 1, storage=url(), max_rows=3)
        for key in range(5):
            table.upsert([key], [[1.0]])
        table.restore(table.save(str(tmp_path / "t")))
        assert sorted(table.export()[0].numpy()) == [2, 3, 4]
        table.upsert([7, 8, 9], np.ones([3, 1]))
        assert sorted(table.export()[0].numpy()) == [7, 8, 9]
