"""Exports of tables whose pools have trained."""

import pytest
import tensorflow.compat.v1 as tf
from harness import DIM, assert_close, assert_decisions, initialized_session, loss_of, make_table
from harness.exports import answers_of, simple_save, variables_of

import tfra_compat

ROWS = 30_011


@pytest.mark.parametrize("parts", [1, 2])
def test_rows_their_average_and_the_penalty(parts, consumer, tmp_path):
    tfra_compat.install()
    table, words = make_table(shape=[ROWS, DIM], parts=parts), tf.placeholder(tf.string, [None])
    ids = tf.strings.to_hash_bucket_fast(words, ROWS)
    rows = tf.nn.embedding_lookup(table, ids)
    loss = loss_of(rows) + 0.1 * tf.nn.l2_loss(table)
    averages = tf.train.ExponentialMovingAverage(0.5)
    with tf.control_dependencies([tf.train.AdamOptimizer(0.1).minimize(loss)]):
        step = averages.apply(list(table))
    averaged = tf.nn.embedding_lookup(list(map(averages.average, table)), ids)
    assert_decisions(collision_free=["table"])

    inputs, outputs = {"words": words}, {"rows": rows, "averaged": averaged, "loss": loss}
    requests = [{"words": ["seen", "unseen", "also seen"]}]
    with initialized_session() as session:
        for _ in range(2):
            session.run(step, {words: ["seen", "also seen"]})
        [expected] = answers_of(session, inputs, outputs, requests)
        simple_save(session, tmp_path / "export", inputs, outputs)
    assert (expected["rows"] != expected["averaged"]).all()
    assert_close(consumer.v1_loader(tmp_path / "export", requests), [expected])


def test_a_slot_that_no_signature_reads_is_left_out(tmp_path):
    tfra_compat.install()
    table, ids = make_table(parts=None), tf.placeholder(tf.int64, [None])
    rows = tf.nn.embedding_lookup(table, ids)
    averages = tf.train.ExponentialMovingAverage(0.5)
    averages.apply([table])
    tf.nn.embedding_lookup(averages.average(table), ids)
    with initialized_session() as session:
        simple_save(session, tmp_path / "export", {"ids": ids}, {"rows": rows})
    assert {name.partition("/.")[0] for name in variables_of(tmp_path / "export")} == {"table"}
