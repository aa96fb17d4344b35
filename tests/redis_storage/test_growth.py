"""No key outgrows its bound. Tests lower the bound, so that small tables reach it."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_close, redis_proxy, redis_servers
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal
from redis_storage.test_export import load
from tensorflow.python.eager import context

from tfra_compat import cli
from tfra_compat.explicit import Table

PAGE_BYTES = 2000
IDS = np.arange(1500) * 7


@pytest.fixture(autouse=True)
def small_pages(monkeypatch, server):
    monkeypatch.setenv("TFRA_COMPAT_TEST_PAGE_BYTES", str(PAGE_BYTES))
    server.client.flushall()


def largest_page(server):
    pages = server.client.keys("*:*:*:*:*:*")
    return max(sum(map(len, sum(server.client.hgetall(key).items(), ()))) for key in pages)


def full_pages(server):
    return [key for key in server.client.scan_iter() if server.client.hexists(key, "below")]


def lost(message="no longer has the rows"):
    return pytest.raises(tf.errors.DataLossError, match=message)


def test_a_table_grows_under_a_server_and_is_deleted_whole(server, url, tmp_path, capsys):
    with Job(url(), None) as job, Job("memory", None) as oracle:
        checkpoint = job.initialize().train([1]).save(tmp_path / "model")
        oracle.restore(checkpoint)
        job.export(tmp_path / "export")
        serve, keys = load(tmp_path / "export"), server.client.dbsize()
        for batch in np.split(IDS, 3):
            assert_array_equal(job.train(batch).find(IDS), oracle.train(batch).find(IDS))
            assert_array_equal(serve(IDS), oracle.find(IDS))
        assert largest_page(server) < PAGE_BYTES and len(full_pages(server)) > 4
        capsys.readouterr()
        assert cli.main(["inspect", url(), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["tables"][0]["rows"] == len(IDS) + 1
        assert job.restore(job.save(tmp_path / "grown")).contents() == oracle.contents()
        assert largest_page(server) < PAGE_BYTES
        job.restore(checkpoint)
        assert server.client.dbsize() == keys


def test_exact_adam_decays_the_rows_of_every_branch(server, url):
    settings = {"parts": None, "initializer": tf.constant_initializer(0.25)}
    jobs = [
        Job(each, optimizer=tf.train.AdamOptimizer(0.1), **settings) for each in (url(), "memory")
    ]
    with jobs[0] as job, jobs[1] as oracle:
        for each in (job.initialize(), oracle.initialize()):
            for batch in [*np.split(IDS, 5), IDS[::3]]:
                each.train(batch)
        assert_close(job.find(IDS), oracle.find(IDS))
        assert len(full_pages(server)) > 4


def test_a_branch_that_redis_lost(server, url, tmp_path):
    with Job(url(), None) as job:
        job.initialize().train(IDS)
        page = full_pages(server)[0]
        first = int.from_bytes(server.client.hget(page, "below")[:4], "little")
        assert server.client.delete(page.rpartition(b":")[0] + b":%d" % first)
        for attempt in (lambda: job.find(range(5000)), lambda: job.save(tmp_path / "model")):
            with lost():
                attempt()
        assert cli.main(["inspect", url()]) == 1


def test_a_restore_frees_the_branches_after_redis_lost_their_count(server, url, tmp_path):
    with Job(url(), None) as job:
        checkpoint = job.initialize().train([1]).save(tmp_path / "model")
        keys = server.client.dbsize()
        job.train(IDS)
        assert server.client.delete(full_pages(server)[0].rpartition(b":")[0])
        job.restore(checkpoint)
        assert server.client.dbsize() == keys


def test_a_page_that_forgot_its_branches(server, url, tmp_path):
    """As when only its node of a cluster goes back. The job did not make the branches itself."""
    settings = {"storage": url(mode="share"), "parts": None}
    with Job(**settings) as other, Job(**settings) as job, Job(**settings) as restarted:
        other.initialize()
        before = {key: server.client.dump(key) for key in server.client.keys("*")}
        other.train(IDS[:300])
        checkpoint = job.initialize().train(IDS[300:]).save(tmp_path / "model")
        page = next(key for key in full_pages(server) if key in before)
        server.client.restore(page, 0, before[page], replace=True)
        with lost("lacks updates that this checkpoint has"):
            restarted.restore(checkpoint)
        with lost("lost updates"):
            job.find(IDS[300:])


@pytest.mark.parametrize("last_request", [0, 1, 2, 3])
def test_a_writer_that_dies_while_a_page_branches(server, last_request):
    sent = []

    def request(data):
        if sent or (armed and b"EXEC\r" in data):
            sent.append(data)
        # The transaction fills the pages. Then it raises the format, takes numbers and makes pages.
        return sum(b"EVALSHA" in each for each in sent) <= last_request

    armed, zeros = False, tf.zeros_initializer()
    with redis_proxy.proxy(server, lambda: (request, lambda _: True)) as port:
        dying_url = redis_servers.url("redis", [port], mode="share", timeout_ms=1000)
        with Job(dying_url, None, initializer=zeros) as dying:
            dying.initialize().add_one([1])
            armed = True
            with pytest.raises(tf.errors.DeadlineExceededError):
                dying.add_one(IDS)
    with Job(server.url(mode="share"), None) as job:
        before = job.initialize().find(IDS)
        assert set(before.flat) == {0, 1}
        job.add_one(IDS)
        assert_array_equal(job.find(IDS), before + 1)
        assert len(job.contents()) == len(IDS) + 1


def test_string_keys(server, url, tmp_path):
    def contents(table):
        return dict(zip(*(each.numpy().tolist() for each in table.export())))

    keys = [b"%d," % number * (1 + number % 9) for number in range(2000)]
    rows = {key: [number] for number, key in enumerate(keys)}
    with context.eager_mode():
        # An initial row leaves the table few base rows to spread its strings by.
        first, second = (Table("t", 1, tf.string, initializer=[-1.0], storage=url()) for _ in "ab")
        first.upsert(keys[:1200], np.arange(1200.0)[:, None])
        second.upsert(keys[800:], np.arange(800.0, 2000)[:, None])
        # A hash of strings stops at the first that passes the bound.
        assert contents(first) == rows and largest_page(server) < PAGE_BYTES + 100
        path = first.save(str(tmp_path / "t"))
        first.remove(keys[::2])
        assert second.find(keys).numpy().ravel().tolist() == [
            number if number % 2 else -1 for number in range(2000)
        ]
        branch = max(server.client.keys("*:texts:*.*"), key=server.client.hlen)
        server.client.delete(branch)
        with lost():
            second.find(keys)
        first.restore(path)
        assert contents(second) == rows
        second.clear()
        pages = server.client.keys("*:texts:*")
        assert not any(field[:1] in b"ti" for key in pages for field in server.client.hkeys(key))
        first.upsert(keys[:1], [[5.0]])
        assert contents(second) == {keys[0]: [5]}
