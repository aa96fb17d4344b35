"""Keeps tf-slim 1.1.0 working on the TensorFlow and NumPy that came after it.

tf-slim looks all of this up at call time, so it is not imported here and may be imported later.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops
from tensorflow.python.layers import normalization
from tensorflow.python.ops import array_ops, control_flow_ops, variable_scope

from tfra_compat.patches.ledger import Set, Wrap


def patches() -> list[Wrap | Set]:
    return [*moved_names(), Wrap(tf.train, "NewCheckpointReader", ["filepattern"], _open_reader)]


def moved_names() -> list[Set]:
    """The private names that tf-slim uses and TensorFlow has moved."""
    return [
        Set(ops, "IndexedSlices", tf.IndexedSlices),
        Set(ops, "Tensor", tf.Tensor),
        Set(array_ops, "stack", tf.stack),
        Set(array_ops, "unstack", tf.unstack),
        Set(control_flow_ops, "Assert", tf.Assert),
        Set(control_flow_ops, "case", tf.case),
        Set(control_flow_ops, "cond", tf.cond),
        Set(control_flow_ops, "while_loop", tf.while_loop),
        Set(variable_scope, "variable", tf.Variable),
        # TensorFlow 2.15 looks for this one in tf_keras, which it does not install.
        Set(normalization, "BatchNormalization", tf.layers.BatchNormalization),
    ]


def _open_reader(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`assign_from_checkpoint` cuts out a partition with a list of slices, which NumPy refuses."""
    reader = original(*args, **kwargs)
    caller = sys._getframe(2).f_globals.get("__name__")  # Frame 1 is the ledger's.
    return _SlimReader(reader) if caller == "tf_slim.ops.variables" else reader


class _SlimReader:
    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_tensor(self, name: str) -> Any:
        value = self._reader.get_tensor(name)
        return value.view(_SlicedByList) if isinstance(value, np.ndarray) else value


class _SlicedByList(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list) and all(isinstance(each, slice) for each in index):
            index = tuple(index)
        return np.asarray(self)[index]
