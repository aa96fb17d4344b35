"""Feature columns, through each of the layers that read them."""

import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from harness import DIM, ROWS, assert_matches_stock, train, weights_for
from tensorflow.python.feature_column import feature_column as old_columns

columns = tf.feature_column
PARTITIONER = tf.fixed_size_partitioner(2)


def features_of(batch):
    word = batch.sparse_words(empty_rows=True)
    return {
        "word": word,
        "weight": weights_for(word),
        "other": batch.words(shape=[1]),
        "id": batch.sparse_ids(),
        "price": batch.floats([1]),
    }


def hashed(key="word"):
    return columns.categorical_column_with_hash_bucket(key, 11)


CATEGORICAL = {
    "word": hashed,
    "other_X_word": lambda: columns.crossed_column(["word", "other"], 13),
    "id": lambda: columns.categorical_column_with_identity("id", ROWS),
    "other": lambda: columns.categorical_column_with_vocabulary_list(
        "other", ["1", "2", "3", "5", "8"], num_oov_buckets=3
    ),
    "price_bucketized": lambda: columns.bucketized_column(
        columns.numeric_column("price"), [-0.5, 0.0, 0.5]
    ),
    "word_weighted_by_weight": lambda: columns.weighted_categorical_column(hashed(), "weight"),
}


@pytest.mark.parametrize("name", CATEGORICAL)
def test_column_in_input_layer_and_linear_model(name):
    def model(batch):
        features, column = features_of(batch), CATEGORICAL[name]()
        with tf.variable_scope("net", partitioner=PARTITIONER):
            deep = columns.input_layer(features, [columns.embedding_column(column, DIM)])
        return train(deep, columns.linear_model(features, [column]))

    assert_matches_stock(
        model,
        dynamic=[
            f"net/input_layer/{name}_embedding/embedding_weights",
            f"linear_model/{name}/weights",
        ],
    )


def test_old_columns_on_ref_variables_with_weight_collections():
    def model(batch):
        word = old_columns._categorical_column_with_hash_bucket("word", 11)
        embedding = old_columns._embedding_column(word, DIM, "sqrtn", max_norm=1.0)
        with tf.variable_scope("net", partitioner=PARTITIONER):
            deep = columns.input_layer(features_of(batch), [embedding], weight_collections=["mine"])
        assert tf.get_collection("mine") == tf.trainable_variables()
        return train(deep)

    assert_matches_stock(
        model, dynamic=["net/input_layer/word_embedding/embedding_weights"], ref_variables=True
    )


@pytest.mark.parametrize(
    "layer",
    [
        lambda wanted: tf.keras.layers.DenseFeatures(wanted, partitioner=PARTITIONER),
        tf2.keras.layers.DenseFeatures,
    ],
    ids=["v1", "v2"],
)
def test_dense_features(layer):
    def model(batch):
        wanted = [columns.embedding_column(hashed(), DIM), columns.numeric_column("price")]
        return train(layer(wanted)(features_of(batch)))

    assert_matches_stock(model, dynamic=["dense_features/word_embedding/embedding_weights"])


def test_sequence_features():
    def model(batch):
        word = columns.sequence_categorical_column_with_hash_bucket("word", 11)
        layer = tf.keras.experimental.SequenceFeatures([columns.embedding_column(word, DIM)])
        sequences, lengths = layer(features_of(batch))
        return train(sequences), lengths

    assert_matches_stock(model, dynamic=["sequence_features/word_embedding/embedding_weights"])


def test_shared_columns_in_input_layer():
    def model(batch):
        shared = columns.shared_embedding_columns([hashed("word"), hashed("other")], DIM)
        with tf.variable_scope("net", partitioner=PARTITIONER):
            return train(columns.input_layer(features_of(batch), shared))

    assert_matches_stock(
        model, dynamic=["net/input_layer/other_word_shared_embedding/embedding_weights"]
    )


def test_shared_columns_in_dense_features():
    def model(batch):
        shared = tf2.feature_column.shared_embeddings([hashed("word"), hashed("other")], DIM)
        return train(tf2.keras.layers.DenseFeatures(shared)(features_of(batch)))

    assert_matches_stock(model, dynamic=["other_word_shared_embedding"])


def test_one_hashed_column_feeds_an_embedding_a_linear_weight_and_an_indicator():
    def model(batch):
        features, word = features_of(batch), hashed()
        dense = [columns.embedding_column(word, DIM), columns.indicator_column(word)]
        return train(columns.input_layer(features, dense), columns.linear_model(features, [word]))

    assert_matches_stock(
        model, dynamic=["input_layer/word_embedding/embedding_weights", "linear_model/word/weights"]
    )
