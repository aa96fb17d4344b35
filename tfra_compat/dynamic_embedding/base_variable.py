"""The rows of a `Variable`, which is all that its lookups, policies and loaders need of it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding import steps
from tfra_compat.explicit import Table
from tfra_compat.explicit.inputs import check_fit, tensor_of


class BaseVariable(internals.Trackable):
    def __init__(self, table: Table, trainable: bool, checkpoint: bool, is_in_redis: bool) -> None:
        self._table = table
        self._slot: str | None = None
        self._slots_by_optimizer: Any = weakref.WeakKeyDictionary()
        self._track_trackable(table, "table")

        self.name, self.key_dtype, self.value_dtype = table.name, table.key_dtype, table.dtype
        self.dim, self.devices, self.shard_num = table.dim, list(table.devices), len(table.devices)
        self.trainable, self.checkpoint = trainable, checkpoint
        self.restrict_policy: Any = None
        jobs = {tf.DeviceSpec.from_string(device).job for device in self.devices}
        self._is_in_this_process = not is_in_redis and jobs <= {None, "localhost"}
        # For missing_gradients.py. Variables and tensors cannot be hashed, so these go by `id`.
        self._wrappers: Any = weakref.WeakValueDictionary()
        self._untaped_rows: Any = weakref.WeakValueDictionary()
        # Hooks ask for the size once a MonitoredSession has finalized the graph.
        self._ready_sizes: dict[int | None, tf.Tensor] = {}
        if not tf.executing_eagerly_outside_functions():
            with tf.init_scope(), tf.name_scope("table_size"):
                self._ready_sizes = {at: table.size(at) for at in (None, *range(self.shard_num))}

    def lookup(self, keys: Any, return_exists: bool = False, name: str | None = None) -> Any:
        """The rows of `keys`, with no gradient, and on request whether each key is there."""
        find = self._table.find_with_exists if return_exists else self._table.find
        with tf.name_scope(name, "lookup"):
            return find(keys, self._slot)

    def upsert(self, keys: Any, values: Any, name: str | None = None) -> Any:
        with tf.name_scope(name, "upsert"):
            return self._table.upsert(keys, values, self._slot)

    def accum(
        self, keys: Any, old_values: Any, new_values: Any, exists: Any, name: str | None = None
    ) -> Any:
        """Adds `new_values - old_values` to the keys that `exists` marks, and inserts the others.

        A key that has come or gone since `exists` was read is left alone.
        """
        with tf.name_scope(name, "accum"):
            keys = self._as_keys(keys)
            old, new = (
                tensor_of(each, self.value_dtype, "values", self.name)
                for each in (old_values, new_values)
            )
            expected = tf.reshape(tf.convert_to_tensor(exists, tf.bool), [tf.size(keys)])
            old, new = (tf.reshape(rows, [tf.size(keys), self.dim]) for rows in (old, new))
            keys = tf.reshape(keys, [-1])
            _, present = self.lookup(keys, return_exists=True)
            known, fresh = expected & present, ~expected & ~present
            return tf.group(
                self._add(keys[known], (new - old)[known]), self.upsert(keys[fresh], new[fresh])
            )

    def remove(self, keys: Any, name: str | None = None) -> Any:
        """Drops the rows of `keys`, with their optimizer slots."""
        with tf.name_scope(name, "remove"):
            return self._whole_rows("remove").remove(keys)

    def clear(self, name: str | None = None) -> Any:
        with tf.name_scope(name, "clear"):
            return self._whole_rows("clear").clear()

    def export(self, name: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """All keys and their rows, in no particular order."""
        with tf.name_scope(name, "export"):
            return self._table.export(self._slot)

    def size(self, index: int | None = None, name: str | None = None) -> tf.Tensor:
        """The number of rows in the table, or in its shard `index`."""
        if index in self._ready_sizes and tf.get_default_graph().finalized:
            return self._ready_sizes[index]
        with tf.name_scope(name, "size"):
            return self._table.size(index)

    # For the other modules of this package.

    @property
    def _status(self) -> BaseVariable | None:
        """The table in which the policy keeps its notes."""
        status = self.restrict_policy and self.restrict_policy.status
        return status if isinstance(status, BaseVariable) else None

    def _as_keys(self, ids: Any) -> tf.Tensor:
        check_fit(ids, self.key_dtype, "keys", self.name)
        keys = tf.convert_to_tensor(ids, dtype_hint=self.key_dtype)
        if keys.dtype != self.key_dtype:
            raise TypeError(
                f"the table '{self.name}' has {self.key_dtype.name} keys, "
                f"but the ids are {keys.dtype.name}"
            )
        return keys

    def _add(self, keys: Any, deltas: Any) -> Any:
        return self._table.accumulate(keys, deltas, self._slot)

    def _apply_step(
        self, optimizer: Any, step: steps.Step, scope: str, keys: Any, gradients: Any
    ) -> Any:
        slots = {f"{scope}/{slot}": initial for slot, initial in step.slots.items()}
        for slot, initial in slots.items():
            self._table.add_slot(slot, initial)
        self._slots_by_optimizer.setdefault(optimizer, set()).update(slots)
        return self._noted(keys, steps.run(step, self._table, [*slots], keys, gradients))

    def _store_rows(self, keys: Any) -> Any:
        """Gives the keys that have no row their initial one, and undoes no step that runs too."""
        keys = tf.reshape(keys, [-1])
        if not self.value_dtype.is_floating:
            return self._noted(keys, self.upsert(keys, self.lookup(keys)))
        zeros = tf.zeros([tf.size(keys), self.dim], self.value_dtype)
        return self._noted(keys, self._add(keys, zeros))

    def _noted(self, keys: Any, update: Any) -> Any:
        """The update, together with the policy's note of it."""
        notes = (
            [self.restrict_policy.apply_update(tf.unique(keys).y)] if self.restrict_policy else []
        )
        return tf.group(update, *notes)

    def _scale_rows(self, keys: Any, factor: tf.Tensor) -> Any:
        keys = tf.unique(keys).y
        factors = tf.fill([tf.size(keys), self.dim], tf.cast(factor, self.value_dtype))
        return self._table.apply("mul", keys, factors)

    def _load_rows(self, prefix: str, saved_name: str, slots: Mapping[str, str]) -> Any:
        return tf.group(self._whole_rows("warm_start").restore(prefix, saved_name, slots))

    def _companion(self, name: str, dtype: tf.DType) -> BaseVariable:
        """A table of one value per key, which is kept and saved as this one is."""
        raise NotImplementedError

    def _view_of(self, slot: str) -> Any:
        """A slot, as a table."""
        raise NotImplementedError

    def _whole_rows(self, action: str) -> Table:
        if self._slot is not None:
            raise TypeError(f"'{self.name}' is a slot, and goes with its row: {action} its table")
        return self._table
