"""Puts what Bazel built to work. `make test-bazel` runs this."""

import json
import struct
import subprocess

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_decisions,
    assert_matches_stock,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
    redis_servers,
    train,
)
from harness.exports import simple_save
from numpy.testing import assert_array_equal
from with_bazel_ops import BUILT

from tfra_compat import TableOptions, native
from tfra_compat import dynamic_embedding as de

WORDS = [b"word %d" % number for number in range(50)]


@pytest.fixture(scope="module")
def server():
    with redis_servers.standalone() as running:
        yield running


def serve(program, export):
    """The rows of WORDS, from a program that loads no library of ops and has no Python in it."""
    request = b"".join(struct.pack("I", len(word)) + word for word in WORDS)
    # Under a name in another folder, so that it does not find the _redis.so that lies beside it.
    command = [export / program, export, "words", "rows"]
    answer = subprocess.run(command, executable=BUILT / program, input=request, capture_output=True)
    if answer.returncode:
        raise RuntimeError(answer.stderr.decode())
    return np.frombuffer(answer.stdout, np.float32).reshape(len(WORDS), DIM)


def test_training_matches_stock():
    def model(batch):
        return train(tf.nn.embedding_lookup(make_table(), batch.ids()))

    assert native.LIBRARY.parent == BUILT
    assert_matches_stock(model, dynamic=["table"])


def export_explicit_table(folder, kv_creator=None):
    expected = np.arange(len(WORDS) * DIM, dtype=np.float32).reshape(-1, DIM)
    with fresh_graph():
        table = de.Variable(key_dtype=tf.string, dim=DIM, kv_creator=kv_creator)
        words = tf.placeholder(tf.string, [None], name="words")
        rows = tf.identity(table.lookup(words), name="rows")
        with initialized_session() as session:
            session.run(table.upsert(WORDS, expected))
            simple_save(session, folder, {"words": words}, {"rows": rows})
    return expected


def test_a_server_that_links_the_ops_restores_an_explicit_table(tmp_path):
    expected = export_explicit_table(tmp_path / "export")
    assert_array_equal(serve("serve_with_ops", tmp_path / "export"), expected)
    with pytest.raises(RuntimeError, match="Op type not registered 'TfraCompat"):
        serve("serve", tmp_path / "export")


def test_a_server_that_links_redis_opens_an_explicit_table_there(server, tmp_path, monkeypatch):
    monkeypatch.delenv("TFRA_REDIS_CONFIG_PATH", raising=False)
    address = {"redis_host_ip": ["127.0.0.1"], "redis_host_port": [server.port]}
    config = tmp_path / "redis.json"
    config.write_text(json.dumps({"redis_connection_mode": 2, **address}))
    creator = de.RedisTableCreator(de.RedisTableConfig(str(config)))
    expected = export_explicit_table(tmp_path / "export", creator)
    assert_array_equal(serve("serve_with_redis", tmp_path / "export"), expected)


def test_a_server_that_links_redis_reads_live_rows(server, tmp_path):
    export = tmp_path / "export"
    with fresh_graph({"tables": {"table": TableOptions(storage=server.url())}}):
        words = tf.placeholder(tf.string, [None], name="words")
        ids = tf.strings.to_hash_bucket_fast(words, 1000)
        rows = tf.identity(tf.nn.embedding_lookup(make_table(shape=[1000, DIM]), ids), name="rows")
        step = minimize(loss_of(rows))
        with initialized_session() as session:
            assert_decisions(collision_free=["table"])
            simple_save(session, export, {"words": words}, {"rows": rows})
            session.run(step, {words: WORDS[:30]})
            expected = session.run(rows, {words: WORDS})
    assert_array_equal(serve("serve_with_redis", export), expected)
    with pytest.raises(RuntimeError, match="without Redis storage"):
        serve("serve_with_ops", export)
