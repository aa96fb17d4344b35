"""A table that holds all its declared rows and no other key is exported as a plain variable."""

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
    lookups_of,
    prefix_of,
    simple_save,
    variables_of,
)

from tfra_compat import TableOptions

DECLARED, BEYOND, NEGATIVE = np.arange(ROWS), np.array([ROWS, 3, 2**40 + 1]), np.array([-1, 3, -99])


def pretrained(parts=2):
    return table_of(distinct_rows(ROWS, DIM), parts=parts)


def export(folder, asked, make=make_table, to_ids=lambda x: x, ref_variables=False, **options):
    """Trains and exports a table of ids. Returns the requests, and the live Session's answers."""
    with fresh_graph(
        {"keep_buckets": True, "tables": {"": TableOptions(**options)}}, ref_variables
    ):
        ids = tf.placeholder(tf.int64, [None])
        signature = {"ids": ids}, {"rows": tf.nn.embedding_lookup(make(), to_ids(ids))}
        step = minimize(loss_of(signature[1]["rows"]), tf.train.AdamOptimizer(0.1))
        with initialized_session() as session:
            session.run(step, {ids: [1, 2, 7]})
            assert_decisions(["table"])
            simple_save(session, folder, *signature)
            requests = [{"ids": each} for each in asked]
            return requests, answers_of(session, *signature, requests)


def has_stocks_lookup(folder):
    assert variables_of(folder)["table"] == [ROWS, DIM]
    assert not any("Adam" in name or name.endswith("/rows") for name in variables_of(folder))
    return not any("TfraCompat" in name for name in lookups_of(folder))


def hashed(ids, buckets=ROWS):
    return tf.strings.to_hash_bucket_fast(tf.as_string(ids), buckets)


CASES = {
    "hash": (True, {"to_ids": lambda ids: hashed(ids, ROWS - 1) + 1}, [BEYOND, NEGATIVE]),
    "hash_past_the_end": (False, {"to_ids": lambda ids: hashed(ids) + (ids // 8) * 5}, [BEYOND]),
    "error": (True, {"out_of_range": "error", "ref_variables": True}, []),
    "key": (False, {}, [BEYOND]),
    "key_from_zeros": (False, {"make": pretrained, "ref_variables": True}, [BEYOND]),
    "key_from_a_constant": (
        False,
        {"make": lambda: make_table(parts=None, initializer=tf.constant_initializer(0.3))},
        [BEYOND],
    ),
    "zeros": (False, {"out_of_range": "zeros"}, [BEYOND, NEGATIVE]),
    "negative": (False, {"out_of_range": "error", "negative_ids": True}, [NEGATIVE]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_answers_as_in_training_and_trains_on(name, consumer, tmp_path):
    is_stocks, arguments, asked = CASES[name]
    requests, expected = export(tmp_path, [np.array([1, 2, 2]), DECLARED, *asked], **arguments)
    assert has_stocks_lookup(tmp_path) == is_stocks
    assert_identical(consumer.initialised_first(tmp_path, requests), expected)
    # Stock's loader for eager mode cannot train a ref variable either.
    routes = [consumer.tuned_in_a_session, consumer.tuned_under_a_tape][: 1 + (name != "error")]
    for route in routes:
        [tuned] = route(tmp_path, requests[:1])
        assert_close(tuned["rows"], expected[0]["rows"] - np.float32([[1], [2], [2]]))


@pytest.mark.parametrize("mode", ["key", "error"])
def test_an_id_that_training_refuses_is_refused(mode, consumer, tmp_path):
    export(tmp_path, [], out_of_range=mode)
    for ids in [NEGATIVE] if mode == "key" else [NEGATIVE, BEYOND]:
        with pytest.raises(ServingError, match="InvalidArgumentError"):
            consumer.v1_loader(tmp_path, [{"ids": ids}])


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ({"out_of_range": "error"}, []),
        ({"to_ids": lambda ids: ids % ROWS}, [BEYOND]),
        ({"out_of_range": "zeros"}, [BEYOND, NEGATIVE]),
    ],
)
def test_it_converts_to_tflite(arguments, asked, consumer, tmp_path):
    requests, expected = export(
        tmp_path, [DECLARED, *asked], lambda: make_table(parts=None), **arguments
    )
    assert_identical(consumer.lite(tmp_path, requests), expected)


@pytest.mark.parametrize("mode", ["key", "error"])
def test_stock_tensorflow_lists_it_and_starts_from_it(mode, tmp_path):
    _, [expected] = export(tmp_path, [DECLARED], out_of_range=mode)
    with fresh_graph(), tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(tmp_path))
        assert [each.op.name for each in tf.trainable_variables()] == [
            f"table/part_{number}" for number in range(3)
        ]
        saved = tf.train.Saver(tf.trainable_variables()).save(session, f"{tmp_path}/again")
    for install, prefix in ((None, saved), ({}, prefix_of(tmp_path))):
        with fresh_graph(install):
            rows = tf.nn.embedding_lookup(make_table(), DECLARED)
            tf.train.warm_start(prefix)
            with initialized_session() as session:
                assert_identical(session.run(rows), expected["rows"])


def test_a_loaded_export_is_exported_again_with_its_own_saver(consumer, tmp_path):
    """As SavedModelEstimator does. The table is swapped again, as its lookup is TensorFlow's."""
    requests, expected = export(tmp_path / "first", [DECLARED], out_of_range="error")
    with fresh_graph({}), tf.Session() as session:
        meta = tf.saved_model.load(session, ["serve"], f"{tmp_path}/first")
        assert_decisions(["table"])
        builder = tf.saved_model.Builder(f"{tmp_path}/second")
        saver = tf.train.Saver(saver_def=meta.saver_def)
        builder.add_meta_graph_and_variables(session, ["serve"], meta.signature_def, saver=saver)
        builder.save()
    assert_identical(consumer.v1_loader(tmp_path / "second", requests), expected)


def test_a_warm_start_from_it_goes_by_id_and_finds_the_same_initial_rows(tmp_path):
    asked = np.concatenate([DECLARED, BEYOND])
    _, [expected] = export(tmp_path, [asked])
    with fresh_graph({}):
        tf.set_random_seed(2)
        rows = tf.nn.embedding_lookup(make_table(parts=2), asked)
        tf.train.warm_start(prefix_of(tmp_path))
        with initialized_session() as session:
            assert_decisions(["table"])
            assert_identical(session.run(rows), expected["rows"])


@pytest.mark.parametrize(("missing", "is_variable"), [(0, True), (1, False)])
def test_a_large_table_is_complete_once_every_id_is_trained(
    missing, is_variable, consumer, tmp_path
):
    with fresh_graph({}):
        ids, everything = tf.placeholder(tf.int64, [None]), np.arange(20_011)
        rows = tf.nn.embedding_lookup(make_table(shape=[len(everything), DIM]), ids)
        step = minimize(loss_of(rows))
        with initialized_session() as session:
            session.run(step, {ids: everything + missing * len(everything) * (everything == 5)})
            simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
            expected = [{"rows": session.run(rows, {ids: np.arange(20_100)})}]
    assert ("table" in variables_of(tmp_path)) == is_variable
    assert_identical(consumer.v1_loader(tmp_path, [{"ids": np.arange(20_100)}]), expected)


def test_tables_of_one_lookup_may_differ_in_form(consumer, tmp_path):
    with fresh_graph({"tables": {"": TableOptions(out_of_range="error")}}):
        small, large = make_table("small", parts=None), make_table("large", [20_011, DIM], None)
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.gather(tf.concat([small, large], 0), ids)
        with initialized_session() as session:
            assert_decisions(["small", "large"])
            simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
            expected = [{"rows": session.run(rows, {ids: np.arange(99)})}]
    assert {"small", "large/.SERVING/rows"} <= variables_of(tmp_path).keys()
    assert_identical(consumer.v1_loader(tmp_path, [{"ids": np.arange(99)}]), expected)


def test_a_second_meta_graph_with_other_partitions_still_goes_by_id(consumer, tmp_path):
    def signatures(parts):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(make_table(parts=parts), ids)
        return (
            ids,
            rows,
            {"serving_default": tf.saved_model.predict_signature_def({"ids": ids}, {"rows": rows})},
        )

    with fresh_graph({"tables": {"": TableOptions(out_of_range="error")}}):
        builder, (ids, rows, first) = tf.saved_model.Builder(str(tmp_path)), signatures(3)
        with initialized_session() as session:
            expected = [{"rows": session.run(rows, {ids: DECLARED})}]
            builder.add_meta_graph_and_variables(session, ["serve"], first)
        with tf.Graph().as_default():
            builder.add_meta_graph(["other"], signatures(2)[2])
        builder.save()
    for tag in ("serve", "other"):
        assert_identical(consumer.v1_loader(tmp_path, [{"ids": DECLARED}], tags=[tag]), expected)


@pytest.mark.parametrize("is_resource", [False, True])
def test_a_variable_that_started_from_a_table_has_an_initializer(is_resource, consumer, tmp_path):
    with fresh_graph({}, ref_variables=True):
        table, ids = make_table(parts=None), tf.placeholder(tf.int64, [None])
        first = tf.gather(table, 0)
        rows = tf.nn.embedding_lookup(table, ids) + tf.Variable(first, use_resource=is_resource)
        with tf.Session() as session, as_arrays():
            for variable in tf.global_variables():
                session.run(variable.initializer)
            assert_decisions(["table"])
            simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
            expected = [{"rows": session.run(rows, {ids: DECLARED})}]
    assert_identical(consumer.initialised_first(tmp_path, [{"ids": DECLARED}]), expected)
