"""TFRA's `Variable`, on the package's own table."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding import (
    rank_parts,
    raw_files,
    registry,
    stock_saver,
    stock_warm_start,
)
from tfra_compat.dynamic_embedding.creators import CuckooHashTableCreator, KVCreator
from tfra_compat.dynamic_embedding.restrict import RestrictPolicy
from tfra_compat.dynamic_embedding.update_rules import Step, innermost
from tfra_compat.explicit import Table
from tfra_compat.explicit.inputs import check_fit, tensor_of
from tfra_compat.patches import explicit_tables

if TYPE_CHECKING:
    from tfra_compat.dynamic_embedding.trainable import TrainableWrapper


def default_partition_fn(keys: Any, shard_num: int) -> tf.Tensor:
    """The Horovod rank that owns each key, as TFRA has it."""
    keys = tf.convert_to_tensor(keys)
    if keys.dtype == tf.string:
        return tf.cast(tf.strings.to_hash_bucket_fast(keys, shard_num), tf.int32)
    return tf.cast(
        tf.bitwise.bitwise_and(keys, raw_files.routing_mask(keys.dtype)) % shard_num, tf.int32
    )


class Variable(internals.Trackable):
    """A hash table from keys to rows of `dim` values. Reading a key never adds it.

    Args:
      key_dtype: int64, int32 or string.
      value_dtype: A float type, which can be trained, or int8, int32, int64, bool or string.
      dim: The length of a row.
      devices: One device per shard. By default there is one shard, where a variable would be.
      partitioner: Divides keys between Horovod's ranks. It cannot divide them between `devices`.
      shared_name: Unused, as in TFRA.
      name: The table's name in checkpoints.
      initializer: What a key reads until it is written: a value, a row or an initializer.
      trainable: Whether lookups have a gradient.
      checkpoint: Whether checkpoints hold the table.
      init_size: A hint that is not needed: the table grows in small steps.
      kv_creator: Where the rows are kept.
      restrict_policy: The subclass of `RestrictPolicy` that `restrict` follows.
      bp_v2: Makes no difference. Rows are always updated in place, so workers lose no update.
    """

    def __init__(
        self,
        key_dtype: Any = tf.int64,
        value_dtype: Any = tf.float32,
        dim: int = 1,
        devices: str | Sequence[str] | None = None,
        partitioner: Callable[..., Any] = default_partition_fn,
        shared_name: str | None = None,
        name: str = "DynamicEmbedding_Variable",
        initializer: Any = None,
        trainable: bool = True,
        checkpoint: bool = True,
        init_size: int = 0,
        kv_creator: KVCreator | None = None,
        restrict_policy: type[RestrictPolicy] | None = None,
        bp_v2: bool = False,
    ) -> None:
        devices = [devices] if isinstance(devices, str) else list(devices or ())
        kv_creator = kv_creator or CuckooHashTableCreator()
        _check_arguments(devices, partitioner, kv_creator, restrict_policy)
        kept = {"checkpoint": checkpoint, **kv_creator._table_arguments(len(devices) or 1)}
        self._table = Table(name, dim, key_dtype, value_dtype, initializer, devices or None, **kept)
        self._slot: str | None = None
        self._slots_by_optimizer: Any = weakref.WeakKeyDictionary()
        self._track_trackable(self._table, "table")

        self.name, self.shared_name = name, shared_name or f"shared_name.{name}"
        self.key_dtype, self.value_dtype = self._table.key_dtype, self._table.dtype
        self.dim, self.devices = self._table.dim, list(self._table.devices)
        self.shard_num, self.partition_fn = len(self.devices), partitioner
        self.initializer, self.init_size = initializer, int(init_size)
        self.trainable, self.checkpoint, self.bp_v2 = trainable, checkpoint, bp_v2
        self.kv_creator = kv_creator
        jobs = {tf.DeviceSpec.from_string(device).job for device in self.devices}
        self._is_in_this_process = "storage" not in kept and jobs <= {None, "localhost"}
        self._by_name: dict[str, TrainableWrapper] = {}
        # For missing_gradients.py. Variables and tensors cannot be hashed, so these go by `id`.
        self._wrappers: Any = weakref.WeakValueDictionary()
        self._untaped_rows: Any = weakref.WeakValueDictionary()
        self._wrappers_were_listed = False

        self._part: rank_parts.PartOfRank | None = None
        # What a whole table restores a checkpoint's "part" into. It is not saved.
        self._whole: rank_parts.PartOfRank | None = rank_parts.PartOfRank(name, 0, 1)
        if kv_creator.saver:
            self._hold_part(kv_creator.saver.config.proc_rank, kv_creator.saver.config.proc_size)
        self.restrict_policy = restrict_policy(self) if restrict_policy else None
        if self._status:
            self._track_trackable(self._status, "status")
        registry.add(self)
        if not tf.executing_eagerly_outside_functions():
            explicit_tables.apply(
                stock_warm_start.select, stock_warm_start.initialize, stock_saver.build
            )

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
        with tf.name_scope(name, "size"):
            return self._table.size(index)

    def restrict(self, num_reserved: int, **kwargs: Any) -> Any:
        """Drops rows until `num_reserved` are left, as the `restrict_policy` chooses."""
        if self.restrict_policy is None:
            raise ValueError(f"the table '{self.name}' has no restrict_policy to restrict it by")
        return self.restrict_policy.apply_restriction(num_reserved, **kwargs)

    def get_slot_variables(self, optimizer: Any) -> list[Variable]:
        """The slots that `optimizer` keeps for this table, in the order of their names."""
        keras = tf.compat.v2.keras.optimizers
        if not isinstance(optimizer, (tf.train.Optimizer, keras.Optimizer, keras.legacy.Optimizer)):
            raise TypeError(f"get_slot_variables takes an optimizer, not {optimizer!r}")
        slots = self._slots_by_optimizer.get(innermost(optimizer), ())
        return [self._view_of(slot) for slot in sorted(slots)]

    @property
    def trainable_store(self) -> dict[str, TrainableWrapper]:
        """What stands for this table in its lookups, by their names."""
        self._wrappers_were_listed = True
        return self._by_name

    def get_trainable_by_name(self, name: str) -> TrainableWrapper | None:
        """What stands for this table in the lookups of that name."""
        return self.trainable_store.get(name)

    def save_to_file_system(
        self,
        dirpath: Any,
        proc_size: int = 1,
        proc_rank: int = 0,
        file_name_list: Sequence[str] | None = None,
        dirpath_env: str = "TFRA_SAVED_KV",
        append_to_file: bool = False,
        buffer_size: int = 4194304,
        name: str | None = None,
    ) -> Any:
        """Writes TFRA's raw files. The environment variable `dirpath_env` overrides `dirpath`."""
        if (part := self._part) and (proc_rank, proc_size) != (part.rank, part.ranks):
            raise ValueError(
                f"this rank holds only a part of the table '{self.name}'. Every rank must save its "
                f"own, this one with proc_size={part.ranks} and proc_rank={part.rank}"
            )
        with tf.name_scope(name, "save_to_file_system"):
            files = raw_files.Files(
                self, dirpath, dirpath_env, proc_size, proc_rank, file_name_list
            )
            return files.write(self._table, self._slot, append_to_file, buffer_size)

    def load_from_file_system(
        self,
        dirpath: Any,
        proc_size: int = 1,
        proc_rank: int = 0,
        file_name_list: Sequence[str] | None = None,
        dirpath_env: str = "TFRA_SAVED_KV",
        load_entire_dir: bool = False,
        buffer_size: int = 4194304,
        name: str | None = None,
    ) -> Any:
        """Upserts the rows in TFRA's raw files: this rank's, or all with `load_entire_dir`."""
        with tf.name_scope(name, "load_from_file_system"):
            files = raw_files.Files(
                self, dirpath, dirpath_env, proc_size, proc_rank, file_name_list
            )
            return files.read(load_entire_dir, buffer_size)

    # For the other modules of this package.

    @property
    def _status(self) -> Variable | None:
        """The table in which the policy keeps its notes."""
        status = self.restrict_policy and self.restrict_policy.status
        return status if isinstance(status, Variable) else None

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

    def _apply_step(self, optimizer: Any, step: Step, scope: str, keys: Any, gradients: Any) -> Any:
        slots = {f"{scope}/{slot}": initial for slot, initial in step.slots.items()}
        for slot, initial in slots.items():
            self._table.add_slot(slot, initial)
        self._slots_by_optimizer.setdefault(optimizer, set()).update(slots)
        updates = [self._table.apply(step.rule, keys, gradients, step.scalars, [*slots], step.flag)]
        if self.restrict_policy:
            updates.append(self.restrict_policy.apply_update(tf.unique(keys).y))
        return tf.group(updates)

    def _scale_rows(self, keys: Any, factor: tf.Tensor) -> Any:
        keys = tf.unique(keys).y
        factors = tf.fill([tf.size(keys), self.dim], tf.cast(factor, self.value_dtype))
        return self._table.apply("mul", keys, factors)

    def _load_rows(self, prefix: str, saved_name: str, slots: Mapping[str, str]) -> Any:
        return tf.group(self._whole_rows("warm_start").restore(prefix, saved_name, slots))

    def _companion(self, name: str, dtype: tf.DType) -> Variable:
        """A table of one value per key, which is kept and saved as this one is."""
        made = Variable(
            self.key_dtype,
            dtype,
            devices=self.devices,
            name=name,
            trainable=False,
            checkpoint=self.checkpoint,
            kv_creator=self.kv_creator,
        )
        registry.discard(made)
        return made

    def _hold_part(self, rank: int, ranks: int) -> None:
        """Says that each rank of a job holds other rows of this table."""
        if ranks == 1:
            return
        if not tf.executing_eagerly_outside_functions():
            raise NotImplementedError(
                f"proc_size={ranks}: a v1 Saver cannot tell the ranks' parts of '{self.name}' "
                "apart. Use save_to_file_system and load_from_file_system"
            )
        self._part, self._whole = rank_parts.PartOfRank(self.name, rank, ranks), None
        self._track_trackable(self._part, "part", overwrite=True)

    def _hold_part_of_horovod_rank(self, rank: int, ranks: int) -> None:
        self._hold_part(rank, ranks)
        if ranks > 1:
            self._table.check_save = rank_parts.check_that_all_ranks_save

    def _view_of(self, slot: str) -> Variable:
        view = copy.copy(self)
        view._slot, view.name, view.trainable = slot, f"{self.name}/{slot}", False
        view.restrict_policy, view._by_name = None, {}
        return view

    def _whole_rows(self, action: str) -> Table:
        if self._slot is not None:
            raise TypeError(f"'{self.name}' is a slot, and goes with its row: {action} its table")
        return self._table

    # TensorFlow's protocols for saving.

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        """For `Saver(var_list=[table])`. Object-based saving uses the next method instead."""
        tables = [self, self._status] if self._status else [self]
        return {each.name: each._table.saveable for each in tables}

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {}

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        return None

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        found = super()._lookup_dependency(name, *args, **kwargs)
        return self._whole if found is None and name == "part" else found

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "savedmodel":
            anchors = enumerate(self._by_name.values())
            children.update({f"anchor_{number}": anchor for number, anchor in anchors})
        return children


def _check_arguments(
    devices: list[str], partitioner: Any, kv_creator: Any, restrict_policy: Any
) -> None:
    for device in devices:
        if tf.DeviceSpec.from_string(device).device_type not in (None, "CPU"):
            raise NotImplementedError(
                f"devices: rows are in host memory, so name a CPU, not {device}"
            )
    if len(devices) > 1 and partitioner is not default_partition_fn:
        raise NotImplementedError(
            "partitioner: the table divides keys between its devices by itself, so that any number "
            "of shards can restore them. Leave the argument out"
        )
    if not isinstance(kv_creator, KVCreator):
        raise TypeError(f"kv_creator must be a KVCreator, not {kv_creator!r}")
    if restrict_policy is not None and not (
        isinstance(restrict_policy, type) and issubclass(restrict_policy, RestrictPolicy)
    ):
        raise TypeError(f"restrict_policy must be a RestrictPolicy class, not {restrict_policy!r}")


def get_variable(
    name: str,
    key_dtype: Any = tf.int64,
    value_dtype: Any = tf.float32,
    dim: int = 1,
    devices: str | Sequence[str] | None = None,
    partitioner: Callable[..., Any] = default_partition_fn,
    shared_name: str | None = "get_variable",
    initializer: Any = None,
    trainable: bool = True,
    checkpoint: bool = True,
    init_size: int = 0,
    kv_creator: KVCreator | None = None,
    restrict_policy: type[RestrictPolicy] | None = None,
    bp_v2: bool = False,
) -> Variable:
    """A new `Variable` in the current variable scope, or the old one if the scope reuses."""
    name = registry.scoped(name)
    # The root scope reuses eagerly too, but not if it was first asked for inside a tf.function.
    reuse = tf.get_variable_scope().reuse or tf.executing_eagerly_outside_functions()
    if found := registry.shared(name, reuse, key_dtype, value_dtype, dim):
        return found
    layout = (key_dtype, value_dtype, dim, devices, partitioner, shared_name, name, initializer)
    made = Variable(*layout, trainable, checkpoint, init_size, kv_creator, restrict_policy, bp_v2)
    registry.share(made)
    return made
