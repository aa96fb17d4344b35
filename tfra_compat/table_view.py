"""tfra_compat.table(): graph ops on the rows of a swapped variable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import PartitionedVariable, Variable
from tfra_compat.lowering.discover.tables import whole_name
from tfra_compat.native import ops
from tfra_compat.records import COUNTS, FIGURES


class TableView:
    """The rows of one variable, over all its partitions.

    Keys are int64: the ids, or what `keys_of` makes of original values. Running any of these ops
    on a variable that stayed static is an error that says why it did.
    """

    def __init__(self, variable: Any) -> None:
        is_split = isinstance(variable, (PartitionedVariable, list, tuple))
        parts = list(variable) if is_split else [variable]
        if not parts or not all(isinstance(part, Variable) for part in parts):
            raise TypeError(f"tfra_compat.table takes a variable, not {variable!r}")
        if tf.executing_eagerly():
            raise RuntimeError("tfra_compat.table makes graph ops. Call it while building a graph")
        self._name = _name_of_whole(parts)
        self._parts = parts
        self._dtype = parts[0].dtype.base_dtype
        self._row_shape = parts[0].shape[1:]

    def size(self) -> tf.Tensor:
        """How many rows `export` would give."""
        [size] = self._call("size", results=[tf.int64]).outputs
        size.set_shape([])
        return size

    def stats(self) -> dict[str, tf.Tensor]:
        """The figures that TensorBoard shows, as scalars by name. See docs/policies.md."""
        [values] = self._call("stats", results=[tf.float64]).outputs
        values.set_shape([len(FIGURES)])
        return {
            name: tf.cast(value, tf.int64) if name in COUNTS else value
            for name, value in zip(FIGURES, tf.unstack(values))
        }

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys and rows that were written, in no particular order.

        In a table keyed by ids, that includes the rows that came from a static checkpoint.
        """
        keys, rows = self._call("export", results=[tf.int64, self._dtype]).outputs
        keys.set_shape([None])
        rows.set_shape([None, *self._row_shape])
        return keys, rows

    def upsert(self, keys: Any, values: Any) -> tf.Operation:
        """Sets the rows of `keys`. Their optimizer slots stay as they are."""
        values = tf.convert_to_tensor(values, preferred_dtype=self._dtype)
        if values.dtype != self._dtype:
            raise TypeError(f"'{self._name}' holds {self._dtype.name}, not {values.dtype.name}")
        return self._call("upsert", [_as_keys(keys), values])

    def remove(self, keys: Any) -> tf.Operation:
        """Forgets the rows of `keys`, with their slots, and those of their former buckets."""
        return self._call("remove", [_as_keys(keys)])

    def keys_of(self, values: Any, field: str | int = "") -> tf.Tensor:
        """The keys of original values: strings or integers, as the model's hash gets them.

        A table with several fields needs the name of one, or its first row.
        """
        return self._keys_and_sources(values, field)[0]

    def rows(self, values: Any, field: str | int = "") -> tuple[tf.Tensor, tf.Tensor]:
        """What the model looks up for original values, and its source: own, bucket or initial."""
        keys, sources = self._keys_and_sources(values, field)
        [rows] = self._call("rows", [keys], [self._dtype]).outputs
        [levels] = self._call("levels", [keys], [tf.int32]).outputs
        shape = tf.concat([tf.shape(keys), tf.constant(self._row_shape.as_list(), tf.int32)], 0)
        rows, levels = tf.reshape(rows, shape), tf.reshape(levels, tf.shape(keys))
        rows.set_shape(keys.shape.concatenate(self._row_shape))
        levels.set_shape(keys.shape)
        return rows, tf.gather(sources, levels)

    def forget(self, values: Any, field: str | int = "") -> tf.Tensor:
        """As `remove`, for original values. Gives how many of them did not read an initial row."""
        [matched] = self._call("forget", [self.keys_of(values, field)], [tf.int64]).outputs
        matched.set_shape([])
        return matched

    def clear(self) -> tf.Operation:
        """Forgets every row, with its slots."""
        return self._call("clear")

    def _keys_and_sources(self, values: Any, field: str | int) -> tuple[tf.Tensor, tf.Tensor]:
        """The second says for each level of a table whose row a value reads there."""
        values = tf.convert_to_tensor(values, preferred_dtype=tf.int64)
        if values.dtype not in (tf.string, tf.int32, tf.int64):
            raise TypeError(f"values must be strings, int32 or int64, not {values.dtype.name}")
        values = values if values.dtype == tf.string else tf.cast(values, tf.int64)
        keys, sources = self._call("keys_of", [values], [tf.int64, tf.string], str(field)).outputs
        keys.set_shape(values.shape)
        sources.set_shape([3])
        return keys, sources

    def _call(
        self,
        method: str,
        arguments: Sequence[tf.Tensor] = (),
        results: Sequence[tf.DType] = (),
        field: str = "",
    ) -> tf.Operation:
        variables = [getattr(part, "handle", None) for part in self._parts]
        if variables[0] is None:
            variables = [part.value() for part in self._parts]
        made = ops.tfra_compat_table_call(
            variables,
            list(arguments),
            Tresults=list(results),
            method=method,
            field=field,
            name=f"table_{method}",
        )
        return made[0].op if results else made


def _name_of_whole(parts: list[Any]) -> str:
    """Each key belongs to one partition, so a view of some would pass over the other keys."""
    splits = [getattr(part, "_save_slice_info", None) for part in parts]
    names = {
        split.full_name if split else whole_name(part.name.partition(":")[0])
        for split, part in zip(splits, parts)
    }
    name = min(names)
    size = sum(part.shape.num_elements() or 0 for part in parts)
    if len(names) > 1 or len({part.name for part in parts}) < len(parts):
        raise ValueError(f"tfra_compat.table takes one variable, not {[p.name for p in parts]}")
    if splits[0] and size < math.prod(splits[0].full_shape):
        raise ValueError(
            f"tfra_compat.table got only some partitions of '{name}', and would miss the keys of "
            "the others. Give it the partitioned variable, or a list of all its partitions"
        )
    return name


def _as_keys(keys: Any) -> tf.Tensor:
    keys = tf.convert_to_tensor(keys, preferred_dtype=tf.int64)
    if keys.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"keys must be int32 or int64, not {keys.dtype.name}")
    return tf.cast(keys, tf.int64)
