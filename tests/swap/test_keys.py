"""Ids that a static table has no row for. The oracle is a stock table with a row for each."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    table_of,
    train,
)

import tfra_compat

INT64 = np.iinfo(np.int64)
LARGE = [3, 3 + ROWS, 3 + 5 * ROWS, ROWS, 10**15, INT64.max, 0]
NEGATIVE = [0, -1, -2, ROWS - 1, -ROWS, INT64.min, INT64.min + 1, INT64.max]
NEGATIVE_IDS = {"tables": {"table": tfra_compat.TableOptions(negative_ids=True)}}


def as_sparse(ids):
    """Two ids to an example, and an empty example after each."""
    positions = tf.range(tf.size(ids, out_type=tf.int64))
    return tf.SparseTensor(tf.stack([positions // 2 * 2, positions % 2], 1), ids, [8, 2])


def sparse(table, ids, strategy):
    return tf.nn.embedding_lookup_sparse(table, as_sparse(ids), None, strategy, combiner="sum")


def safe_sparse(table, ids, strategy):
    return tf.nn.safe_embedding_lookup_sparse(table, as_sparse(ids), partition_strategy=strategy)


def assert_each_key_has_a_row(
    keys, folder, lookup=tf.nn.embedding_lookup, parts=4, strategy="mod", **options
):
    keys, rng = np.int64(keys), np.random.default_rng(0)
    batches = rng.integers(len(keys), size=(6, 8))
    batches[0, : len(keys)] = range(len(keys))

    def build(table):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(table, ids, strategy)
        return ids, rows, train(lookup(table, ids, strategy))

    with fresh_graph():
        ids, rows, _ = build(table_of(distinct_rows(ROWS, DIM), parts=parts))
        with initialized_session() as session:
            start = session.run(rows, {ids: keys % ROWS})
        start[keys != keys % ROWS] = 0
    with fresh_graph():
        ids, rows, step = build(table_of(start, parts=None))
        with initialized_session() as session:
            expected = [session.run(step, {ids: batch}) for batch in batches]
            expected.append(session.run(rows, {ids: range(len(keys))}))

    with fresh_graph(options):
        ids, rows, step = build(table_of(distinct_rows(ROWS, DIM), parts=parts))
        saver = tf.train.Saver()
        with initialized_session() as session:
            actual = [session.run(step, {ids: keys[batch]}) for batch in batches[:3]]
            path = saver.save(session, f"{folder}/model")
        with tf.Session() as session:
            saver.restore(session, path)
            actual += [session.run(step, {ids: keys[batch]}) for batch in batches[3:]]
            actual.append(session.run(rows, {ids: keys}))
        assert_decisions(dynamic=["table"])
    assert_close(actual, expected)


@pytest.mark.parametrize(("parts", "strategy"), [(None, "mod"), (4, "mod"), (4, "div")])
def test_ids_beyond_the_declared_rows(parts, strategy, tmp_path):
    assert_each_key_has_a_row(LARGE, tmp_path, parts=parts, strategy=strategy)


@pytest.mark.parametrize(("parts", "strategy"), [(None, "mod"), (4, "mod"), (4, "div")])
def test_negative_ids_on_request(parts, strategy, tmp_path):
    assert_each_key_has_a_row(NEGATIVE, tmp_path, parts=parts, strategy=strategy, **NEGATIVE_IDS)


@pytest.mark.parametrize("lookup", [sparse, safe_sparse])
def test_negative_ids_in_sparse_lookups(lookup, tmp_path):
    assert_each_key_has_a_row(NEGATIVE, tmp_path, lookup, **NEGATIVE_IDS)


def test_a_large_id_of_a_pretrained_table_starts_from_zeros():
    tfra_compat.install()
    start, ids = distinct_rows(ROWS, DIM), tf.placeholder(tf.int32, [None])
    rows = tf.nn.embedding_lookup(table_of(start), ids, "div")
    step = tf.train.GradientDescentOptimizer(1.0).minimize(tf.reduce_sum(rows))
    with initialized_session() as session:
        session.run(step, {ids: [5 + ROWS]})
        found = session.run(rows, {ids: [5, 5 + ROWS, 5 + 2 * ROWS]})
    assert_close(found, np.stack([start[5], np.full(DIM, -1, np.float32), 0 * start[5]]))


@pytest.mark.parametrize(
    "whole_table",
    [
        table_of,
        lambda rows: tf.concat([table_of(rows[:9], "a", None), table_of(rows[9:], "b", None)], 0),
    ],
    ids=["partitioned", "concatenated"],
)
@pytest.mark.parametrize("bad_id", [ROWS, -1])
def test_gather_over_several_variables_keeps_its_range_check(whole_table, bad_id):
    tfra_compat.install()
    start, ids = distinct_rows(ROWS, DIM), tf.placeholder(tf.int64, [None])
    rows = tf.gather(whole_table(start), ids)
    assert {record.dynamic for record in tfra_compat.explain()} == {True}
    with initialized_session() as session:
        assert_close(session.run(rows, {ids: [ROWS - 1, 0]}), start[[ROWS - 1, 0]])
        with pytest.raises(tf.errors.InvalidArgumentError, match=str(bad_id)):
            session.run(rows, {ids: [0, bad_id]})
