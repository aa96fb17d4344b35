"""What a table gains when its gradient is no longer dense: any size, and a row for each key."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    Batch,
    assert_close,
    assert_decisions,
    assert_ran_on_tables,
    distinct_rows,
    forms,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    tracing,
    train,
)
from harness.exports import nodes_of, simple_save
from harness.graphs import without_graph_rewrites
from harness.optimizers import OPTIMIZERS

V1 = {"control_flow_v2": False}
WORDS = np.arange(3 * ROWS).astype(str)


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(
    ("form", "optimizer", "behaviour"),
    [
        (forms.behind("standardised"), "momentum", {}),
        (forms.behind("first_row_zero"), "adam", {"ref_variables": True}),
        (forms.in_nested_loops, "momentum", {}),
        (forms.in_a_branch_in_a_loop, "keras_adam", {}),
        (forms.in_a_branch_in_a_loop, "adagrad", V1),
        (forms.in_a_loop_or_else_directly, "keras_rmsprop", {}),
        (forms.in_nested_branches, "rmsprop", {}),
        (forms.in_one_branch, "momentum", V1),
    ],
    ids=name_of,
)
def test_table_that_is_too_large_to_allocate_learns_like_a_small_one(form, optimizer, behaviour):
    def run(rows, install):
        with fresh_graph(install, **behaviour):
            batch = Batch()
            table = make_table(shape=[rows, DIM], parts=None, initializer=tf.ones_initializer())
            start = tf.scatter_update(table, np.arange(ROWS), distinct_rows(ROWS, DIM))
            step = train(
                form(table, batch.ids(shape=[3]), batch), optimizer=OPTIMIZERS[optimizer]()
            )
            last = tf.gather(table, [*range(ROWS), rows - 1])
            if install is not None:
                # A static table would take the machine's memory before it failed.
                assert_decisions(dynamic=["table"])
            with initialized_session(config=without_graph_rewrites()) as session:
                session.run(start.op)
                return [session.run(step, batch.feeds(n)) for n in range(8)], session.run(last)

    assert_close(run(2_000_000_000, {}), run(ROWS + 1, None))


@pytest.mark.parametrize(
    ("form", "optimizer", "parts", "behaviour"),
    [
        (forms.behind("normalised"), "momentum", 2, {}),
        (forms.behind("scaled"), "adam", None, {"ref_variables": True}),
        (forms.in_while_loop, "momentum", 2, {}),
        (forms.sparse_in_a_normalised_table, "adagrad", None, {}),
        (forms.sparse_in_map_fn, "adagrad", None, {}),
        (forms.in_dynamic_rnn, "adagrad", None, {}),
        (forms.in_nested_loops, "adagrad", None, {}),
        (forms.in_a_branch_in_a_loop, "adagrad", None, {}),
        (forms.in_a_loop_or_else_directly, "momentum", 2, {}),
        (forms.in_nested_branches, "adagrad", 2, {}),
        (forms.in_one_branch, "momentum", 2, {}),
        (forms.in_one_branch, "adagrad", None, V1),
    ],
    ids=name_of,
)
def test_each_word_gets_its_row_and_is_resharded_and_exported(
    form, optimizer, parts, behaviour, tmp_path
):
    """The oracle is a stock table in which each word has a row, which starts as its bucket's."""

    def hashed(words):
        return tf.strings.to_hash_bucket_fast(words, ROWS)

    def build(rows, parts, to_ids):
        batch, table = Batch(), table_of(rows, parts=parts)
        output = form(table, to_ids(batch.words(len(WORDS), [3])), batch)
        return batch, train(output, optimizer=OPTIMIZERS[optimizer]())

    start, plain = distinct_rows(ROWS, DIM), without_graph_rewrites()
    with fresh_graph(**behaviour), tf.Session(config=plain) as session:
        buckets = session.run(hashed(WORDS))
        batch, step = build(
            start[buckets], None, lambda words: tf.to_int64(tf.string_to_number(words))
        )
        session.run(tf.global_variables_initializer())
        expected = [session.run(step, batch.feeds(number)) for number in range(13)]

    actual, trace = [], tracing()
    for count, steps in ((parts, range(6)), (parts and parts + 1, range(6, 12))):
        with fresh_graph({}, **behaviour):
            batch, step = build(start, count, hashed)
            saver = tf.train.Saver()
            assert_decisions(collision_free=["table"])
            with initialized_session(config=plain) as session:
                if actual:
                    saver.restore(session, f"{tmp_path}/model")
                actual += [session.run(step, batch.feeds(each), **trace) for each in steps]
                saver.save(session, f"{tmp_path}/model", write_meta_graph=False)
                feeds = {each.name: value for each, value in batch.feeds(12).items()}
                if len(actual) == 12:
                    inputs = {each.op.name: each for each in batch.feeds(0)}
                    simple_save(session, tmp_path / "export", inputs, {"y": step["outputs"][0]})
    assert_ran_on_tables(trace["run_metadata"], ["table"])
    assert_close(actual, expected[:12])

    assert not any(node.op.startswith("TfraCompat") for node in nodes_of(tmp_path / "export"))
    with fresh_graph(), tf.Session(config=plain) as session:
        tf.saved_model.load(session, [tf.saved_model.SERVING], str(tmp_path / "export"))
        assert_close(session.run(step["outputs"][0].name, feeds), expected[12]["outputs"][0])
