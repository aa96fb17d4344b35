import importlib
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as v1
import tensorflow.compat.v2 as v2
from tensorflow.python.ops import array_ops

import tfra_compat
from tfra_compat import tf1
from tfra_compat.patches import ledger

STACK_HAS_NOT_MOVED = v1.stack.__module__ == array_ops.__name__


def run_as(module_name, source):
    names = {"__name__": module_name}
    exec(source, names)
    return names


def behaviours():
    return {
        "eager": v1.executing_eagerly_outside_functions(),
        "resource variables": v1.resource_variables_enabled(),
        "control flow": v1.control_flow_v2_enabled(),
        "shapes": isinstance(v1.TensorShape([1])[0], int),
        "tf2": v2.__internal__.tf2.enabled(),
    }


def test_behaviour_is_tf1():
    assert tf.get_variable("w", [2]).op.type == "VariableV2"
    assert tf.cond(tf.placeholder(tf.bool), lambda: 1.0, lambda: 2.0).op.type == "Merge"
    assert tf.zeros([3]).shape[0].value == 3


def test_version_is_that_of_the_namespace():
    assert tf.__version__ == tf.VERSION == tf.version.VERSION == "1.15.5"
    assert tf.compat.v1.__version__ == tf.compat.v2.__version__ != "1.15.5"


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from tensorflow import Session as x", "v1.Session"),
        ("from tensorflow import *; x = placeholder", "v1.placeholder"),
        ("import tensorflow.train as x", "v1.train"),
        ("from tensorflow.train import AdamOptimizer as x", "v1.train.AdamOptimizer"),
        ("from tensorflow.nn.rnn_cell import GRUCell as x", "v1.nn.rnn_cell.GRUCell"),
        ("from tensorflow.keras.layers import LSTM as x", "v1.keras.layers.LSTM"),
        ("from tensorflow.estimator import DNNClassifier as x", "v1.estimator.DNNClassifier"),
        ("import tensorflow.compat.v1 as x", "v1"),
        ("import tensorflow.contrib.slim as x", "tf.contrib.slim"),
        ("from tensorflow.contrib import layers as x", "tf.contrib.layers"),
        ("from tensorflow.contrib.layers import *; x = batch_norm", "tf_slim.batch_norm"),
        (
            "from tensorflow.contrib.layers.python.layers import batch_norm as x",
            "tf_slim.batch_norm",
        ),
        ("from tensorflow.contrib.slim.python.slim.learning import train as x", "slim_train"),
        ("from tensorflow.contrib.slim.nets import vgg as x", "tf_slim.nets.vgg"),
        ("from tensorflow.python.ops.array_ops import stack as x", "v1.stack"),
        ("from tensorflow.python.util import nest; x = nest.is_sequence([])", "True"),
    ],
)
def test_import_statement(statement, expected):
    found = run_as("trainer.model", statement)["x"]
    tf_slim = importlib.import_module("tf_slim")
    known = {"tf": tf, "v1": v1, "tf_slim": tf_slim, "slim_train": tf_slim.learning.train}
    assert found is eval(expected, known)


@pytest.mark.parametrize(
    ("module_name", "expected"),
    [
        ("__main__", v1),
        ("keras_model", v1),
        ("tensorflow_deepfm.model", v1),
        ("keras.src.layers", v2),
        ("tensorflow_estimator.python", v2),
        ("tensorboard", v2),
        ("tfra_compat.lowering", v2),
    ],
)
def test_libraries_keep_tensorflow_2(module_name, expected):
    source = "import tensorflow as tf; from tensorflow import where; x = tf.Variable, where"
    assert run_as(module_name, source)["x"] == (expected.Variable, expected.where)


def test_functions_that_autograph_converts_see_tf1():
    def log(x):
        return getattr(tf, "log")(tf.to_float(x))  # noqa: B009

    value = tf.data.Dataset.range(1, 2).map(log).make_one_shot_iterator().get_next()
    with tf.Session() as session:
        assert session.run(value) == 0


def test_listing_matches_what_is_there():
    assert {"Session", "contrib"} <= set(dir(tf))
    assert "optimizers" not in dir(tf)
    with pytest.raises(AttributeError, match="'optimizers' in TF1 mode"):
        _ = tf.optimizers


def test_a_users_own_patches_do_not_reach_libraries():
    with mock.patch.object(tf, "where", "patched"):
        assert tf.where == "patched"
        assert run_as("keras", "from tensorflow import where")["where"] is v2.where
    assert tf.where is v1.where


def test_uninstall_leaves_nothing_behind():
    tf1.uninstall()
    keras_2 = importlib.import_module("tensorflow.keras")
    before = behaviours(), list(sys.meta_path), ledger.active(), type(tf), dict(vars(tf))
    assert all(behaviours().values())

    tf1.install()
    tf1.install()
    assert importlib.import_module("tensorflow.keras") is not keras_2
    importlib.import_module("tensorflow.contrib.slim")
    assert not any(behaviours().values())
    tf1.uninstall()

    assert (behaviours(), sys.meta_path, ledger.active(), type(tf), vars(tf)) == before
    assert sys.modules["tensorflow.keras"] is keras_2
    assert not [name for name in sys.modules if name.startswith("tensorflow.contrib")]
    assert not hasattr(tf, "Session")


def test_uninstall_keeps_what_the_program_had_turned_off():
    tf1.uninstall()
    v1.disable_control_flow_v2()
    before = behaviours()
    tf1.install()
    tf1.uninstall()
    after = behaviours()
    v1.enable_control_flow_v2()
    assert after == before


@pytest.mark.parametrize("order", [(tf1, tfra_compat), (tfra_compat, tf1)], ids=["tf1", "swap"])
def test_the_swap_and_tf1_mode_come_off_in_either_order(order):
    tfra_compat.install()
    order[0].uninstall()
    assert array_ops.stack is v1.stack
    order[1].uninstall()
    assert hasattr(array_ops, "stack") == STACK_HAS_NOT_MOVED


def test_numpy_has_its_old_aliases():
    assert (np.float, np.int, np.object, np.str) == (float, int, object, str)
    assert np.zeros(1, np.bool).dtype == bool
    assert np.asscalar(np.product(np.array([2, 3], np.float_))) == 6
    tf1.uninstall()
    assert not hasattr(np, "float")


def test_uninstall_takes_the_names_back():
    from tensorflow.python import feature_column
    from tensorflow.python.framework import tensor_shape
    from tensorflow.python.keras import layers

    gone = importlib.import_module("tensorflow.python.feature_column.dense_features")
    assert tensor_shape.vector(3) == [3]
    tf1.uninstall()
    assert not hasattr(tensor_shape, "vector")
    assert not hasattr(feature_column, "dense_features")
    assert gone.__name__ not in sys.modules
    assert layers.Dense.__module__.startswith("tensorflow.python.keras")
