"""The canned DNN estimators save each partition of a slot under a name of its own.

They also partition by the number of servers, so stock cannot resume them on another number.
"""

import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import model
from harness import assert_close, fresh_graph

from tfra_compat.checkpoints import summary, to_static
from tfra_compat.checkpoints.saved_table import Checkpoint

TABLE = "dnn/input_from_feature_columns/input_layer/word_embedding/embedding_weights"


def input_fn():
    return {"word": tf.constant(model.WORDS)}, np.arange(len(model.WORDS)) % 2


def train(folder, parts, install, steps=2):
    with fresh_graph(install):
        word = tf.feature_column.categorical_column_with_hash_bucket("word", 23)
        estimator = tf.estimator.DNNClassifier(
            [4],
            [tf.feature_column.embedding_column(word, 4)],
            activation_fn=tf.tanh,
            input_layer_partitioner=tf.fixed_size_partitioner(parts),
            config=tf.estimator.RunConfig(str(folder), tf_random_seed=1),
        )
        estimator.train(input_fn, steps=steps)
        return estimator.get_variable_value(TABLE)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A dynamic checkpoint in 2 partitions, and what stock has two steps later."""
    stock, swapped = (tmp_path_factory.mktemp(name) for name in ("stock", "swapped"))
    train(stock, 2, None)
    copy(stock, swapped, 2)
    train(swapped, 2, {"keep_buckets": True})
    return swapped, train(stock, 2, None, steps=4)


def copy(source, target, step):
    shutil.copytree(source, target, dirs_exist_ok=True)
    tf.train.update_checkpoint_state(str(target), f"model.ckpt-{step}")


@pytest.mark.parametrize("parts", [1, 2, 11])
def test_resumes_with_any_number_of_partitions(trained, tmp_path, parts):
    copy(trained[0], tmp_path, 4)
    assert_close(train(tmp_path, parts, {"keep_buckets": True}), trained[1])
    [table] = summary.summarize(Checkpoint(f"{tmp_path}/model.ckpt-6"), lambda *_: None)
    assert (table.shards, table.rows, len(table.slots)) == (parts, 23, parts)


def test_converts_back_for_stock(trained, tmp_path):
    checkpoint = Checkpoint(f"{trained[0]}/model.ckpt-4")
    to_static.convert(checkpoint, str(tmp_path), None, lambda *_: None)
    assert_close(train(tmp_path, 2, None), trained[1])
