"""What other jobs see while a table in Redis is restored, and after Redis has lost some of it."""

import contextlib
import threading

import numpy as np
import pytest
import tensorflow as tf
from harness import redis_proxy, redis_servers

from tfra_compat.explicit import Table

KEYS = pytest.mark.parametrize("key_dtype", [tf.int64, tf.string], ids=["int", "text"])
OLD, NEW = range(40), range(20, 60)


def table_in(storage, key_dtype=tf.int64, shards=1, initial=(-1.0, -2.0)):
    table = Table("t", 2, key_dtype, tf.float32, initial, ["/cpu:0"] * shards, storage)
    table.add_slot("count")
    return table


def keys_for(table, numbers):
    return np.array(numbers).astype(bytes if table.key_dtype == tf.string else np.int64)


def fill(table, numbers, value):
    for slot in (None, "count"):
        table.upsert(keys_for(table, numbers), np.full([len(numbers), 2], value, np.float32), slot)
    return table


def seen(table, slot=None):
    rows, exists = table.find_with_exists(keys_for(table, range(70)), slot)
    return rows.numpy().tolist(), exists.numpy().tolist()


def save(table, folder):
    return tf.train.Checkpoint(table=table).write(str(folder / "model"))


def resume(table, path):
    tf.train.Checkpoint(table=table).read(path)
    return table


def lost(message):
    return pytest.raises(tf.errors.DataLossError, match=message)


@contextlib.contextmanager
def watched_by(server, namespace, watch, **settings):
    """A URL. `watch` sees each request before Redis does, and drops it by returning False."""
    with redis_proxy.proxy(server, lambda: (watch, lambda _: True)) as port:
        yield redis_servers.url("redis", [port], namespace=namespace, **settings)


@KEYS
def test_a_reader_sees_all_the_old_rows_or_all_the_new(server, tmp_path, key_dtype):
    reader = fill(table_in(server.url(namespace=tmp_path.name), key_dtype), OLD, 1)
    saved = fill(table_in("memory", key_dtype, 3), NEW, 2)
    old, new = ((seen(each), seen(each, "count")) for each in (reader, saved))
    views = []

    def look(_):
        views.append((seen(reader), seen(reader, "count")))
        return True

    with watched_by(server, tmp_path.name, look, mode="replace") as url:
        # The initial row stays that of the job that made the table.
        resume(table_in(url, key_dtype, initial=(5.0, 6.0)), save(saved, tmp_path))
    assert views == [old] * views.count(old) + [new] * views.count(new)
    assert old in views and new in views
    assert reader.size() == len(NEW)


@KEYS
@pytest.mark.parametrize("request_number", [0, 1, 2])
def test_a_restore_in_the_middle_of_a_lookup(server, tmp_path, key_dtype, request_number):
    writer = fill(table_in(server.url(namespace=tmp_path.name), key_dtype), OLD, 1)
    saved = fill(table_in("memory", key_dtype), NEW, 2)
    path, allowed, actions = saved.save(str(tmp_path / "t")), [seen(writer), seen(saved)], []

    def interfere(_):
        if actions:
            actions.pop()()
        return True

    with watched_by(server, tmp_path.name, interfere) as url:
        reader = table_in(url, key_dtype)
        seen(reader)
        actions += [lambda: writer.restore(path)] + [lambda: None] * request_number
        assert seen(reader) in allowed


def test_no_shard_shows_its_new_rows_before_all_have_them(server, tmp_path):
    url = server.url(namespace=tmp_path.name, timeout_ms=1000)
    reader, saved = fill(table_in(url, shards=2), OLD, 1), fill(table_in("memory"), NEW, 2)
    path, old, views = save(saved, tmp_path), seen(reader), []

    # The job dies when it is about to switch its second shard.
    def look(request):
        if b"\r\nlive\r\n" in request and b":t:1\r\n" in request:
            views.append("dead")
        elif b"MULTI" in request:
            views.append(seen(reader))
        return "dead" not in views

    with (
        watched_by(server, tmp_path.name, look, mode="replace", timeout_ms=1000) as dying,
        pytest.raises(tf.errors.DeadlineExceededError),
    ):
        resume(table_in(dying, shards=2), path)
    assert views[0] == old and all(view in (old, "dead") for view in views)
    for attempt in (lambda: seen(reader), lambda: resume(reader, path)):
        with lost("only part of a checkpoint"):
            attempt()
    reader.clear()
    assert seen(resume(reader, path)) == seen(saved)


def test_a_restore_that_fails_changes_nothing(tmp_path):
    saved = Table("t", 64)
    saved.upsert(np.arange(60_000), np.ones([60_000, 64], np.float32))
    path = save(saved, tmp_path)
    with redis_servers.standalone() as server:
        live = Table("t", 64, storage=server.url(mode="replace"))
        live.upsert([-1], np.ones([1, 64], np.float32))
        keys = set(server.client.keys())
        server.client.config_set("maxmemory", "16mb")
        with pytest.raises(tf.errors.ResourceExhaustedError):
            resume(live, path)
        assert set(server.client.keys()) == keys
        assert live.export()[0].numpy().tolist() == [-1]


def test_of_two_jobs_that_resume_at_once_only_one_loads(server, tmp_path):
    path, once = save(fill(table_in("memory"), NEW, 2), tmp_path), threading.Lock()
    first = table_in(server.url(namespace=tmp_path.name))

    def overtake(request):
        if b"HSETNX" in request and once.acquire(blocking=False):
            fill(resume(first, path), OLD, 3)
        return True

    with watched_by(server, tmp_path.name, overtake) as url:
        second = resume(table_in(url), path)
        assert once.locked()
        assert seen(second) == seen(fill(fill(table_in("memory"), NEW, 2), OLD, 3))


@KEYS
@pytest.mark.parametrize("mend", ["clear", "replace"])
def test_rows_older_than_the_checkpoint_are_not_resumed_from(
    server, url, tmp_path, key_dtype, mend
):
    table = fill(table_in(url(), key_dtype, 2), OLD, 1)
    with server.forgetting():
        path, rows = save(fill(table, NEW, 2), tmp_path), seen(table)
    restarted = table_in(url(), key_dtype, 2)
    with lost("lacks updates that this checkpoint has"):
        resume(restarted, path)
    for attempt in (lambda: save(table, tmp_path), table.export):
        with lost("lost updates that it had confirmed"):
            attempt()
    if mend == "clear":
        restarted.clear()
    else:
        resume(table_in(url(mode="replace"), key_dtype, 2), path)
    assert seen(resume(restarted, path)) == rows == seen(table)
    save(fill(table, range(99), 3), tmp_path)


@KEYS
def test_after_a_flush(server, url, tmp_path, key_dtype):
    table = fill(table_in(url(), key_dtype), OLD, 1)
    path, rows = save(table, tmp_path), seen(table)
    server.client.flushall()
    with lost("no longer has the rows"):
        save(table, tmp_path)
    assert seen(resume(table, path)) == rows
    # A worker that writes first must not make an empty table pass for the old one.
    server.client.flushall()
    restarted = fill(table_in(url(), key_dtype), [0], 3)
    with lost("lacks updates that this checkpoint has"):
        resume(restarted, path)


def test_only_the_strings_go_back(server, tmp_path):
    """As when they are on another node of a cluster than their rows."""
    table = fill(table_in(server.url(namespace=tmp_path.name), tf.string), OLD, 1)
    pages = {key: server.client.dump(key) for key in server.client.keys(f"*{tmp_path.name}*texts*")}
    path, rows = fill(table, NEW, 2).save(str(tmp_path / "t")), seen(table)
    for key, page in pages.items():
        server.client.restore(key, 0, page, replace=True)
    for attempt in (lambda: save(table, tmp_path), lambda: seen(table)):
        with lost("lost updates that it had confirmed"):
            attempt()
    table.restore(path)
    assert seen(table) == rows
    server.client.delete(*pages)
    table.restore(path)
    assert seen(table) == rows
