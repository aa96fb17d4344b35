"""Canned and custom Estimators, going on from a `model_dir` that stock TensorFlow wrote."""

import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from harness import DIM, assert_estimator_matches_stock, forms, make_table

WORD = tf.feature_column.categorical_column_with_hash_bucket("word", 11)
DEEP = [tf.feature_column.embedding_column(WORD, DIM), tf.feature_column.numeric_column("price")]
WIDE_TABLE = "linear/linear_model/word/weights"
DEEP_TABLE = "dnn/input_from_feature_columns/input_layer/word_embedding/embedding_weights"
PARTITIONER = tf.fixed_size_partitioner(2)


def inputs(batch):
    features = {"word": batch.sparse_words(empty_rows=True), "price": batch.floats([1])}
    return features, batch.ids(2, shape=[1])


def canned(estimator, **arguments):
    return lambda **config: estimator(config=tf.estimator.RunConfig(**config), **arguments)


def test_dnn_v1_on_ref_variables():
    estimator = canned(
        tf.estimator.DNNRegressor,
        hidden_units=[3],
        feature_columns=DEEP,
        input_layer_partitioner=PARTITIONER,
    )
    assert_estimator_matches_stock(estimator, inputs, dynamic=[DEEP_TABLE], ref_variables=True)


def test_dnn_v2():
    estimator = canned(
        tf2.estimator.DNNRegressor, hidden_units=[3], feature_columns=DEEP, optimizer="Adam"
    )
    assert_estimator_matches_stock(estimator, inputs, dynamic=[DEEP_TABLE])


def test_linear_v1():
    estimator = canned(
        tf.estimator.LinearRegressor, feature_columns=[WORD], partitioner=PARTITIONER
    )
    assert_estimator_matches_stock(estimator, inputs, dynamic=[WIDE_TABLE])


def test_linear_v2():
    estimator = canned(tf2.estimator.LinearRegressor, feature_columns=[WORD])
    assert_estimator_matches_stock(estimator, inputs, dynamic=[WIDE_TABLE])


@pytest.mark.parametrize(
    "kind",
    [tf.estimator.DNNLinearCombinedClassifier, tf2.estimator.DNNLinearCombinedRegressor],
    ids=["v1", "v2"],
)
def test_wide_and_deep(kind):
    estimator = canned(
        kind,
        linear_feature_columns=[WORD],
        dnn_feature_columns=DEEP,
        dnn_hidden_units=[3],
    )
    assert_estimator_matches_stock(estimator, inputs, dynamic=[WIDE_TABLE, DEEP_TABLE])


def test_custom_model_fn():
    def model_fn(features, labels, mode):
        ids = tf.strings.to_hash_bucket_fast(features["word"], 11)
        rows = tf.nn.embedding_lookup(make_table(shape=[11, DIM]), ids)
        scores = rows @ make_table("kernel", [DIM, 1])
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, scores)
        loss = tf.losses.mean_squared_error(labels, scores)
        train_op = tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, scores, loss, train_op)

    assert_estimator_matches_stock(
        canned(tf.estimator.Estimator, model_fn=model_fn),
        lambda batch: ({"word": batch.words()}, batch.floats([1])),
        dynamic=["table"],
    )


def test_custom_model_with_a_transform_and_a_loop():
    def model_fn(features, labels, mode):
        items = tf.nn.l2_normalize(make_table("items", parts=2), 1)
        history = forms.in_map_fn(make_table(parts=2), features["history"], None)
        scores = tf.reduce_sum(tf.gather(items, features["item"])[:, None] * history, [1, 2])
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, scores)
        loss = tf.losses.mean_squared_error(labels, scores)
        step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    def inputs(batch):
        return {"item": batch.ids(), "history": batch.ids(shape=[3])}, batch.floats()

    estimator = canned(tf.estimator.Estimator, model_fn=model_fn)
    assert_estimator_matches_stock(estimator, inputs, dynamic=["items", "table"])
