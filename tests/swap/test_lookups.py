"""Every way to read rows of a table."""

import collections

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_decisions,
    assert_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    train,
    weights_for,
)
from tensorflow.python.ops import embedding_ops

from tfra_compat import versions


def ragged(batch):
    return tf.RaggedTensor.from_sparse(batch.sparse_ids())


def weighted(lookup, table, ids, **arguments):
    return lookup(table, ids, weights_for(ids), **arguments)


def on_worker(table):
    with tf.device("/cpu:0"):
        return tf.identity(table)


LOOKUPS = {
    "plain": lambda table, batch: tf.nn.embedding_lookup(table, batch.ids()),
    "int32_matrix_of_ids": lambda table, batch: tf.nn.embedding_lookup(
        table, batch.ids(shape=[2, 3], dtype=tf.int32), "div"
    ),
    "scalar_id": lambda table, batch: tf.nn.embedding_lookup(table, batch.ids()[0]),
    "constant_ids": lambda table, batch: tf.nn.embedding_lookup(table, [0, ROWS - 1, 7, 0]),
    "max_norm": lambda table, batch: tf.nn.embedding_lookup(table, batch.ids(), max_norm=0.8),
    "tensorflow_2_name": lambda table, batch: tf2.nn.embedding_lookup(table, batch.ids()),
    "private_name": lambda table, batch: embedding_ops.embedding_lookup(table, batch.ids()),
    "ragged": lambda table, batch: tf.nn.embedding_lookup(table, ragged(batch)).flat_values,
    "sparse_sum": lambda table, batch: tf.nn.embedding_lookup_sparse(
        table, batch.sparse_ids(), None, combiner="sum"
    ),
    "sparse_weighted_sqrtn": lambda table, batch: weighted(
        tf.nn.embedding_lookup_sparse, table, batch.sparse_ids(), combiner="sqrtn", max_norm=1.0
    ),
    "sparse_ragged": lambda table, batch: tf.nn.embedding_lookup_sparse(
        table, ragged(batch), None, combiner="mean"
    ),
    "sparse_fast": lambda table, batch: tf.nn.embedding_lookup_sparse(
        table, batch.sparse_ids(), None, combiner="mean", allow_fast_lookup=True
    ),
    "safe_with_empty_rows_and_negative_ids": lambda table, batch: (
        tf.nn.safe_embedding_lookup_sparse(table, batch.sparse_ids(empty_rows=True, lowest=-3))
    ),
    "safe_weighted_with_default_id": lambda table, batch: weighted(
        tf.nn.safe_embedding_lookup_sparse, table, batch.sparse_ids(empty_rows=True), default_id=5
    ),
    "gather": lambda table, batch: tf.gather(table, batch.ids(shape=[2])),
    "identity_then_lookup": lambda table, batch: tf.nn.embedding_lookup(
        on_worker(table), batch.ids()
    ),
}


@pytest.mark.parametrize("parts", [None, 3])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_lookup(lookup, parts):
    if lookup in ("sparse_ragged", "sparse_fast") and not versions.has_sparse_lookup_impl():
        pytest.skip("TensorFlow 2.12 has no such lookup")

    def model(batch):
        return train(LOOKUPS[lookup](make_table(parts=parts), batch))

    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize("lookup", ["plain", "sparse_sum", "gather"])
@pytest.mark.parametrize("parts", [None, 3])
def test_ref_variable(lookup, parts):
    def model(batch):
        return train(LOOKUPS[lookup](make_table(parts=parts), batch))

    assert_matches_stock(model, dynamic=["table"], ref_variables=True)


def test_gradients_of_four_lookups_are_summed_and_applied_once():
    def model(batch):
        table = make_table()
        return train(*(tf.nn.embedding_lookup(table, batch.ids(6)) for _ in range(4)))

    assert_matches_stock(model, dynamic=["table"])


def test_fields_share_a_table_through_offsets():
    def model(batch):
        ids = batch.ids(7, shape=[3]) + tf.constant([0, 7, 14], tf.int64)
        return train(tf.nn.embedding_lookup(make_table(), ids))

    assert_matches_stock(model, dynamic=["table"])


def test_concatenated_hashed_tables():
    def model(batch):
        tables = [make_table("users", [11, DIM], None), make_table("items", [7, DIM], None)]
        users = tf.strings.to_hash_bucket_fast(batch.words(), 11)
        items = tf.strings.to_hash_bucket_fast(batch.words(), 7)
        ids = tf.stack([users, items + 11], axis=1)
        return train(tf.nn.embedding_lookup(tf.concat(tables, 0), ids))

    assert_matches_stock(model, dynamic=["users", "items"], keep_buckets=None)


def test_list_of_partitions():
    def model(batch):
        return train(tf.nn.embedding_lookup(make_table()._get_variable_list(), batch.ids()))

    assert_matches_stock(model, dynamic=["table"])


def test_rows_of_one_table_choose_the_rows_of_another():
    def model(batch):
        codes = tf.nn.embedding_lookup(make_table("codes"), batch.ids())
        return train(codes, tf.nn.embedding_lookup(make_table(), tf.argmax(codes, axis=1)))

    assert_matches_stock(model, dynamic=["codes", "table"])


@pytest.mark.parametrize("strategy", ["mod", "div"])
@pytest.mark.parametrize("sampled_loss", [tf.nn.nce_loss, tf.nn.sampled_softmax_loss])
def test_sampled_loss(sampled_loss, strategy):
    def model(batch):
        inputs = tf.nn.embedding_lookup(make_table(), batch.ids())
        labels = batch.ids(shape=[1])
        losses = sampled_loss(
            make_table("weights"),
            make_table("biases", [ROWS]),
            labels,
            inputs,
            num_sampled=5,
            num_classes=ROWS,
            sampled_values=tf.random.log_uniform_candidate_sampler(labels, 1, 5, True, ROWS, 3),
            partition_strategy=strategy,
        )
        return train(losses)

    assert_matches_stock(model, dynamic=["table", "weights", "biases"])


@pytest.mark.parametrize("parts", [None, 2])
def test_large_results_that_are_kept_do_not_change_when_their_memory_is_reused(parts):
    start = distinct_rows(ROWS, 1024)
    random = np.random.default_rng(0)
    with fresh_graph({}):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(table_of(start, parts=parts), ids, "div")
        train(rows)
        assert_decisions(dynamic=["table"])
        kept = collections.deque(maxlen=3)
        with initialized_session() as session:
            # In megabytes: below the least that is reused, and above the most that is kept.
            for size in [3, 4, 5, 9, 4, 70, 5, 8, 30, 31, 30, 4, 6, 5]:
                batch = random.integers(ROWS, size=size * 256)
                kept.append((batch, session.run(rows, {ids: batch})))
                assert all(np.array_equal(found, start[batch]) for batch, found in kept)
