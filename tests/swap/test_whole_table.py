"""Reads of a whole table that do not stop it from being swapped."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    InTurn,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    distinct_rows,
    initialized_session,
    make_table,
    table_of,
    train,
)

import tfra_compat


@pytest.mark.parametrize("ref_variables", [False, True])
def test_matmul_that_is_only_evaluated(ref_variables):
    def model(batch):
        table = make_table()
        rows = tf.nn.embedding_lookup(table, batch.ids())
        normalized = tf.nn.l2_normalize(table, axis=1)
        return InTurn(train(rows), tf.matmul(rows, normalized, transpose_b=True))

    assert_matches_stock(model, dynamic=["table"], ref_variables=ref_variables)


def test_shape_size_and_slice():
    def model(batch):
        table = make_table(parts=None)
        step = train(tf.nn.embedding_lookup(table, batch.ids()))
        return InTurn(step, [tf.shape(table), tf.size(table), table[2:5, 1]])

    assert_matches_stock(model, dynamic=["table"])


def test_read_that_feeds_a_summary_and_a_fetch_keeps_its_stock_value():
    def model(batch):
        table = make_table()
        step = train(tf.nn.embedding_lookup(table, batch.ids(3)))
        whole = tf.convert_to_tensor(table)
        return InTurn(step, [whole, tf.summary.histogram("table", whole).op])

    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize("parts", [None, 3])
def test_summaries_describe_the_written_rows(parts):
    tfra_compat.install()
    table = make_table(shape=[100_000, DIM], parts=parts)
    tf.nn.embedding_lookup(table, [1])
    tf.summary.histogram("histogram", table)
    tf.summary.scalar("zeros", tf.nn.zero_fraction(table))
    rows = distinct_rows(4, DIM)
    rows[1, :2] = 0
    write = tfra_compat.table(table).upsert(np.int64([0, 1, 5, 10**12]), rows)

    with initialized_session() as session:
        session.run(write)
        summary = tf.Summary.FromString(session.run(tf.summary.merge_all()))
    assert_decisions(dynamic=["table"])
    values = {value.tag: value for value in summary.value}
    histogram = values["histogram"].histo
    assert (histogram.num, histogram.min, histogram.max) == (rows.size, rows.min(), rows.max())
    assert values["zeros"].simple_value == 2 / rows.size


def test_read_fails_once_it_would_drop_a_key():
    tfra_compat.install()
    table, ids = make_table(parts=None), tf.placeholder(tf.int64, [None])
    step = train(tf.nn.embedding_lookup(table, ids))
    with initialized_session() as session:
        before = session.run(table)
        session.run(step["outputs"], {ids: [ROWS + 1]})
        assert_close(session.run(table), before)
        session.run(step, {ids: [ROWS + 1]})
        with pytest.raises(tf.errors.InvalidArgumentError, match="table"):
            session.run(table)


@pytest.mark.parametrize(
    "lookup",
    [tf.gather, lambda table, ids: tf.nn.embedding_lookup(tf.identity(table), ids)],
    ids=["gather", "identity"],
)
def test_lookup_through_a_whole_table_tensor_reads_only_its_rows(lookup):
    tfra_compat.install()
    table = table_of(distinct_rows(ROWS, DIM))
    rows = lookup(table, [1, 20])
    # From here on, a read of the whole table would fail.
    write = tfra_compat.table(table).upsert(np.int64([ROWS]), distinct_rows(1, DIM))
    with initialized_session() as session:
        session.run(write)
        assert_close(session.run(rows), distinct_rows(ROWS, DIM)[[1, 20]])


@pytest.mark.parametrize("ref_variables", [False, True], ids=["resource", "ref"])
def test_a_whole_read_that_waits_for_an_update_sees_it(ref_variables):
    def model(batch):
        table = make_table(parts=None)
        step = train(tf.nn.embedding_lookup(table, batch.ids()))
        with tf.control_dependencies([step["train"]]):
            return table.read_value(), tf.reduce_sum(table, axis=1)

    assert_matches_stock(model, dynamic=["table"], ref_variables=ref_variables)
