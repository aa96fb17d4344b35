"""Keeps tf-slim 1.1.0 working on the TensorFlow and NumPy that came after it.

tf-slim looks all of this up at call time, so it is not imported here and may be imported later.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.internals import array_ops, control_flow_ops, normalization, ops, variable_scope
from tfra_compat.patches.checkpoint_reader import holds_as_table
from tfra_compat.patches.ledger import Set, Wrap


def patches() -> list[Wrap | Set]:
    return [
        *moved_names(),
        # TensorFlow looks for its batch norm under a name that no Keras has.
        Set(normalization, "normalization", tf.layers),
        Wrap(tf.train, "NewCheckpointReader", ["filepattern"], _open_reader),
        Wrap(tf.train.Saver, "__init__", ["self"], _make_saver),
    ]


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
    ]


def _is_called_by(function: str) -> bool:
    caller = sys._getframe(3)  # After this frame come the wrapper's and the ledger's.
    name = caller.f_globals.get("__name__"), caller.f_code.co_name
    return name == ("tf_slim.ops.variables", function)


def _make_saver(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """This Saver only restores, but a save op in the V1 format would make tables keep buckets."""
    if _is_called_by("assign_from_checkpoint_fn"):
        kwargs["write_version"] = tf.train.SaverDef.V2
    original(*args, **kwargs)


def _open_reader(original: Callable[..., Any], filepattern: Any) -> Any:
    reader = original(filepattern)
    return _SlimReader(reader, filepattern) if _is_called_by("assign_from_checkpoint") else reader


class _SlimReader:
    """The reader of `assign_from_checkpoint`, which feeds each variable its slice of a tensor.

    A tensor has no place for most keys, and its slices ignore how `mod` partitions hold ids. So
    tables and partitions are restored by ops instead. Users may have bound the function under any
    name, which leaves its own lists as the one place to do that.
    """

    def __init__(self, reader: Any, path: Any) -> None:
        self._reader, self._path = reader, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_tensor(self, name: str) -> Any:
        slim = sys._getframe(1).f_locals
        if {"grouped_vars", "assign_ops"} <= slim.keys():
            variables = slim["grouped_vars"][name]
            if holds_as_table(self._reader, name) or self._are_partitions(name, variables):
                slim["assign_ops"].extend(self._restore(name, each) for each in variables)
                slim["grouped_vars"][name] = []
                return None
        value = self._reader.get_tensor(name)
        return value.view(_SlicedByList) if isinstance(value, np.ndarray) else value

    def _are_partitions(self, name: str, variables: list[Any]) -> bool:
        # A feed would also convert the type, which a restore does not.
        dtype = self._reader.get_variable_to_dtype_map()[name]
        return all(each._save_slice_info and each.dtype.base_dtype == dtype for each in variables)

    def _restore(self, name: str, variable: Any) -> Any:
        part = variable._save_slice_info
        shape = tf.TensorShape(part.full_shape if part else variable.shape)
        saved = self._reader.get_variable_to_shape_map()[name]
        if not shape.is_compatible_with(saved):
            raise ValueError(f"{name} was saved with shape {saved}, but the variable has {shape}")
        with tf.device(variable.device), tf.device("/cpu:0"):
            (value,) = tf.raw_ops.RestoreV2(
                prefix=self._path,
                tensor_names=[name],
                shape_and_slices=[part.spec if part else ""],
                dtypes=[variable.dtype.base_dtype],
            )
        value.set_shape(variable.shape)
        return variable.assign(value).op


class _SlicedByList(np.ndarray):
    """tf-slim cuts out a partition with a list of slices, which NumPy now refuses."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list) and all(isinstance(each, slice) for each in index):
            index = tuple(index)
        return np.asarray(self)[index]
