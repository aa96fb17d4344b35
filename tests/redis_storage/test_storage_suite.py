"""The C++ tests of every storage, and those of kernels/redis/tests, on each kind of Redis."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from harness import redis_servers

from tfra_compat import storage_location
from tfra_compat.cli import redis_summary

PROGRAM = Path(__file__).parents[2] / os.environ.get("REDIS_TESTS", "build/table/plain/redis_tests")


@contextlib.contextmanager
def passing(url, *names):
    assert PROGRAM.exists(), "run `make test-programs`, which builds it"
    with subprocess.Popen(
        [PROGRAM, *(names or ["redis/", "Redis"])],
        env={"STORAGE_TEST_SEEDS": "3", **os.environ, "REDIS_TESTS_URL": url},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
            output = process.communicate(timeout=1200)[0]
        finally:
            process.kill()
    assert process.returncode == 0, output


def test_standalone():
    with redis_servers.standalone() as server, passing(server.url(database=3)):
        pass


def test_standalone_with_pages_of_three_rows(monkeypatch):
    monkeypatch.setenv("TFRA_COMPAT_TEST_PAGE_BYTES", "330")
    with redis_servers.standalone() as server:
        with passing(server.url(), "redis/Random", "redis/ScanSees", "RedisJobs"):
            pass
        assert has_full_pages([server])


def has_full_pages(servers):
    return any(
        each.client.hexists(key, "below") for each in servers for key in each.client.keys("*")
    )


def summary_of(url):
    return redis_summary.summarize(storage_location.parse(url))


def errors(servers, code):
    counts = (each.client.info("errorstats").get(f"errorstat_{code}") for each in servers)
    return sum(count["count"] for count in counts if count)


def test_cluster_while_slots_move_and_pages_branch(monkeypatch):
    monkeypatch.setenv("TFRA_COMPAT_TEST_PAGE_BYTES", "8000")
    with redis_servers.cluster() as cluster:
        nodes = cluster.nodes
        with passing(cluster.url()) as process:
            while process.poll() is None:
                for source, target in zip(nodes, [*nodes[1:], nodes[0]]):
                    if key := source.client.randomkey():
                        cluster.move_slot(key, source, target, lambda: time.sleep(0.05))
                    time.sleep(0.1)
        assert errors(nodes, "ASK") > 0 and errors(nodes, "MOVED") > 0 and has_full_pages(nodes)
        assert any(table.rows == 20000 for table in summary_of(cluster.url()))


def test_sentinel_while_the_master_dies():
    with redis_servers.watched() as group:
        # The first of these counts every update, and the master dies in the middle of it.
        with passing(group.url(replicas=1), "redis/ManyThreads") as process:

            def scripts_run():
                stats = group.master.client.info("commandstats")
                return stats.get("cmdstat_evalsha", {"calls": 0})["calls"]

            redis_servers.wait_until(lambda: scripts_run() > 500, "updates are under way")
            group.master.kill()
            assert process.poll() is None
            group.sentinel.client.sentinel_set("rows", "down-after-milliseconds", 200)
            redis_servers.wait_until(lambda: group.master_port() != group.master.port, "failover")
            group.sentinel.client.sentinel_set("rows", "down-after-milliseconds", 60000)
        with passing(group.url()):
            pass
        assert any(table.rows == 20000 for table in summary_of(group.url()))
