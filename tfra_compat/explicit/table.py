"""A hash table of rows, in shards on devices."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.explicit import inputs
from tfra_compat.explicit.initial import initial_of
from tfra_compat.explicit.location import devices_of, location_of
from tfra_compat.explicit.objects import TrackedShards
from tfra_compat.explicit.saver import TableSaveable
from tfra_compat.explicit.shard import (
    WEIGHTS,
    Column,
    Shard,
    ShardSpec,
    restore_shards,
    save_shards,
)
from tfra_compat.native import ops

_NAMES = ("tfra_compat", "table names")

# The backward pass of a tf.function asks for the gradient of every op that takes a resource.
for _op in ("Find", "FindWithExists", "Export", "TopK", "Sample"):
    tf.no_gradient(f"TfraCompatShard{_op}")

# AutoGraph would spend seconds on code that has no control flow on tensors.
as_written = tf.autograph.experimental.do_not_convert


class Table(TrackedShards):
    """Maps keys to rows of `dim` values, in graphs, eagerly and in `tf.function`.

    Every int64 or string is a key. A key that was never written reads its initial row, always the
    same one, and reading never inserts. Keys may have any shape. Writes return an op in a graph.

    Args:
      name: Its name in errors and in the checkpoints of a Saver. Unique within a v1 graph.
      initializer: A scalar, a row, or a function of a shape. The default is zeros.
      devices: One for each shard. By default there is one, where a variable would be.
      storage: "memory" or a Redis URL.
      checkpoint: Whether Savers and object checkpoints hold it.
      shared_as: Makes it one table for the whole process, under its name. All who share it must
        give the same description here.
      max_rows: A limit on all shards together, for a table without strings. Beyond it, the rows
        that were updated least recently ("lru") or least often ("lfu") are evicted. A restore
        counts anew.
      is_unnamed: The name is a default, which other eager tables may have too. Tables of one name
        otherwise draw the same random rows.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        key_dtype: Any = tf.int64,
        dtype: Any = tf.float32,
        initializer: Any = None,
        devices: Sequence[str] | None = None,
        storage: str = "memory",
        checkpoint: bool = True,
        shared_as: str | None = None,
        max_rows: int | None = None,
        evict: str = "lru",
        is_unnamed: bool = False,
    ) -> None:
        key_dtype, dtype = tf.as_dtype(key_dtype), tf.as_dtype(dtype)
        inputs.check_declaration(name, dim, key_dtype, dtype)
        if max_rows is not None and (
            max_rows < len(devices or [""]) or tf.string in (key_dtype, dtype)
        ):
            raise ValueError(
                f"Table '{name}' can have a limit on its rows only if it holds no strings, and the "
                "limit leaves a row for each shard."
            )
        self.name, self.dim, self.key_dtype, self.dtype = name, int(dim), key_dtype, dtype
        self._slots: dict[str, Column] = {}
        location, keeps_live_rows = location_of(storage)
        initial = initial_of(initializer, name, self.dim, dtype, is_unnamed and storage == "memory")
        with tf.init_scope(), tf.name_scope(None):
            self.devices = devices_of(name, devices)
            in_graph = not tf.executing_eagerly()
            if in_graph and shared_as is None:
                _claim(name)
            # Two eager tables may have one name, and still go into one SavedModel.
            unique = name if in_graph or shared_as is not None else f"{name}_{uuid.uuid4().hex}"
            self._spec = ShardSpec(
                table=name,
                unique_name=unique,
                dim=self.dim,
                key_dtype=key_dtype.name,
                dtype=dtype.name,
                initial=initial.values,
                initial_is_row=initial.is_row,
                declared_rows=initial.declared_rows,
                shards=len(self.devices),
                number=0,
                storage=location,
                keeps_live_rows=keeps_live_rows,
                shared_as=shared_as,
                checkpoint=checkpoint,
                max_rows=max_rows or 0,
                evict=evict,
            )
            super().__init__(
                [Shard(self._spec._replace(number=i), at) for i, at in enumerate(self.devices)]
            )
            if in_graph and checkpoint:
                tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, self.saveable)

    @functools.cached_property
    def saveable(self) -> TableSaveable:
        """For the `var_list` of a Saver."""
        return TableSaveable(self.shards, self._saved_columns)

    @property
    def handles(self) -> list[tf.Tensor]:
        return [shard.resource_handle for shard in self.shards]

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(self._slots)

    def add_slot(self, name: str, initial_value: float = 0.0) -> None:
        """Declares a second value for every key, such as the state of an optimizer."""
        if not name or self.dtype == tf.string:
            raise ValueError(
                f"Table '{self.name}': a slot needs a name, and values that are numbers."
            )
        column = Column(name, np.array(initial_value, self.dtype.as_numpy_dtype).tobytes())
        if self._slots.setdefault(name, column) != column:
            raise ValueError(f"Slot '{name}' of table '{self.name}' has another initial value.")

    def as_keys(self, keys: Any) -> tf.Tensor:
        if getattr(keys, "dtype", None) == tf.int32 and self.key_dtype == tf.int64:
            return tf.cast(keys, tf.int64)
        return inputs.tensor_of(keys, self.key_dtype, "keys", self.name)

    @as_written
    def shard_of(self, keys: Any) -> tf.Tensor:
        return ops.tfra_compat_shard_of(
            self.as_keys(keys), declared_rows=self._spec.declared_rows, shards=len(self.shards)
        )

    @as_written
    def find(self, keys: Any, slot: str | None = None) -> tf.Tensor:
        """Rows of shape `keys.shape + [dim]`. They have no gradient."""
        return self._find(keys, slot, lambda *a, **k: [ops.tfra_compat_shard_find(*a, **k)])[0]

    @as_written
    def find_with_exists(self, keys: Any, slot: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        rows, exists = self._find(keys, slot, ops.tfra_compat_shard_find_with_exists)
        return rows, exists

    @as_written
    def upsert(self, keys: Any, values: Any, slot: str | None = None) -> Any:
        """Sets rows. Of equal keys, the last counts."""
        return self._update("assign", keys, values, [slot])

    @as_written
    def accumulate(self, keys: Any, deltas: Any, slot: str | None = None) -> Any:
        return self._update("add", keys, deltas, [slot])

    @as_written
    def apply(
        self,
        rule: str,
        keys: Any,
        gradients: Any,
        scalars: Sequence[Any] = (),
        slots: Sequence[str] = (),
        flag: bool = False,
        column: str | None = None,
    ) -> Any:
        """Runs a rule of kernels/table/rules.h once for each key, on the sum of its gradients.

        The slot `column` takes the place of the weights.
        """
        return self._update(rule, keys, gradients, [column, *slots], scalars, flag)

    @as_written
    def remove(self, keys: Any) -> Any:
        parts = self._split(self.as_keys(keys))
        return _group(self._on_shards(ops.tfra_compat_shard_remove, *parts))

    @as_written
    def clear(self, shard: int | None = None) -> Any:
        return _group(self._on_shards(ops.tfra_compat_shard_clear, only=shard))

    @as_written
    def size(self, shard: int | None = None) -> tf.Tensor:
        return tf.add_n(self._on_shards(ops.tfra_compat_shard_size, only=shard))

    @as_written
    def export(
        self, slot: str | None = None, shard: int | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        attrs = {"key_dtype": self.key_dtype, "dtype": self.dtype, **self._columns([slot])}
        parts = self._on_shards(ops.tfra_compat_shard_export, only=shard, dim=self.dim, **attrs)
        keys, rows = zip(*parts)
        return tf.concat(keys, 0), tf.concat(rows, 0)

    @as_written
    def save(self, prefix: Any, name: str | None = None) -> tf.Tensor:
        """Writes a checkpoint of this table alone, with all its slots. Returns the prefix."""
        listing = [(shard, self._saved_columns(name)) for shard in self.shards]
        parts = save_shards(tf.strings.join([prefix, "-part"]), listing, all_slots=True)
        with tf.device(self.shards[0].device):
            merged = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
            )
            with tf.control_dependencies([] if tf.executing_eagerly() else [merged]):
                return tf.identity(prefix)

    @as_written
    def restore(
        self,
        prefix: Any,
        name: str | None = None,
        slots: Mapping[str, str] | None = None,
        merge: bool = False,
        all_slots: bool = False,
    ) -> Any:
        """Loads the table `name` from a checkpoint of ours or of TFRA, or from TFRA's raw files.

        Args:
          slots: For each slot to load, its name in the checkpoint. By default the declared ones
            are loaded, from `<name>/<slot>`. The others start anew.
          merge: Keep the keys that the checkpoint lacks.
          all_slots: Also load whatever other slots a checkpoint of ours has.
        """
        columns = self._saved_columns(name)
        if slots is not None:
            columns = {WEIGHTS: columns[WEIGHTS]}
            columns.update((self._column(slot), saved) for slot, saved in slots.items())
        listing = [(shard, columns) for shard in self.shards]
        return _group(restore_shards(prefix, listing, merge=merge, all_slots=all_slots))

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        # Lets a Saver take the table itself, and the assertions of a restore notice it.
        return {"table": lambda name=None: self.saveable} if self._spec.checkpoint else {}

    def _saved_columns(self, name: str | None = None) -> dict[Column, str]:
        name = name or self.name
        return {WEIGHTS: name, **{c: f"{name}/{c.name}" for c in self._slots.values()}}

    def _column(self, slot: str | None) -> Column:
        if slot is not None and slot not in self._slots:
            raise ValueError(f"Table '{self.name}' has no slot '{slot}'.")
        return WEIGHTS if slot is None else self._slots[slot]

    def _columns(self, slots: Sequence[str | None]) -> dict[str, Any]:
        names, initials = zip(*map(self._column, slots))
        return {"columns": names, "initials": initials}

    def _on_shards(
        self, op: Any, *parts: Sequence[tf.Tensor], only: int | None = None, **arguments: Any
    ) -> list[Any]:
        """Runs `op` on the device of each shard, with its handle and its entry of each part."""
        if only is not None and not 0 <= only < len(self.shards):
            raise ValueError(f"Table '{self.name}' has no shard {only}.")
        results = []
        for shard in self.shards if only is None else [self.shards[only]]:
            own = [each[shard.spec.number] for each in parts]
            with tf.device(shard.device), _waiting_directly():
                results.append(op(shard.resource_handle, *own, **arguments))
        return results

    def _split(self, keys: tf.Tensor, *others: tf.Tensor) -> list[list[tf.Tensor]]:
        """For each tensor, its part for each shard."""
        if len(self.shards) == 1:
            return [[tensor] for tensor in (keys, *others)]
        shards = self.shard_of(keys)
        return [tf.dynamic_partition(each, shards, len(self.shards)) for each in (keys, *others)]

    def _find(self, keys: Any, slot: str | None, op: Any) -> Sequence[tf.Tensor]:
        keys = self.as_keys(keys)
        attrs = {"dtype": self.dtype, "dim": self.dim, **self._columns([slot])}
        attrs["remote"] = self._spec.storage != "memory"
        if len(self.shards) == 1:
            return self._on_shards(op, [keys], **attrs)[0]
        flat = tf.reshape(keys, [-1])
        parts, positions = self._split(flat, tf.range(tf.size(flat)))
        found = self._on_shards(op, parts, **attrs)
        results = []
        for by_shard, row_shape in zip(zip(*found), ([self.dim], [])):
            shape = tf.concat([tf.shape(keys), tf.constant(row_shape, tf.int32)], 0)
            results.append(tf.reshape(tf.dynamic_stitch(positions, by_shard), shape))
            results[-1].set_shape(keys.shape.concatenate(row_shape))
        return results

    def _update(
        self,
        rule: str,
        keys: Any,
        operands: Any,
        slots: Sequence[str | None],
        scalars: Sequence[Any] = (),
        flag: bool = False,
    ) -> Any:
        keys = self.as_keys(keys)
        operands = inputs.tensor_of(operands, self.dtype, "values", self.name)
        shape = keys.shape.concatenate([self.dim])
        if not shape.is_compatible_with(operands.shape):
            raise ValueError(
                f"The values of table '{self.name}' must have shape {shape} to match their keys, "
                f"not {operands.shape}."
            )
        attrs = {"rule": rule, "flag": flag, "scalars": inputs.doubles(scalars)}
        attrs.update(self._columns(slots), remote=self._spec.storage != "memory")
        parts = self._split(keys, operands)
        return _group(self._on_shards(ops.tfra_compat_shard_update, *parts, **attrs))


def _claim(name: str) -> None:
    names = tf.get_collection_ref(_NAMES)
    if name in names:
        raise ValueError(f"This graph already has a table named '{name}'.")
    names.append(name)


def _waiting_directly() -> AbstractContextManager[Any]:
    """Has the next op wait for the enclosing control dependencies, whatever its inputs do.

    TensorFlow leaves them off an op if one of its inputs has them, and Grappler drops those of a
    Reshape's shape when it finds that the Reshape changes nothing.
    """
    gate = None if tf.executing_eagerly() else tf.no_op()
    return tf.control_dependencies([gate] if gate is not None and gate.control_inputs else [])


def _group(writes: list[Any]) -> Any:
    if tf.executing_eagerly():
        return None
    return writes[0] if len(writes) == 1 else tf.group(writes)
