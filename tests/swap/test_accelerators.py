"""Graphs written for XLA and TPUs. Lookups run on the host, and the rest still compiles."""

import pytest
import tensorflow.compat.v1 as tf
from harness import (
    BATCH_SIZE,
    DIM,
    ROWS,
    InTurn,
    assert_estimator_matches_stock,
    assert_matches_stock,
    make_table,
    minimize,
    train,
)

from tfra_compat import versions


def dense_layers(rows):
    return tf.tanh(tf.tanh(rows @ make_table("kernel", [DIM, 3], None)) * 2 + 0.5)


def test_jit_scope():
    def model(batch):
        table, ids = make_table(parts=None), batch.ids()
        with tf.xla.experimental.jit_scope():
            hidden = dense_layers(tf.nn.embedding_lookup(table, ids))
        return train(hidden, optimizer=tf.train.GradientDescentOptimizer(0.1))

    assert "_XlaRun" in assert_matches_stock(model, dynamic=["table"], steps=2)


def test_auto_jit():
    def model(batch):
        hidden = dense_layers(tf.nn.embedding_lookup(make_table(parts=None), batch.ids()))
        return train(hidden, optimizer=tf.train.GradientDescentOptimizer(0.1))

    config = tf.ConfigProto()
    config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
    config.graph_options.optimizer_options.cpu_global_jit = True
    assert "_XlaRun" in assert_matches_stock(model, dynamic=["table"], steps=2, config=config)


def test_outside_compilation():
    def model(batch):
        table = make_table()
        rows = tf.tpu.outside_compilation(tf.nn.embedding_lookup, table, batch.ids())
        return train(dense_layers(rows))

    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize(
    "compiled",
    [
        lambda lookup, ids: tf.xla.experimental.compile(lookup, [ids])[0],
        lambda lookup, ids: tf.function(lookup, jit_compile=True, autograph=False)(ids),
    ],
    ids=["xla_compile", "jit_compile"],
)
def test_lookup_in_a_region_that_must_compile_keeps_only_its_table_static(compiled):
    def model(batch):
        inside, ids = make_table("inside", parts=None), batch.ids()
        rows = compiled(lambda ids: tf.tanh(tf.nn.embedding_lookup(inside, ids)), ids)
        return InTurn(rows, train(tf.nn.embedding_lookup(make_table(), ids)))

    assert_matches_stock(model, dynamic=["table"], static={"inside": "XLA"}, steps=2)


def test_tpu_embedding_columns_on_the_cpu():
    tpu, identity = tf.estimator.tpu, tf.feature_column.categorical_column_with_identity
    history = tf.feature_column.sequence_categorical_column_with_identity("history", ROWS)
    sequence = [tf.tpu.experimental.embedding_column(history, DIM, max_sequence_length=3)]
    dense = [
        tf.tpu.experimental.embedding_column(identity("user", ROWS), DIM),
        *tf.tpu.experimental.shared_embedding_columns(
            [identity("seen", ROWS), identity("shown", ROWS)], DIM
        ),
    ]

    def model_fn(features, labels, mode, params):
        rows = tf.keras.layers.DenseFeatures(dense)(features)
        steps, _ = tf.keras.experimental.SequenceFeatures(sequence)(features)
        scores = tf.reduce_mean(rows, axis=1) + tf.reduce_mean(steps, axis=[1, 2])
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tpu.TPUEstimatorSpec(mode, {"scores": scores})
        loss = tf.losses.mean_squared_error(labels, scores)
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=minimize(loss))

    # Later versions have no optimizers for a TPU's embeddings. The CPU makes no use of them.
    spec = None
    if versions.has_estimator():
        optimizer = tf.tpu.experimental.AdagradParameters(0.1)
        spec = tpu.experimental.EmbeddingConfigSpec(dense + sequence, optimizer)

    def make_estimator(**config):
        return tpu.TPUEstimator(
            model_fn,
            config=tpu.RunConfig(**config),
            use_tpu=False,
            train_batch_size=BATCH_SIZE,
            embedding_config_spec=spec,
        )

    def inputs(batch):
        features = {key: batch.sparse_ids() for key in ("user", "seen", "shown", "history")}
        return features, batch.floats()

    assert_estimator_matches_stock(
        make_estimator,
        inputs,
        dynamic=[
            "dense_features/user_embedding/embedding_weights",
            "seen_shown_shared_embedding",
            "sequence_features/history_embedding/embedding_weights",
        ],
    )
