"""The read-only user of the manual can do all that a reader does, and can write nothing."""

import contextlib
import shlex

import pytest
import tensorflow.compat.v1 as tf
from harness import redis_servers
from harness.redis_jobs import Job
from manual import pages
from numpy.testing import assert_array_equal
from redis_storage.test_export import load
from tensorflow.python.eager import context

from tfra_compat import storage_location
from tfra_compat.cli import redis_summary
from tfra_compat.explicit import Table

IDS = [*range(30), *range(10**12, 10**12 + 200)]


def create_reader(node):
    """Returns the login."""
    [block] = [each for each in pages.blocks("redis.md") if "ACL SETUSER reader" in each.text]
    words = shlex.split(block.text.replace("\\\n", " "))
    assert words[:3] == ["redis-cli", "-p", "6379"]
    node.client.execute_command(*words[3:])
    [password] = [word[1:] for word in words if word.startswith(">")]
    return f"reader:{password}"


@contextlib.contextmanager
def readers(url, nodes, folder):
    """Gives a function that trains a step, and checks that each kind of reader sees it."""
    [login] = set(map(create_reader, nodes))
    read_only = url(login=login, mode="read")
    location = storage_location.parse(read_only)
    with Job(url(), None) as trainer, Job(read_only, None) as reader:
        checkpoint = trainer.initialize().train(IDS).save(folder / "model")
        with context.eager_mode():
            Table("words", 1, tf.string, storage=url()).upsert([b"a"], [[1.0]])
        exports = []

        def check():
            rows = trainer.train(IDS).find(IDS)
            assert_array_equal(reader.initialize().restore(checkpoint).find(IDS), rows)
            assert reader.contents() == trainer.contents()
            reader.export(export := folder / f"export-{len(exports)}")
            exports.append(load(export))
            for serve in exports:
                assert_array_equal(serve(IDS), rows)
            with context.eager_mode():
                words = Table("words", 1, tf.string, storage=read_only)
                assert words.find([b"a"]).numpy().tolist() == [[1]]
                assert words.export()[0].numpy().tolist() == [b"a"]
            redis_summary.ping(location)
            assert [table.rows for table in redis_summary.summarize(location)] == [len(IDS), 1]

        yield check


def test_standalone(server, tmp_path):
    def url(**settings):
        return server.url(database=2, **settings)

    with readers(url, [server], tmp_path) as check:
        check()


def test_sentinel(server, tmp_path):
    with redis_servers.sentinel_of(server.port) as sentinel:
        group = redis_servers.Watched(sentinel.start(), server, [])
        with readers(group.url, [server], tmp_path) as check:
            check()


def test_a_cluster_while_and_after_slots_move(tmp_path):
    with (
        redis_servers.cluster(2) as cluster,
        readers(cluster.url, cluster.nodes, tmp_path) as check,
    ):
        check()
        holders = {key: node for node in cluster.nodes for key in node.client.keys("*:table:0*")}
        head = min(holders, key=len)
        page = max(holders, key=lambda key: holders[key].client.hlen(key) * (key.count(b":") > 4))

        def move(key, midway):
            [target] = set(cluster.nodes) - {holders[key]}
            cluster.move_slot(key, holders[key], target, midway)

        move(head, lambda: move(page, check))
        check()


def test_it_cannot_write(server):
    user, password = create_reader(server).split(":")
    writes = {*server.client.acl_cat("write"), *server.client.acl_cat("scripting")}
    rules = server.client.acl_getuser(user)
    allowed = {rule[1:] for rule in rules["commands"] if rule.startswith("+")}
    assert "hset" in writes and "hmget" in allowed and allowed.isdisjoint(writes)
    assert not [rule for rule in rules["categories"] if rule.startswith("+")]
    with (
        Job(server.url(login=f"{user}:{password}", namespace="new"), None) as job,
        pytest.raises(tf.errors.PermissionDeniedError, match="NOPERM"),
    ):
        job.initialize()
    assert not server.client.keys("tfra_compat:new:*")
