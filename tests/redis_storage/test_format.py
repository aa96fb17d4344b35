"""What the first format put in Redis still reads, and trains on, as a table in memory does."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    ROWS,
    assert_close,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
)
from numpy.testing import assert_array_equal
from redis_storage.data import make_fixture as stored
from tensorflow.python.eager import context

from tfra_compat import TableOptions

IDS = [*range(31), 10**12, 10**12 + 1]


@pytest.fixture
def stored_url(server):
    server.client.flushall()
    for key, fields in json.loads(stored.HASHES.read_text()).items():
        server.client.hset(
            key, mapping={bytes.fromhex(f): bytes.fromhex(fields[f]) for f in fields}
        )
    return server.url(namespace=stored.NAMESPACE, mode="share")


@pytest.mark.parametrize("name", stored.SWAPPED)
def test_a_swapped_table(stored_url, name):
    with stored.job(name, "memory") as expected, stored.job(name, stored_url, initial=7) as job:
        # That release started an id beyond the rows from the row of `id mod rows`.
        beyond = IDS[-2:]
        start = expected.initialize().find([each % 30 for each in beyond])
        expected.upsert(beyond, start).train().train([1, 4, 10**12 + 1])
        # Redis has only the table, so Adam's powers start again.
        for variable in expected.graph.get_collection("variables"):
            if variable.shape.rank == 0:
                expected.session.run(variable.initializer)
        assert job.initialize().contents().keys() == expected.contents().keys()
        assert_close(job.find(IDS), expected.find(IDS))
        assert_close(job.train([1, 2, 9]).find(IDS), expected.train([1, 2, 9]).find(IDS))


def test_string_keys(stored_url):
    with context.eager_mode():
        table = stored.words(stored_url)
        assert dict(zip(*(each.numpy().tolist() for each in table.export()))) == stored.WORDS
        assert table.find([*stored.WORDS, b"new"]).numpy().tolist() == [
            *stored.WORDS.values(),
            [9, 9],
        ]
        assert table.find([b"shoe", b""], "count").numpy().tolist() == [[1.5, 1.5], [0.5, 0.5]]


def test_it_is_saved_and_restored_whole(stored_url, tmp_path):
    with (
        stored.job("adopted", stored_url, initial=7) as job,
        stored.job("adopted", "memory", initial=7) as copy,
    ):
        copy.restore(checkpoint := job.initialize().save(tmp_path / "model"))
        assert_array_equal(copy.train().find(IDS), job.restore(checkpoint).train().find(IDS))
    with context.eager_mode():
        table = stored.words(stored_url)
        path = table.save(str(tmp_path / "words"))
        table.upsert([b"new", b"shoe"], [[0, 0], [0, 0]])
        table.restore(path)
        assert dict(zip(*(each.numpy().tolist() for each in table.export()))) == stored.WORDS
        assert table.find([b"new", b"shoe"], "count").numpy().tolist() == [[0.5] * 2, [1.5] * 2]
        assert table.find([b"new"]).numpy().tolist() == [[9, 9]]


def test_it_grows_in_place_and_then_shuts_its_first_readers_out(server, stored_url, monkeypatch):
    def heads(name):
        keys = server.client.keys(f"*:{name}:?")
        return {server.client.hget(key, "format") for key in keys}

    many = range(100, 400)
    with stored.job("pooled", stored_url) as job, context.eager_mode():
        words = stored.words(stored_url)
        before = job.initialize().contents()
        job.upsert([99], np.ones([1, 4]))
        words.upsert([b"new"], [[0, 1]])
        assert heads("pooled") == heads("words") == {b"1"}
        monkeypatch.setenv("TFRA_COMPAT_TEST_PAGE_BYTES", "400")
        job.upsert(many, np.ones([300, 4]))
        assert job.contents() == {**before, **{key: [1] * 4 for key in [99, *many]}}
        words.upsert([b"%d" % number for number in many], np.ones([300, 2]))
        assert words.find(list(stored.WORDS)).numpy().tolist() == list(stored.WORDS.values())
        assert len(words.export()[0]) == len(stored.WORDS) + 301
    # The first release checks the format, and takes a page without these fields for a lost one.
    assert heads("pooled") == heads("words") == {b"2"}
    hashes = [server.client.hgetall(key) for key in server.client.keys("*")]
    for full, present in [(b"below", b"version"), (b"full", b"ready")]:
        assert {present in fields for fields in hashes if full in fields} == {False}


def test_a_return_to_it_is_noticed(server, stored_url, tmp_path):
    with stored.job("adopted", stored_url) as job:
        with server.forgetting():
            job.initialize().train()
        with pytest.raises(tf.errors.DataLossError, match="lost updates"):
            job.save(tmp_path / "model")


def test_rows_that_are_there_by_bucket_are_read_with_keep_buckets_false(url):
    storage, words = url(mode="share"), [str(each) for each in range(20)]

    def rows_after(steps, keep_buckets):
        tables = {"": TableOptions(storage=storage, keep_buckets=keep_buckets)}
        with fresh_graph({"tables": tables}):
            ids = tf.strings.to_hash_bucket_fast(words, ROWS - 1) + 1
            rows = tf.nn.embedding_lookup(make_table(), ids)
            step = minimize(loss_of(rows))
            with initialized_session() as session:
                for _ in range(steps):
                    session.run(step)
                return session.run(rows)

    # The first format's writer kept the buckets of this form under any option.
    assert_array_equal(rows_after(1, keep_buckets=True), rows_after(0, keep_buckets=False))
