"""The layers in TensorFlow's object-based formats."""

import numpy as np
import pytest
import tensorflow as tf
from dynamic_embedding.ported import programs
from harness import assert_close

from tfra_compat import dynamic_embedding as de

layers, KEYS, DIM = de.keras.layers, programs.KEYS, programs.DIM
EXAMPLES = programs.batch(0, (8, 4))
LABELS = (EXAMPLES[:, :1] % 3).astype(np.float32)


def field_of(ids):
    return ids % 2


def make_model(optimizer=tf.keras.optimizers.Adam, shards=2):
    tf.keras.backend.clear_session()
    ids = tf.keras.Input([4], dtype=tf.int64, name="ids")
    words = layers.SquashedEmbedding(
        DIM,
        tf.string,
        devices=["/CPU:0"] * shards,
        name="words",
        restrict_policy=de.FrequencyRestrictPolicy,
    )
    fields = layers.FieldWiseEmbedding(DIM, 2, field_of, name="fields")
    joined = tf.concat([words(tf.strings.as_string(ids)), fields(ids)[:, 1]], 1)
    model = tf.keras.Model(ids, tf.keras.layers.Dense(1, name="out")(joined))
    model.compile(de.DynamicEmbeddingOptimizer(optimizer(0.05)), "mse")
    return model


def one_more_step(model):
    model.train_on_batch(EXAMPLES, LABELS)
    counts = model.get_layer("words").params.restrict_policy.status.export()
    return model(EXAMPLES).numpy(), programs.in_order(counts)


@pytest.mark.parametrize("optimizer", [tf.keras.optimizers.Adam, tf.keras.optimizers.legacy.Adam])
def test_checkpoints_bring_back_rows_slots_and_counts(optimizer, tmp_path):
    model = make_model(optimizer)
    one_more_step(model)
    path = tf.train.Checkpoint(model=model).save(str(tmp_path / "checkpoint"))
    model.save_weights(tmp_path / "weights")
    expected = one_more_step(model)

    restored = make_model(optimizer, shards=3)
    tf.train.Checkpoint(model=restored).restore(path)
    assert_close(one_more_step(restored), expected)
    model.load_weights(tmp_path / "weights")
    assert_close(one_more_step(model), expected)


def test_a_saved_model_serves_and_trains_on(tmp_path):
    # Keras gives a loaded model a new optimizer, so this one has no state.
    model = make_model(tf.keras.optimizers.SGD)
    predictions, _ = one_more_step(model)
    model.save(tmp_path)

    served = tf.saved_model.load(tmp_path).signatures["serving_default"]
    assert_close(served(ids=tf.constant(EXAMPLES))["out"].numpy(), predictions)
    # Without its function, that layer is revived from its graph.
    assert_close(tf.keras.models.load_model(tmp_path)(EXAMPLES).numpy(), predictions)

    loaded = tf.keras.models.load_model(tmp_path, {"field_of": field_of})
    de.DynamicEmbeddingOptimizer(loaded.optimizer)
    assert_close(one_more_step(loaded), one_more_step(model))


def test_a_module_with_a_table_is_saved(tmp_path):
    module = tf.Module()
    module.table = de.Variable(dim=DIM)
    module.table.upsert(KEYS, programs.ROWS)
    module.rows = tf.function(
        lambda ids: de.embedding_lookup(module.table, ids, name="rows"),
        [tf.TensorSpec([None], tf.int64)],
    )
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.rows(KEYS).numpy(), programs.ROWS)


def test_a_saved_model_keeps_each_shards_device(tmp_path):
    devices = ["/job:localhost/replica:0/task:0/device:CPU:0", "/device:CPU:0"]
    model = tf.keras.Sequential([layers.Embedding(DIM, devices=devices)])
    model(KEYS)
    model.save(tmp_path)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
    handles = [op for op in graph.get_operations() if op.type == "TfraCompatShardHandle"]
    assert {op.get_attr("shard"): op.device for op in handles} == dict(enumerate(devices))


@pytest.mark.parametrize("file", ["weights.h5", "model.keras"])
def test_formats_that_would_lose_the_rows_are_refused(tmp_path, file):
    model = tf.keras.Sequential([layers.Embedding(DIM)])
    model(KEYS)
    with pytest.raises(TypeError, match=r"not in HDF5 or \.keras"):
        (model.save if file.startswith("model") else model.save_weights)(str(tmp_path / file))


def test_ragged_ids_and_max_norm():
    layer = layers.Embedding(2, initializer=[3.0, 4.0], max_norm=2.5)
    rows = layer(tf.ragged.constant([[[1], []], [[2, 3]]], tf.int64))
    assert rows.to_list() == [[[[1.5, 2]], []], [[[1.5, 2], [1.5, 2]]]]


def test_layers_of_one_name_share_a_table_unless_loaded():
    first, second = (layers.Embedding(DIM, name="tied") for _ in range(2))
    assert first.params is second.params
    assert layers.Embedding.from_config(first.get_config()).params is not first.params


@pytest.mark.parametrize(
    "initializer",
    [
        tf.compat.v1.truncated_normal_initializer(1, 0.1),
        tf.random_uniform_initializer(0.8, 1.2),
        tf.keras.initializers.Ones,
        tf.constant([0.9, 1.1]),
    ],
    ids=["v1", "v2", "class", "row"],
)
def test_an_initializer_survives_the_config(initializer):
    model = tf.keras.Sequential([layers.Embedding(2, initializer=initializer)])
    rows = tf.keras.models.model_from_json(model.to_json())(KEYS).numpy()
    assert np.abs(rows - 1).max() < 0.21


def test_one_field_for_a_whole_example_takes_all_its_ids():
    layer = layers.FieldWiseEmbedding(1, 2, lambda ids: ids[:, :1] % 2, initializer=1.0)
    assert layer(np.array([[1, 2, 3], [4, 5, 6]]))[..., 0].numpy().tolist() == [[0, 3], [3, 0]]


def test_the_config_keeps_every_argument():
    layer = layers.FieldWiseEmbedding(
        DIM,
        2,
        field_of,
        tf.int32,
        tf.float64,
        devices=["/CPU:0"] * 2,
        max_norm=2.0,
        keep_distribution=True,
        restrict_policy=de.TimestampRestrictPolicy,
        kv_creator=de.HkvHashTableCreator(de.HkvHashTableConfig(max_capacity=9)),
    )
    text = tf.keras.Sequential([layer]).to_json()
    (copy,) = tf.keras.models.model_from_json(text, {"field_of": field_of}).layers
    assert copy.get_config() == layer.get_config()
    assert (copy.slot_map_fn, copy.params.shard_num) == (field_of, 2)
    assert copy.params.kv_creator.config.max_capacity == 9
    assert isinstance(copy.params.restrict_policy, de.TimestampRestrictPolicy)


def test_a_frozen_layer_stays_out_of_a_graphs_collection(session):
    layers.Embedding(DIM, trainable=False)(KEYS)
    assert tf.compat.v1.trainable_variables() == []


def test_a_layer_is_frozen_and_thawed():
    layer = layers.Embedding(DIM, trainable=False)
    assert layer.trainable_variables == []
    layer.trainable = True
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.SGD())
    optimizer.minimize(lambda: tf.reduce_sum(layer(KEYS)), layer.trainable_variables)
    assert layer.params.size() == len(KEYS)


def test_loss_scaling_is_undone():
    layer = layers.Embedding(1, initializer="zeros")
    scaling = tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD(1.0))
    optimizer = de.DynamicEmbeddingOptimizer(scaling)
    optimizer.minimize(lambda: tf.reduce_sum(layer([4, 4])), layer.trainable_variables)
    assert layer.params.lookup(4) == -2


@pytest.mark.parametrize("scope_comes_from_a_function", [False, True])
def test_layers_share_a_table_only_by_a_given_name(scope_comes_from_a_function):
    tf.keras.backend.clear_session()
    if scope_comes_from_a_function:
        tf.function(lambda: tf.compat.v1.get_variable_scope().name)()
    first = layers.Embedding(DIM)
    assert layers.Embedding(DIM, name="tied").params is layers.Embedding(DIM, name="tied").params
    with pytest.raises(ValueError, match="a second layer with no name"):
        layers.Embedding(DIM)
    assert layers.Embedding(DIM, name="DynamicEmbeddingLayer").params is first.params
    assert type(first.name) is str
