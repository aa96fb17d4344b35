"""The log and the records claim only what holds for the trained table, and `strict` demands it."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_decisions, fresh_graph, initialized_session, make_table

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.patches import report

columns = tf.feature_column
OWN_ROW, MAY_COLLIDE = "gets its own row", "ids arrive as integers, and may already collide"


def model_fn(features, labels, mode):
    users, items = make_table("users"), make_table("items")
    buckets = tf.strings.to_hash_bucket_fast(features["user"], users.shape[0])
    rows = tf.nn.embedding_lookup(users, buckets)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"rows": rows})
    loss = tf.nn.l2_loss(rows + tf.nn.embedding_lookup(items, features["item"]))
    step = None
    if mode == "train":
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def one_batch():
    return tf.data.Dataset.from_tensors({"user": ["a", "b"], "item": [1, 2]})


def export(estimator):
    features = {"user": tf.placeholder(tf.string, [None])}
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(features)
    return estimator.export_saved_model(f"{estimator.model_dir}/export", receiver)


def claims_of(name):
    return [(e.mode, e.collision_free) for e in report.seen_records() if e.name == name]


def test_each_mode_is_named_and_only_what_differs_is_repeated(tmp_path, log):
    tfra_compat.install()
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path)).train(one_batch)
    for _ in range(2):
        estimator.evaluate(one_batch)
    list(estimator.predict(one_batch))
    export(estimator)
    assert log() == [
        "tfra_compat: swapped 2 of 2 tables for training\n"
        "  users  dynamic  each hashed value gets its own row\n"
        f"  items  dynamic  {MAY_COLLIDE}",
        "tfra_compat: swapped 2 of 2 tables for evaluation",
        "tfra_compat: swapped 1 of 1 tables for prediction",
        "tfra_compat: swapped 1 of 1 tables for export",
    ]
    assert claims_of("users") == [(mode, True) for mode in ("train", "eval", "predict", "export")]


@pytest.mark.parametrize("trained", [None, {"keep_buckets": True}], ids=["stock", "with_buckets"])
def test_a_table_that_was_trained_with_buckets_is_not_called_collision_free(tmp_path, log, trained):
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    with fresh_graph(trained):
        estimator.train(one_batch)
    with fresh_graph({}):
        export(estimator)
        assert claims_of("users") == [("export", False)]
    assert "users  dynamic  was trained with its buckets" in log()[-1]
    assert "hashed value" not in "".join(log())

    with fresh_graph({"tables": {"users": TableOptions(strict="collision_free")}}):
        with pytest.raises(ValueError, match="users: was trained with its buckets"):
            export(estimator)
        estimator.evaluate(one_batch)
        # It saves before its first step, and has no input.
        estimator.train(lambda: one_batch().take(0))
        with pytest.raises(ValueError, match="users: was trained with its buckets"):
            export(estimator)
        export(estimator.train(one_batch))
        assert claims_of("users")[-1] == ("export", True)


def test_a_later_restore_takes_a_claim_back(tmp_path, log):
    def look_up():
        table = make_table("users")
        tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(["a"], table.shape[0]))
        return tf.train.Saver()

    with fresh_graph():
        saver = look_up()
        with initialized_session() as session:
            prefix = saver.save(session, str(tmp_path / "model"))
    with fresh_graph({}):
        saver = look_up()
        with initialized_session() as session:
            assert claims_of("users") == [("", True)]
            saver.restore(session, prefix)
            assert not tfra_compat.explain()[0].collision_free
        assert claims_of("users") == [("", False)]
    assert "was trained with its buckets" in log()[-1]


def test_further_graphs_are_numbered_and_count_all_their_tables(log):
    tfra_compat.install()
    for names in (["users"], ["users"], ["users", "items"]):
        with tf.Graph().as_default():
            for name in names:
                tf.nn.embedding_lookup(make_table(name), [1])
            initialized_session().close()
    assert [each.split("  dynamic")[0] for each in log()] == [
        "tfra_compat: swapped 1 of 1 tables\n  users",
        "tfra_compat: swapped 2 of 2 tables in graph 3\n  items",
    ]


def embedded(column, **features):
    return tf.feature_column.input_layer(features, [columns.embedding_column(column, 4)])


def words():
    return tf.placeholder(tf.string, [None, 1])


def numbers(dtype=tf.int64):
    return tf.placeholder(dtype, [None, 1])


def word_ids():
    return tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([0, 1])), 0
    ).lookup(words())


def looked_up(ids):
    return tf.nn.embedding_lookup(make_table(), ids)


IDS = {
    "vocabulary": (
        lambda: embedded(columns.categorical_column_with_vocabulary_list("x", "ab"), x=words()),
        OWN_ROW,
    ),
    "boundaries": (
        lambda: embedded(
            columns.bucketized_column(columns.numeric_column("x"), [0, 1]), x=numbers(tf.float32)
        ),
        OWN_ROW,
    ),
    "padded vocabulary": (lambda: looked_up(word_ids() + 1), OWN_ROW),
    "hash": (
        lambda: embedded(columns.categorical_column_with_hash_bucket("x", 9), x=words()),
        OWN_ROW,
    ),
    "identity": (
        lambda: embedded(columns.categorical_column_with_identity("x", 9), x=numbers()),
        MAY_COLLIDE,
    ),
    "fed": (lambda: looked_up(numbers()), MAY_COLLIDE),
    "constant": (lambda: looked_up([1, 2]), MAY_COLLIDE),
    "merged words": (lambda: looked_up(word_ids() // 2), MAY_COLLIDE),
    "added words": (lambda: looked_up(word_ids() + word_ids()), MAY_COLLIDE),
    "words and fed": (lambda: looked_up(tf.concat([word_ids(), numbers()], 0)), MAY_COLLIDE),
    "modulo": (lambda: looked_up(numbers() % 7 + 1), "keeps its buckets: keep_buckets=False"),
}


@pytest.mark.parametrize("form", IDS)
def test_only_ids_that_the_graph_makes_distinct_are_said_to_be(form):
    build, reason = IDS[form]
    tfra_compat.install(strict="collision_free")
    build()
    (record,) = tfra_compat.explain()
    assert record.dynamic and reason in record.reason
    if reason == OWN_ROW:
        initialized_session().close()
    else:
        with pytest.raises(ValueError, match=f"(?s)values may share rows.*{reason}"):
            initialized_session()


def test_one_table_may_be_held_to_less():
    tfra_compat.install(strict="collision_free", tables={"table": TableOptions(strict=True)})
    looked_up(numbers())
    initialized_session().close()
    assert_decisions(dynamic=["table"])


def test_the_pieces_of_a_split_are_no_tables(log):
    tfra_compat.install()
    for piece in tf.split(tf.get_variable("whole", [4, 2]), 2) + tf.split(tf.ones([4, 2]), 2):
        tf.nn.embedding_lookup(piece, [1])
    initialized_session().close()
    assert_decisions(static={"whole": "Split 'split'"})
    note, decisions = log()
    assert "Split 'split_1'" in note and "is not a variable" in note
    assert "swapped 0 of 1" in decisions
