"""Names and numbers: against a real TensorFlow 1.15, and swapped against static."""

import json

import numpy as np
import pytest
from harness.graphs import without_graph_rewrites
from tf1.in_tf1_mode import models

import tfra_compat

RECORDED = json.loads(models.RECORDED.read_text())
NO_REWRITES = without_graph_rewrites()
DEEP = "model/input_from_feature_columns"
WIDE = "weighted_sum_from_feature_columns"
TABLES = {
    "lazy_adam_ref": ["model/table"],
    "lazy_adam_resource": ["model/table"],
    **{f"{name}_ref": ["model/table"] for name in ("nadam", "adam_w", "momentum_w", "clipped")},
    **{f"{name}_resource": ["model/table"] for name in ("nadam", "adam_w")},
    "moving_average": ["table"],
    "sequence_columns": ["sequence_input_layer/tags_embedding/embedding_weights"],
    "embed_sequence": [
        "model/EmbedSequence/embeddings",
        "model/EmbedSequence_1/embeddings",
        "words/embeddings",
    ],
    "bow_encoder": [
        "model/bow_encoder/embeddings",
        "bow_encoder/embeddings",
        "bow_encoder_1/embeddings",
    ],
    "safe_lookup": ["model/table"],
    "optimize_loss": ["table"],
    "slim_train_op": ["table"],
    "rnn_cells": ["EmbedSequence/embeddings"],
    "deep_columns": [
        f"{DEEP}/city_X_colour_embedding/weights",
        f"{DEEP}/city_shared_embedding/city_tags_shared_embedding",
        f"{DEEP}/item_embedding/weights",
        f"{DEEP}/item_embedding_1/weights",
        f"{DEEP}/shop_embedding/weights",
        f"{DEEP}/tags_weighted_by_tag_weights_embedding/weights",
    ],
    "wide_columns": [
        f"{WIDE}/{column}/weights"
        for column in (
            *("tags", "city", "colour", "item", "shop", "tags_weighted_by_tag_weights"),
            *("age2_bucketized", "city_X_colour", "age2_bucketized_X_tags"),
            "age2_bucketized_X_city_X_colour_X_item",
        )
    ],
    "joint_columns": [f"model/joint_{WIDE}/linear_weights/weights"],
}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in found.items():
        np.testing.assert_allclose(
            np.ravel(value), np.ravel(expected[key]), rtol=1e-5, atol=1e-6, err_msg=key
        )


@pytest.mark.parametrize("name", models.MODELS)
def test_matches_tensorflow_1_15(name):
    result = models.run(name, config=NO_REWRITES)
    assert result["variables"] == RECORDED[name]["variables"]
    assert_same(result["history"][0], RECORDED[name]["first"])
    assert_same(result["history"][-1], RECORDED[name]["last"])


@pytest.mark.parametrize("name", TABLES)
def test_swapped_matches_static(name, tmp_path):
    checkpoint = str(tmp_path / "start")
    decisions = []

    def explain(graph):
        decisions.append({record.name: record.dynamic for record in tfra_compat.explain(graph)})

    tfra_compat.install(exclude=".*")
    static = models.run(name, save_to=checkpoint, inspect_graph=explain, config=NO_REWRITES)
    tfra_compat.install(keep_buckets=True)
    swapped = models.run(name, restore_from=checkpoint, inspect_graph=explain)

    assert decisions == [dict.fromkeys(TABLES[name], False), dict.fromkeys(TABLES[name], True)]
    assert len(swapped["history"]) == models.STEPS + 1
    for found, expected in zip(swapped["history"], static["history"]):
        assert_same(found, expected)
