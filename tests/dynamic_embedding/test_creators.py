"""Tables in Redis, and tables of limited size."""

import json

import numpy as np
import pytest
import tensorflow as tf
from dynamic_embedding.ported import programs
from harness import assert_close, redis_servers

from tfra_compat import dynamic_embedding as de

KEYS, ROWS, DIM = programs.KEYS, programs.ROWS, programs.DIM


@pytest.fixture(scope="module")
def server():
    with redis_servers.standalone() as running:
        yield running


@pytest.fixture
def creator(server, tmp_path, monkeypatch):
    monkeypatch.delenv("TFRA_REDIS_CONFIG_PATH", raising=False)
    server.client.flushall()

    def creator(tag, **others):
        path = tmp_path / f"{tag}.json"
        settings = {"redis_connection_mode": 2, "model_tag_runtime": tag, "model_tag_import": tag}
        address = {"redis_host_ip": ["127.0.0.1"], "redis_host_port": [server.port]}
        path.write_text(json.dumps({**settings, **address, **others}))
        return de.RedisTableCreator(de.RedisTableConfig(str(path)))

    return creator


def trained(keys, kv_creator):
    table = de.Variable(
        keys.dtype,
        dim=DIM,
        initializer=0.5,
        kv_creator=kv_creator,
        restrict_policy=de.FrequencyRestrictPolicy,
    )
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.Adam(0.1))
    for count in range(2, 8):
        ids = tf.concat([keys[:count], keys[:1]], 0)
        optimizer.minimize(
            lambda ids=ids: tf.reduce_sum(tf.sin(de.embedding_lookup_unique(table, ids))),
            lambda: list(table.trainable_store.values()),
        )
    table.restrict(4)
    return table


@pytest.mark.parametrize("keys", [tf.constant(KEYS), programs.words(KEYS)], ids=["int64", "string"])
def test_redis_trains_as_memory_does_and_is_shared_by_tag(creator, keys):
    expected = programs.in_order(trained(keys, None).export())
    assert len(expected[0]) == 4
    trained(keys, creator("one"))
    same, other = (
        de.Variable(keys.dtype, dim=DIM, initializer=0.5, kv_creator=creator(tag))
        for tag in ("one", "two")
    )
    assert_close(programs.in_order(same.export()), expected)
    assert other.size() == 0


@pytest.mark.parametrize(("strategy", "kept"), [("LRU", [2, 3]), ("LFU", [1, 3])])
def test_hkv_evicts_beyond_its_capacity(strategy, kept):
    config = de.HkvHashTableConfig(max_capacity=2, evict_strategy=de.HkvEvictStrategy[strategy])
    table = de.Variable(kv_creator=de.HkvHashTableCreator(config))
    for key in (1, 1, 1, 2, 3):
        table.upsert([key], [[1.0]])
    assert np.sort(table.export()[0]).tolist() == kept


def test_a_cluster_config_trains_and_notices_tfras_rows_on_any_node(creator):
    with redis_servers.cluster() as cluster:
        settings = {"redis_connection_mode": 0, "redis_host_port": [cluster.nodes[0].port]}
        expected = programs.in_order(trained(tf.constant(KEYS), None).export())
        table = trained(tf.constant(KEYS), creator("new", **settings))
        assert_close(programs.in_order(table.export()), expected)
        # These tags lie in the first, the second and the last third of the slots.
        for node, slot_tag in zip(cluster.nodes, "bca"):
            node.client.hset(f"old:left_{slot_tag}{{{slot_tag}}}", "key", "row")
            with pytest.raises(tf.errors.FailedPreconditionError, match="TFRA has rows"):
                de.Variable(name=f"left/{slot_tag}", kv_creator=creator("old", **settings)).size()
