"""Keys that stock TensorFlow has no rows for. The export must answer as the live Session does."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
    table_of,
)
from harness.exports import (
    ServingError,
    answers_of,
    as_arrays,
    assert_identical,
    nodes_of,
    simple_save,
    variables_of,
)

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.serving import index_builder

HUGE = 2_000_000_011
LIMITS = [0, -1, -2, -(2**63), 2**63 - 1]


def serve(folder, keys, rows, trained, requests, **decisions):
    """Trains on some keys and exports. Returns the requests and the live Session's answers."""
    step = minimize(loss_of(rows))
    requests = [{"keys": np.array(each, keys.dtype.as_numpy_dtype)} for each in requests]
    with initialized_session() as session:
        session.run(step, {keys: trained})
        assert_decisions(**decisions)
        simple_save(session, folder, {"keys": keys}, {"rows": rows})
        return requests, answers_of(session, {"keys": keys}, {"rows": rows}, requests)


TABLES = {
    "pool": lambda: make_table(shape=[HUGE, DIM]),
    "pool_of_scalars": lambda: make_table(shape=[HUGE], parts=None),
    "pool_of_matrices": lambda: make_table(shape=[HUGE, 2, 3], dtype=tf.float64),
    "half": lambda: make_table(shape=[HUGE, 3, 3], dtype=tf.float16),
    "bfloat16": lambda: make_table(shape=[HUGE, DIM], dtype=tf.bfloat16),
    "constant": lambda: make_table(shape=[HUGE, DIM], initializer=tf.constant_initializer(0.3)),
    "small": make_table,
    "pretrained": lambda: table_of(distinct_rows(ROWS, DIM)),
}


@pytest.mark.parametrize("name", TABLES)
def test_trained_and_unseen_ids(name, consumer, tmp_path):
    rng = np.random.default_rng(0)
    trained = [*range(5), *rng.integers(2**62, size=200)]
    unseen = [*range(5, 40), HUGE, HUGE + 1, *rng.integers(2**62, size=200)]
    with fresh_graph({}):
        keys = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(TABLES[name](), keys)
        if name == "bfloat16":
            rows = tf.cast(rows, tf.float32)
        asked = [trained, unseen, trained + unseen, []]
        requests, expected = serve(tmp_path, keys, rows, trained, asked, dynamic=["table"])
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)
    assert max(np.prod(shape) for shape in variables_of(tmp_path).values()) <= 2 << 16
    assert not any("Adagrad" in each for each in variables_of(tmp_path))


@pytest.mark.parametrize(("strategy", "max_norm"), [("mod", None), ("mod", 0.9), ("div", 0.9)])
def test_negative_ids_and_the_limits(strategy, max_norm, consumer, tmp_path):
    with fresh_graph({"tables": {"table": TableOptions(negative_ids=True)}}):
        keys = tf.placeholder(tf.int64, [None])
        table = make_table(shape=[HUGE, DIM], parts=4)
        rows = tf.nn.embedding_lookup(table, keys, strategy, max_norm=max_norm)
        asked = [[*LIMITS, -3, 1 - 2**63, 2**63 - 2, -HUGE]]
        requests, expected = serve(tmp_path, keys, rows, LIMITS, asked, dynamic=["table"])
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)


def test_a_safe_lookup_keeps_negative_keys(consumer, tmp_path):
    with fresh_graph({"tables": {"table": TableOptions(negative_ids=True)}}):
        keys = tf.placeholder(tf.int64, [None, 2])
        rows = tf.nn.safe_embedding_lookup_sparse(make_table(), tf.sparse.from_dense(keys))
        asked = [[[-1, 0], [-7, 3]]]
        requests, expected = serve(tmp_path, keys, rows, [[-1, 2]], asked, dynamic=["table"])
    assert expected[0]["rows"].all()
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)


@pytest.mark.parametrize(
    ("read", "bad_id", "message"),
    [
        (tf.nn.embedding_lookup, -ROWS, "table table: an id is negative"),
        (tf.gather, ROWS, r"table table: an id is not in \[0, 23\)"),
    ],
)
def test_an_id_that_training_refuses_is_refused(read, bad_id, message, consumer, tmp_path):
    with fresh_graph({}), as_arrays():
        keys = tf.placeholder(tf.int64, [None])
        serve(tmp_path, keys, read(make_table(), keys), [1], [], dynamic=["table"])
    for route in (consumer.v1_loader, consumer.v2_loader, consumer.frozen):
        with pytest.raises(ServingError, match=message):
            route(tmp_path, [{"keys": [1, bad_id]}])


def hashed(buckets):
    words = tf.placeholder(tf.string, [None])
    ids = tf.strings.to_hash_bucket_fast(words, buckets)
    return words, tf.nn.embedding_lookup(make_table(shape=[buckets, DIM]), ids)


def words_of(numbers):
    return np.array([f"word {number}" for number in numbers])


def test_all_three_levels_through_every_loader(consumer, tmp_path):
    """Buckets are trained first, so that the widened table has some base rows, but not all."""
    words = words_of(range(900))
    for keep_buckets, trained in ((True, words[:600]), (None, words[:300])):
        with fresh_graph({"keep_buckets": keep_buckets}):
            keys, rows = hashed(100_003)
            step, saver = minimize(loss_of(rows)), tf.train.Saver()
            with initialized_session() as session:
                if keep_buckets is None:
                    saver.restore(session, f"{tmp_path}/buckets")
                session.run(step, {keys: trained})
                saver.save(session, f"{tmp_path}/buckets", write_meta_graph=False)
                if keep_buckets is None:
                    assert_decisions(collision_free=["table"])
                    folder, signature = tmp_path / "export", ({"keys": keys}, {"rows": rows})
                    simple_save(session, folder, *signature)
                    requests = [{"keys": each} for each in (words, words[:1], words[::7])]
                    expected = answers_of(session, *signature, requests)
    arrays = {name.rpartition("/")[2] for name in variables_of(folder)}
    assert {"own_entries", "legacy_entries", "pool"} <= arrays
    routes = "v1_loader v2_loader frozen frozen_function threads saved_again saved_model_cli"
    routes += " initialised_first"
    for name in routes.split():
        assert_identical(getattr(consumer, name)(folder, requests), expected)


def test_ids_without_their_modulo(consumer, tmp_path):
    with fresh_graph({"keep_buckets": False}):
        keys = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(make_table(), keys % ROWS)
        asked = [[1, 1 + ROWS, 1 + 2 * ROWS, -5, -6]]
        requests, expected = serve(tmp_path, keys, rows, [1, -5], asked, collision_free=["table"])
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_partitions_that_were_initialised_apart(strategy, consumer, tmp_path):
    def by_part(shape, dtype, partition_info):
        start = partition_info.var_offset[0]
        return tf.random_normal(shape, stddev=1.0 + start) if start else tf.ones(shape)

    with fresh_graph({}):
        keys = tf.placeholder(tf.int64, [None])
        table = make_table(shape=[100_003, DIM], initializer=by_part)
        rows = tf.nn.embedding_lookup(table, keys, strategy)
        asked = [range(0, 300_000, 1001)]
        requests, expected = serve(tmp_path, keys, rows, [0], asked, dynamic=["table"])
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)


def test_an_untrained_table(consumer, tmp_path):
    with fresh_graph({}):
        keys = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(make_table(shape=[HUGE, DIM]), keys)
        requests, expected = serve(tmp_path, keys, rows, [], [[3, 2**40]], dynamic=["table"])
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)


@pytest.mark.parametrize("stride", [1, 7])
def test_an_index_of_several_parts(stride, consumer, tmp_path, monkeypatch):
    """There are 7 parts, so the second stride leaves all but one empty."""
    monkeypatch.setattr(index_builder, "_KEYS_PER_PART", 100)
    with fresh_graph({}):
        keys = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(make_table(shape=[HUGE, DIM]), keys)
        trained, asked = np.arange(700) * stride, [range(6000)]
        requests, expected = serve(tmp_path, keys, rows, trained, asked, dynamic=["table"])
    assert_identical(consumer.v1_loader(tmp_path, requests), expected)


def test_a_table_of_many_chunks(consumer, tmp_path):
    rng = np.random.default_rng(0)
    ids = rng.choice(2**50, 40_000, replace=False)
    values = rng.random((len(ids), 256), np.float32)
    with fresh_graph({}):
        table, keys = make_table(shape=[HUGE, 256]), tf.placeholder(tf.int64, [None])
        rows, fed = tf.nn.embedding_lookup(table, keys), tf.placeholder(tf.float32)
        upsert = tfra_compat.table(table).upsert(keys, fed)
        with initialized_session() as session:
            session.run(upsert, {keys: ids, fed: values})
            assert_decisions(["table"])
            simple_save(session, tmp_path, {"keys": keys}, {"rows": rows})
    assert len(list(tmp_path.glob("variables/*.data-*"))) == 1
    assert not any(node.op.startswith("TfraCompat") for node in nodes_of(tmp_path))
    assert np.array_equal(consumer.v1_loader(tmp_path, [{"keys": ids}])[0]["rows"], values)
