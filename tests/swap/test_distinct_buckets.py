"""A model that de-duplicates its buckets predicts after the swap what it did before."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    train,
)
from harness.graphs import without_graph_rewrites

import tfra_compat

BUCKETS = 5
WORDS = list("abcdefghijab")


class Distinct:
    def __init__(self, parts):
        words = tf.placeholder_with_default(WORDS, [None])
        self.ids, self.positions = tf.unique(tf.strings.to_hash_bucket_fast(words, BUCKETS))
        self.table = make_table(shape=[BUCKETS, DIM], parts=parts)
        self.rows = tf.nn.embedding_lookup(self.table, self.ids)

    def back(self, values):
        return tf.gather(values, self.positions)

    def counts(self):
        ones = tf.ones_like(self.positions, tf.float32)
        return tf.unsorted_segment_sum(ones, self.positions, tf.size(self.ids))


def matrix():
    return distinct_rows(DIM, DIM)


def summarised(value):
    tf.summary.scalar("value", value)
    return value


DEPENDENT = {
    "sum": lambda d: tf.reduce_sum(d.rows),
    "mean of each column": lambda d: tf.reduce_mean(d.rows, 0),
    "mean by a negative axis": lambda d: tf.reduce_mean(d.rows, -2),
    "the rows themselves": lambda d: d.rows,
    "divided by their number": lambda d: d.back(d.rows) / tf.cast(tf.size(d.ids), tf.float32),
    "divided by their shape": lambda d: d.back(d.rows) / tf.to_float(tf.shape(d.rows)[0]),
    "weighted by counts": lambda d: d.back(d.rows * d.counts()[:, None]),
    "attention among them": lambda d: d.back(tf.nn.softmax(d.rows, 0)),
    "centred": lambda d: d.back(d.rows - tf.reduce_mean(d.rows, 0)),
    "gram matrix": lambda d: d.back(d.rows) @ tf.matmul(d.rows, d.rows, transpose_a=True),
    "running sum": lambda d: d.back(tf.cumsum(d.rows)),
    "reversed": lambda d: d.back(d.rows[::-1]),
    "the last": lambda d: d.rows[-1],
    "positions as a feature": lambda d: d.back(d.rows) * tf.to_float(d.positions)[:, None],
    "shifted positions": lambda d: tf.gather(d.rows, tf.maximum(d.positions - 1, 0)),
    "penalty beside the examples": lambda d: d.back(d.rows) + tf.nn.l2_loss(d.rows),
    "every other one": lambda d: tf.reduce_sum(d.rows[::2]) + d.back(d.rows),
    "ones for each": lambda d: d.back(d.rows) * tf.reduce_sum(tf.fill(tf.shape(d.rows), 1.0)),
    "summarised and added": lambda d: d.back(d.rows) + summarised(tf.reduce_sum(d.rows)),
    "in a function": lambda d: tf.function(tf.reduce_sum, autograph=False)(d.rows),
}
BY_EXAMPLE = {
    "handed back": lambda d: d.back(d.rows),
    "scaled": lambda d: d.back(tf.tanh(d.rows) * 2 + np.float32([1, 2, 3, 4])),
    "through a layer": lambda d: d.back(tf.nn.relu(d.rows @ matrix())),
    "normalised": lambda d: d.back(tf.nn.l2_normalize(d.rows, -1)),
    "clipped": lambda d: d.back(tf.clip_by_norm(d.rows, 0.5, [1])),
    "some columns": lambda d: d.back(d.rows[:, :2] * tf.split(d.rows, 2, 1)[1]),
    "summarised": lambda d: [summarised(tf.reduce_sum(d.rows)), d.back(d.rows)][1],
    "reshaped positions": lambda d: tf.gather(d.rows, tf.reshape(d.positions, [-1, 2])),
    "by segments": lambda d: tf.sparse.segment_mean(d.rows, d.positions, np.arange(12) // 4),
}


def assert_predicts_as_before(use, parts, folder):
    """Returns the table's record."""

    def predict(start):
        output = use(Distinct(parts))
        train(output)
        with tf.Session(config=without_graph_rewrites()) as session:
            start(session, tf.train.Saver())
            return session.run(output), tfra_compat.explain()

    def save(session, saver):
        session.run(tf.global_variables_initializer())
        saver.save(session, f"{folder}/static", write_meta_graph=False)

    with fresh_graph():
        expected, _ = predict(save)
    with fresh_graph({}):
        actual, [record] = predict(
            lambda session, saver: saver.restore(session, f"{folder}/static")
        )
    assert_close(actual, expected)
    assert record.dynamic
    return record


@pytest.mark.parametrize(("number", "name"), enumerate(DEPENDENT))
def test_a_result_that_depends_on_the_distinct_buckets_keeps_them(number, name, tmp_path):
    record = assert_predicts_as_before(DEPENDENT[name], [None, 2][number % 2], tmp_path)
    assert not record.collision_free
    assert "depends on which ids" in record.reason


@pytest.mark.parametrize(("number", "name"), enumerate(BY_EXAMPLE))
def test_rows_that_go_back_to_their_examples_lose_their_buckets(number, name, tmp_path):
    record = assert_predicts_as_before(BY_EXAMPLE[name], [2, None][number % 2], tmp_path)
    assert record.collision_free, record.reason


@pytest.mark.parametrize("parts", [None, 2])
def test_a_sparse_lookup_with_a_max_norm_loses_its_buckets(parts):
    with fresh_graph({}):
        words = tf.sparse_placeholder(tf.string, [None, None])
        ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, BUCKETS))
        table = make_table(shape=[BUCKETS, DIM], parts=parts)
        train(tf.nn.safe_embedding_lookup_sparse(table, ids, max_norm=1.0))
        assert_decisions(collision_free=["table"])


def test_what_describes_the_distinct_ids_is_refused_once_the_buckets_are_gone():
    with fresh_graph({}):
        distinct = Distinct(None)
        output = distinct.back(distinct.rows)
        with initialized_session() as session:
            assert_decisions(collision_free=["table"])
            for tensor in (distinct.rows, distinct.positions):
                with pytest.raises(ValueError, match=r"cannot be fetched.*keep_buckets=True"):
                    session.run(tensor)
            with pytest.raises(tf.errors.OpError, match="depends on which ids"):
                session.run(tf.reduce_sum(distinct.rows))
            assert session.run(output).shape == (len(WORDS), DIM)


@pytest.mark.parametrize("route", ["saver", "warm start"])
def test_a_checkpoint_without_buckets_outranks_the_default(route, tmp_path):
    def build():
        total = tf.reduce_sum(Distinct(2).rows)
        return total, train(total), tf.train.Saver()

    with fresh_graph({"keep_buckets": False}):
        total, step, saver = build()
        with initialized_session() as session:
            session.run(step)
            expected, path = session.run(total), saver.save(session, f"{tmp_path}/wide")
    with fresh_graph({}):
        total, step, saver = build()
        if route == "warm start":
            tf.train.warm_start(path)
        with initialized_session() if route == "warm start" else tf.Session() as session:
            if route == "saver":
                saver.restore(session, path)
            assert_decisions(collision_free=["table"])
            assert_close(session.run(tf.identity(total)), expected)
