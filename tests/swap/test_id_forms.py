"""Removing collisions where a row is more than a hash's bucket.

The swap must not move a prediction by a bit. Training is then compared with a stock model whose
table has a row for every value.
"""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    Batch,
    assert_close,
    assert_decisions,
    assert_ran_on_tables,
    distinct_rows,
    fresh_graph,
    initialized_session,
    table_of,
    tracing,
    train,
)
from harness.exports import nodes_of, simple_save
from harness.graphs import without_graph_rewrites
from harness.id_forms import FORMS, Form, modulo, number, one_to_one, string_hash

import tfra_compat

BUCKETS = 5
WORDS = np.arange(24).astype(str)


def dense(table, to_ids, words):
    return tf.nn.embedding_lookup(table, to_ids(words), "div")


def with_a_history(table, to_ids, words):
    """A padded sequence that shares the item's table."""
    items = tf.RaggedTensor.from_row_starts(to_ids(words[::-1]), [0, 1, 1, 4]).to_tensor()
    history = tf.nn.embedding_lookup(table, items, "div")
    return dense(table, to_ids, words) * tf.reduce_mean(history, [0, 1])


def safe_sparse(table, to_ids, words):
    ids = tf.RaggedTensor.from_row_starts(tf.reshape(to_ids(words), [-1]), [0, 1, 1, 4])
    return tf.nn.safe_embedding_lookup_sparse(table, ids.to_sparse())


def in_a_function(table, to_ids, words):
    look_up = tf.function(lambda ids: tf.nn.embedding_lookup(table, ids, "div"), autograph=False)
    return look_up(to_ids(words))


def in_a_branch(table, to_ids, words):
    ids = to_ids(words)
    return tf.cond(
        number(words[0]) < 12,
        lambda: tf.nn.embedding_lookup(table, ids, "div"),
        lambda: tf.nn.embedding_lookup(table, ids[::-1], "div") * 2,
    )


def in_a_loop(table, to_ids, words):
    ids = tf.reshape(to_ids(words), [2, -1])

    def add(at, total):
        return at + 1, total / 2 + tf.nn.embedding_lookup(table, ids[at], "div")

    return tf.while_loop(lambda at, _: at < 2, add, (0, tf.zeros([tf.shape(ids)[1], DIM])))[1]


def in_map_fn(table, to_ids, words):
    ids = tf.reshape(to_ids(words), [2, -1])
    return tf.map_fn(lambda each: tf.nn.embedding_lookup(table, each, "div"), ids, tf.float32)


def assert_loses_its_collisions(
    folder, form, bucket=string_hash, lookup=dense, parts=2, serve=None, options=(), **behaviour
):
    """`serve` is a lookup for predictions alone. By default they use the one that is trained."""

    def build(rows, bucket, n, trains=True):
        def to_ids(words):
            return form.ids(words, bucket, n)

        batch, words = Batch(), tf.placeholder(tf.string, [None], "words")
        table = table_of(rows, parts=parts)
        step = trains and train(lookup(table, to_ids, batch.words(len(WORDS))))
        return batch, step, words, (serve or lookup)(table, to_ids, words), to_ids(words)

    def run(session, steps, **trace):
        return [session.run(step, batch.feeds(each), **trace) for each in steps]

    start, plain = distinct_rows(form.rows(BUCKETS), DIM), without_graph_rewrites()
    with fresh_graph(**behaviour):
        *_, words, output, ids = build(start, bucket, BUCKETS, trains=False)
        own = form.ids(words, one_to_one, len(WORDS))
        with initialized_session(config=plain) as session:
            before, buckets, own = session.run([output, ids, own], {words: WORDS})
            tf.train.Saver().save(session, f"{folder}/static", write_meta_graph=False)
    with fresh_graph(**behaviour):
        rows = np.zeros([form.rows(len(WORDS)), DIM], np.float32)
        rows[0], rows[own] = start[0], start[buckets]
        assert len(np.unique(own)) > len(np.unique(buckets))
        batch, step, words, output, _ = build(rows, one_to_one, len(WORDS))
        with initialized_session(config=plain) as session:
            expected = run(session, range(4)), session.run(output, {words: WORDS})

    with fresh_graph(dict(options), **behaviour):
        batch, step, words, output, ids = build(start * 0, bucket, BUCKETS)
        weights, saver = tf.train.Saver(tf.trainable_variables()), tf.train.Saver()
        trace = tracing()
        assert_decisions(collision_free=["table"])
        with initialized_session(config=plain) as session:
            weights.restore(session, f"{folder}/static")
            np.testing.assert_equal(session.run([output, ids], {words: WORDS}), [before, buckets])
            steps = run(session, range(2))
            saver.save(session, f"{folder}/dynamic", write_meta_graph=False)
        # Grappler doubles the time of a test, and has little to do without control flow.
        with tf.Session(config=plain if lookup is dense and not serve else None) as session:
            saver.restore(session, f"{folder}/dynamic")
            session.run(tf.tables_initializer())
            steps += run(session, range(2, 4), **trace)
            assert_close((steps, session.run(output, {words: WORDS})), expected)
            simple_save(session, folder / "export", {"words": words}, {"output": output})
        assert_ran_on_tables(trace["run_metadata"], ["table"])

    assert not any(node.op.startswith("TfraCompat") for node in nodes_of(folder / "export"))
    with fresh_graph(), tf.Session(config=plain) as session:
        tf.saved_model.load(session, ["serve"], str(folder / "export"))
        assert_close(session.run(output.name, {words.name: WORDS}), expected[1])


@pytest.mark.parametrize("name", FORMS)
def test_string_hash(name, tmp_path):
    assert_loses_its_collisions(tmp_path, FORMS[name], parts=2 if len(name) % 3 == 0 else None)


# The other forms do the same to either kind of hash.
@pytest.mark.parametrize("name", ["under_where", "int32_arithmetic", "offsets_by_column"])
def test_modulo_on_request(name, tmp_path):
    options = {"keep_buckets": False}
    parts = [2, None][len(name) % 2]
    assert_loses_its_collisions(tmp_path, FORMS[name], modulo, parts=parts, options=options)


@pytest.mark.parametrize(
    ("lookup", "name"),
    [
        (with_a_history, "padding_offset"),
        (safe_sparse, "after_a_vocabulary"),
        (safe_sparse, "stacked_fields"),
    ],
)
def test_lookup(lookup, name, tmp_path):
    assert_loses_its_collisions(tmp_path, FORMS[name], lookup=lookup)


@pytest.mark.parametrize(("parts", "name"), [(None, "times_a_mask"), (2, "int32_arithmetic")])
@pytest.mark.parametrize(
    ("lookup", "v2"),
    [(in_a_function, True), (in_a_branch, True), (in_map_fn, False)],
)
def test_training_inside(lookup, v2, parts, name, tmp_path):
    form = FORMS[name]
    assert_loses_its_collisions(tmp_path, form, lookup=lookup, parts=parts, control_flow_v2=v2)


def test_training_in_a_v1_loop(tmp_path):
    form = FORMS["padding_offset"]
    assert_loses_its_collisions(tmp_path, form, lookup=in_a_loop, control_flow_v2=False)


@pytest.mark.parametrize(
    ("serve", "v2"), [(in_a_loop, True), (in_map_fn, True), (in_a_branch, False)]
)
def test_predicting_inside(serve, v2, tmp_path):
    form = FORMS["int32_arithmetic"]
    assert_loses_its_collisions(tmp_path, form, serve=serve, control_flow_v2=v2)


def test_ids_that_go_around_a_v1_loop(tmp_path):
    assert_loses_its_collisions(tmp_path, FORMS["around_a_loop"], control_flow_v2=False)


def test_a_period_stays_beside_a_modulo_that_goes(tmp_path):
    def ids(words, bucket, n):
        values = tf.stack([number(words)] * 2, 1)
        return tf.add(values % [n, 3], [0, n])

    options = tfra_compat.TableOptions(keep_buckets=False, periods=[3])
    assert_loses_its_collisions(tmp_path, Form(ids, 1, 3), options={"tables": {"": options}})
