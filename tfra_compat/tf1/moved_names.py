"""Names under `tensorflow.python` that TF1 source imports, and TensorFlow 2 moved or renamed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python import pywrap_tensorflow
from tensorflow.python.feature_column import feature_column_v2
from tensorflow.python.framework import graph_util, indexed_slices, ops, tensor_shape
from tensorflow.python.layers import normalization
from tensorflow.python.ops import control_flow_ops, nn, random_ops, ref_variable, variables
from tensorflow.python.util import nest

from tfra_compat.patches import ledger, slim

_GROUP = "tf1"


def install(undo: ExitStack) -> None:
    # Each module gets a `__getattr__`, not the names themselves: `tfra_compat.install` sets some
    # of the same names, and the two may be undone in either order.
    ledger.apply(
        _GROUP,
        [
            ledger.Set(module, "__getattr__", _fallback(module, names))
            for module, names in _names_by_module().items()
        ],
    )
    undo.callback(ledger.undo, _GROUP)


def _names_by_module() -> dict[ModuleType, dict[str, Any]]:
    names: dict[ModuleType, dict[str, Any]] = collections.defaultdict(dict)
    for patch in slim.moved_names():
        names[patch.owner][patch.name] = patch.value
    for module, new_home, moved in [
        (control_flow_ops, tf, ["switch_case"]),
        (feature_column_v2, tf.compat.v2.__internal__.feature_column, ["FeatureColumn"]),
        (graph_util, tf.graph_util, ["convert_variables_to_constants"]),
        (nn, tf.nn, ["bidirectional_dynamic_rnn", "dynamic_rnn", "raw_rnn", "static_rnn"]),
        (normalization, tf.layers, ["BatchNormalization", "batch_normalization"]),
        (ops, indexed_slices, ["IndexedSlicesValue", "convert_to_tensor_or_indexed_slices"]),
        (ops, tf, ["register_tensor_conversion_function"]),
        (pywrap_tensorflow, tf.train, ["NewCheckpointReader"]),
        (random_ops, tf, ["random_crop"]),
        (variables, ref_variable, ["RefVariable"]),
        (variables, tf, ["is_variable_initialized"]),
    ]:
        names[module].update({name: getattr(new_home, name) for name in moved})
    names[nest]["is_sequence"] = nest.is_nested
    names[variables]["VariableV1"] = tf.Variable
    names[tensor_shape].update(
        scalar=lambda: tf.TensorShape([]),
        vector=lambda length: tf.TensorShape([length]),
        matrix=lambda rows, cols: tf.TensorShape([rows, cols]),
    )
    return names


def _fallback(module: ModuleType, names: Mapping[str, Any]) -> Callable[[str], Any]:
    previous = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if name in names:
            return names[name]
        if previous is not None:
            return previous(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    return look_up
