"""tf-slim under the swap's own patches, with TF1 mode off."""

import ast
import importlib
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

import tfra_compat
from tfra_compat import tf1, versions
from tfra_compat.patches import ledger
from tfra_compat.patches import slim as slim_patches


@pytest.fixture(autouse=True)
def only_slim_patches(tf1_mode):
    tf1.uninstall()
    ledger.apply("slim alone", slim_patches.patches())
    yield
    ledger.undo("slim alone")


def missing_attributes():
    """Every `module.name` in tf-slim's source that the module does not have."""
    missing = set()

    def resolve(node, names):
        if isinstance(node, ast.Name):
            return names.get(node.id)
        owner = resolve(node.value, names) if isinstance(node, ast.Attribute) else None
        if not isinstance(owner, ModuleType):
            return None
        try:
            return getattr(owner, node.attr)
        except (AttributeError, ImportError):
            missing.add(f"{owner.__name__}.{node.attr}")

    root = Path(slim.__file__).parent
    for path in root.rglob("[!_]*.py"):
        if not path.stem.endswith("_test"):
            parts = path.relative_to(root.parent).with_suffix("").parts
            names = vars(importlib.import_module(".".join(parts)))
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                resolve(node, names)
    return missing


def test_the_patches_are_exactly_what_tf_slim_misses():
    assert missing_attributes() == set()
    ledger.undo("slim alone")
    patched = {f"{patch.owner.__name__}.{patch.name}" for patch in slim_patches.moved_names()}
    batch_norm = "tensorflow.python.layers.normalization.BatchNormalization"
    missing, mended = missing_attributes(), {*patched, batch_norm}
    # Earlier releases still have some of them.
    is_early = versions.release_of(versions.running()) < (2, 15)
    assert missing <= mended if is_early else missing == mended


def test_batch_norm_and_clipping_under_tensorflow_2_behaviour():
    table = tf.get_variable("table", initializer=[[1.0], [5.0], [3.0]])
    rows = tf.nn.embedding_lookup(table, [0, 2])
    normalized = slim.batch_norm(rows, decay=0.5, epsilon=0.0, fused=False)
    train_op = slim.learning.create_train_op(
        tf.reduce_sum(rows * [[3.0], [4.0]]),
        tf.train.GradientDescentOptimizer(1.0),
        variables_to_train=[table],
        clip_gradient_norm=1.0,
    )
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        np.testing.assert_allclose(session.run(normalized), [[-1], [1]], rtol=1e-6)
        session.run(train_op)
        np.testing.assert_allclose(session.run(table), [[0.4], [5], [2.2]], rtol=1e-6)
        assert session.run(slim.get_unique_variable("BatchNorm/moving_mean")) == [1]


@pytest.mark.parametrize("swapped", [False, True])
def test_assign_from_checkpoint_fills_partitions(swapped, tmp_path):
    rows = np.arange(10, dtype=np.float32).reshape(5, 2)
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable(rows, name="table").initializer)
        path = tf.train.Saver().save(session, str(tmp_path / "model"))
    assert type(tf.train.NewCheckpointReader(path).get_tensor("table")) is np.ndarray

    if swapped:
        ledger.undo("slim alone")
        tfra_compat.install()
    table = tf.get_variable("table", [5, 2], partitioner=tf.fixed_size_partitioner(2))
    found = tf.nn.embedding_lookup(table, [4, 0, 2], partition_strategy="div")
    assign, feeds = slim.assign_from_checkpoint(path, list(table))
    with tf.Session() as session:
        session.run(assign, feeds)
        np.testing.assert_array_equal(session.run(found), rows[[4, 0, 2]])
    if swapped:
        assert [record.dynamic for record in tfra_compat.explain()] == [True]
