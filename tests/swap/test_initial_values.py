"""Rows that were never written: they look like the static table's, and take no memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    assert_script_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    train,
)

import tfra_compat

SHAPE = (200_000, 8)
SAMPLE = np.arange(0, SHAPE[0], 40)


def from_tensor(value, parts=3):
    return make_table(shape=None, parts=parts, initializer=value)


RANDOM_TABLES = {
    "default_glorot": lambda: make_table(shape=SHAPE, initializer=None),
    "xavier": lambda: make_table(shape=SHAPE, initializer=slim.xavier_initializer()),
    "keras": lambda: make_table(
        "table", SHAPE, None, initializer=tf.keras.initializers.he_normal()
    ),
    "truncated": lambda: make_table(shape=SHAPE, initializer=tf.truncated_normal_initializer(3, 2)),
    "tensor": lambda: from_tensor(tf.random_uniform(SHAPE, -0.5, 1.5), None),
    "partitioned_tensor": lambda: from_tensor(tf.random_uniform(SHAPE, -0.5, 1.5)),
}


@pytest.mark.parametrize("name", RANDOM_TABLES)
def test_random_rows_have_the_static_scale_differ_and_stay_put(name):
    def sample():
        rows = tf.nn.embedding_lookup(RANDOM_TABLES[name](), SAMPLE)
        with initialized_session() as session:
            return session.run(rows), session.run(rows)

    with fresh_graph():
        static, _ = sample()
    tfra_compat.install()
    first, second = sample()
    assert_decisions(dynamic=["table"])

    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first, axis=0)) == len(SAMPLE)
    # Sampling error is about a hundredth of the deviation. A wrong fan-in is off by a multiple.
    quantiles = [0.05, 0.25, 0.5, 0.75, 0.95]
    np.testing.assert_allclose(
        np.quantile(first, quantiles), np.quantile(static, quantiles), atol=static.std() / 10
    )
    correlations = np.corrcoef(first.T) - np.eye(SHAPE[1])
    assert np.abs(correlations).max() < 0.1


FIXED_TABLES = {
    "pretrained": lambda: table_of(distinct_rows(ROWS, DIM)),
    "array_in_an_initializer": lambda: make_table(
        parts=None, initializer=tf.constant_initializer(distinct_rows(ROWS, DIM))
    ),
    "one_row_tiled": lambda: from_tensor(tf.zeros([ROWS, DIM]) + distinct_rows(DIM)),
    "constant": lambda: make_table(initializer=tf.constant_initializer(0.25)),
    "two_halves_of_one_draw": lambda: from_tensor(
        tf.subtract(*tf.split(tf.random_normal([50_000, 2 * DIM], seed=3), 2, axis=1))
    ),
    "padding_row_then_seeded": lambda: from_tensor(
        tf.concat([tf.zeros([1, DIM]), tf.random_normal([50_000, DIM], seed=3)], 0)
    ),
}


@pytest.mark.parametrize("name", FIXED_TABLES)
def test_other_initial_values_are_kept_exactly(name):
    def script():
        step = train(tf.nn.embedding_lookup(FIXED_TABLES[name](), [0, 7, 7, ROWS - 1]))
        session = initialized_session()
        return session, [session.run(step) for _ in range(2)]

    assert_script_matches_stock(script, dynamic=["table"])


def test_reading_inserts_nothing_and_unwritten_rows_survive_a_checkpoint(tmp_path):
    tfra_compat.install()
    table = make_table(shape=SHAPE)
    rows = tf.nn.embedding_lookup(table, SAMPLE)
    size, saver = tfra_compat.table(table).size(), tf.train.Saver()
    with initialized_session() as session:
        before = session.run(rows)
        assert session.run(size) == 0
        path = saver.save(session, str(tmp_path / "model"))
        # A second draw from the initializer, which the checkpoint has to undo.
        session.run(tf.global_variables_initializer())
        assert not np.array_equal(session.run(rows), before)
        saver.restore(session, path)
        np.testing.assert_array_equal(session.run(rows), before)


def test_first_update_starts_from_the_row_that_was_read():
    tfra_compat.install()
    rows = tf.nn.embedding_lookup(make_table(shape=SHAPE), [5, 150_001, 10**12])
    step = tf.train.AdagradOptimizer(0.5, 3.0).minimize(tf.reduce_sum(rows))
    with initialized_session() as session:
        before = session.run(rows)
        session.run(step)
        assert_close(session.run(rows), before - 0.25)


def test_two_billion_declared_rows_train_save_and_resume_in_little_memory(tmp_path):
    script = Path(__file__).with_name("huge_table.py")
    result = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 1.2e9
