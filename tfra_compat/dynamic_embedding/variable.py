"""TFRA's `Variable`, on the package's own table."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding import (
    dealing,
    rank_parts,
    raw_files,
    registry,
    stock_saver,
    stock_warm_start,
    strategies,
)
from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.dynamic_embedding.creators import CuckooHashTableCreator, KVCreator
from tfra_compat.dynamic_embedding.restrict import RestrictPolicy
from tfra_compat.dynamic_embedding.shards import Shard
from tfra_compat.dynamic_embedding.trainable import TrainableWrapper
from tfra_compat.dynamic_embedding.update_rules import innermost, kind_of
from tfra_compat.explicit import Table
from tfra_compat.patches import explicit_tables

_DEFAULT_NAMES = ("DynamicEmbedding_Variable", "EmbeddingVariable")


def default_partition_fn(keys: Any, shard_num: int) -> tf.Tensor:
    """The Horovod rank that owns each key, as TFRA has it."""
    keys = tf.convert_to_tensor(keys)
    if keys.dtype == tf.string:
        return tf.cast(tf.strings.to_hash_bucket_fast(keys, shard_num), tf.int32)
    return tf.cast(
        tf.bitwise.bitwise_and(keys, raw_files.routing_mask(keys.dtype)) % shard_num, tf.int32
    )


class Variable(BaseVariable):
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
        if not devices and strategies.has_parameter_servers():
            with tf.init_scope():
                devices = [tf.Variable(0, trainable=False).device]
        kv_creator = kv_creator or CuckooHashTableCreator()
        _check_arguments(devices, partitioner, kv_creator, restrict_policy)
        kept = {"checkpoint": checkpoint, **kv_creator._table_arguments(len(devices) or 1)}
        kept["is_unnamed"] = name in _DEFAULT_NAMES
        table = Table(name, dim, key_dtype, value_dtype, initializer, devices or None, **kept)
        super().__init__(table, trainable, checkpoint, is_in_redis="storage" in kept)
        self.shared_name, self.partition_fn = shared_name or f"shared_name.{name}", partitioner
        self.initializer, self.init_size = initializer, int(init_size)
        self.kv_creator, self.bp_v2 = kv_creator, bp_v2
        self._by_name: dict[str, TrainableWrapper] = {}
        self._wrappers_were_listed = False

        # Whether a rank owns each key, if the ranks' parts can be joined and divided again.
        self._owns: Callable[[int, Any], Any] | None = None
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

    def restrict(self, num_reserved: int, **kwargs: Any) -> Any:
        """Drops rows until `num_reserved` are left, as the `restrict_policy` chooses."""
        if self.restrict_policy is None:
            raise ValueError(f"the table '{self.name}' has no restrict_policy to restrict it by")
        return self.restrict_policy.apply_restriction(num_reserved, **kwargs)

    def get_slot_variables(self, optimizer: Any) -> list[Variable]:
        """The slots that `optimizer` keeps for this table, in the order of their names."""
        if not hasattr(optimizer, "apply_gradients") or not kind_of(innermost(optimizer)):
            raise TypeError(f"get_slot_variables takes an optimizer, not {optimizer!r}")
        slots = self._slots_by_optimizer.get(innermost(optimizer), ())
        return [self._view_of(slot) for slot in sorted(slots)]

    @property
    def tables(self) -> list[Shard]:
        """The shard on each of `devices`."""
        return [Shard(self, index) for index in range(self.shard_num)]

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

    def _companion(self, name: str, dtype: tf.DType) -> Variable:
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
        self._part.takes_whole = not self.checkpoint
        self._track_trackable(self._part, "part", overwrite=True)

    def _hold_part_of_horovod_rank(self, rank: int, ranks: int) -> None:
        self._hold_part(rank, ranks)
        if ranks == 1:
            return
        self._table.check_save = rank_parts.check_that_all_ranks_save
        if self.checkpoint and self._is_in_this_process and self.value_dtype != tf.string:
            owns = functools.partial(dealing.owns, self.partition_fn, self.key_dtype, ranks)
            for table in (each for each in (self, self._status) if isinstance(each, Variable)):
                table._owns = owns
                own = functools.partial(owns, rank)
                table._table.restore_from = functools.partial(dealing.part_of, own)
                if table._part:
                    table._part.takes_whole = True

    def _view_of(self, slot: str) -> Variable:
        view = copy.copy(self)
        view._slot, view.name, view.trainable = slot, f"{self.name}/{slot}", False
        view.restrict_policy, view._by_name = None, {}
        return view

    # TensorFlow's protocols for saving.

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        """For `Saver(var_list=[table])`. Object-based saving uses the next method instead."""
        tables = [self, self._status] if self._status else [self]
        # Functions, since TensorFlow 2.12 also asks eagerly, only to see whether there are any.
        return {each.name: lambda name=None, table=each._table: table.saveable for each in tables}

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
