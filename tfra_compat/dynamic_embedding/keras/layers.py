"""Keras layers on dynamic tables. Train them with a `DynamicEmbeddingOptimizer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat.dynamic_embedding import horovod, lookups, registry
from tfra_compat.dynamic_embedding.keras import serialization
from tfra_compat.dynamic_embedding.shadow import ShadowVariable
from tfra_compat.dynamic_embedding.variable import default_partition_fn, get_variable
from tfra_compat.versions import keras_2

__all__ = [
    "BasicEmbedding",
    "Embedding",
    "FieldWiseEmbedding",
    "HvdAllToAllEmbedding",
    "SquashedEmbedding",
]


class _DefaultName(str):
    """TFRA's name for a layer that is given none. The same text, if given, shares a table."""


_NO_NAME = _DefaultName("DynamicEmbeddingLayer")
_NO_FIELD_WISE_NAME = _DefaultName("SlotDynamicEmbeddingLayer")
_keras = keras_2.module()
_loadable = _keras.utils.register_keras_serializable("tfra_compat")


@_loadable
class Embedding(_keras.layers.Layer):  # type: ignore[name-defined]
    """Gives the rows of ids of any shape, dense or ragged. There is no vocabulary to declare.

    Args:
      embedding_size: The length of a row.
      key_dtype: int64, int32 or string.
      value_dtype: The type of the rows.
      combiner: For the subclasses that pool rows.
      initializer: By default Keras's `RandomNormal`.
      devices: One device per shard.
      name: The layer's name. Its table is `get_variable`'s `<name>-parameter`, so eagerly made
        layers of one name share it. Only one layer can go without a name.
      with_unique: Fetch each distinct id once.
      **kwargs: `max_norm`; `keep_distribution`, which keeps `devices` and `kv_creator` in the
        config; `init_capacity`, `partitioner`, `checkpoint`, `kv_creator`, `restrict_policy` and
        `bp_v2` for the table; and the arguments of every layer, such as `trainable`.

    Attributes:
      params: The table.
      shadow: What stands for the table among the layer's variables.
    """

    def __init__(
        self,
        embedding_size: int,
        key_dtype: Any = tf.int64,
        value_dtype: Any = tf.float32,
        combiner: str = "sum",
        initializer: Any = None,
        devices: Any = None,
        name: str = _NO_NAME,
        with_unique: bool = True,
        **kwargs: Any,
    ) -> None:
        keras_2.require_as_tf_keras()
        table = {
            "partitioner": kwargs.pop("partitioner", default_partition_fn),
            "checkpoint": kwargs.pop("checkpoint", True),
            "init_size": kwargs.pop("init_capacity", 0),
            "kv_creator": kwargs.pop("kv_creator", None),
            "restrict_policy": kwargs.pop("restrict_policy", None),
            "bp_v2": kwargs.pop("bp_v2", False),
        }
        max_norm, keep_distribution = (
            kwargs.pop("max_norm", None),
            kwargs.pop("keep_distribution", False),
        )
        if kwargs.pop("distribute_strategy", None) not in (None, tf.distribute.get_strategy()):
            raise ValueError("distribute_strategy: make the layer in that strategy's scope")
        if "dtype" in kwargs:
            raise TypeError("dtype: this layer takes key_dtype and value_dtype")
        super().__init__(name=name and str(name), dtype=tf.as_dtype(value_dtype).name, **kwargs)
        self.embedding_size, self.combiner = int(embedding_size), combiner
        self.with_unique, self.max_norm = with_unique, max_norm
        self.keep_distribution = keep_distribution

        if initializer is None or isinstance(initializer, (str, dict, type)):
            initializer = _keras.initializers.get(initializer or "random_normal")
        self.params = get_variable(
            f"{self.name}-parameter",
            key_dtype=key_dtype,
            value_dtype=value_dtype,
            dim=self.embedding_size,
            devices=devices,
            initializer=initializer,
            **table,
        )
        is_shared = f"{name}-shadow" in self.params._by_name
        in_v1_graph = not tf.compat.v1.executing_eagerly_outside_functions()
        # A v1 graph shares a table only if its variable scope says so.
        if is_shared and isinstance(name, _DefaultName) and not in_v1_graph:
            raise ValueError(
                "a second layer with no name would share the first one's table, so equal ids would "
                f"get the same row in both. Give it a name of its own, or name='{name}' to share"
            )
        self.shadow = ShadowVariable(self.params, f"{self.name}-shadow")
        # Keras can freeze and thaw a layer, but a v1 graph's optimizers go by a collection.
        if in_v1_graph and self.shadow.trainable and not self.trainable:
            with tf.init_scope():
                tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES).pop()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keras_2.refuse_keras_3_caller([args, kwargs])
        return super().__call__(*args, **kwargs)

    def call(self, ids: Any) -> Any:
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self._rows_of(ids.flat_values))
        return self._rows_of(ids)

    def _rows_of(self, ids: Any) -> tf.Tensor:
        return self._local_rows(ids, self.with_unique)

    def _local_rows(self, ids: Any, once_each: bool) -> tf.Tensor:
        look_up = lookups.embedding_lookup_unique if once_each else lookups.embedding_lookup
        return look_up(self.shadow, ids, max_norm=self.max_norm)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "embedding_size": self.embedding_size,
            "combiner": self.combiner,
            "with_unique": self.with_unique,
            "max_norm": self.max_norm,
            "keep_distribution": self.keep_distribution,
            **serialization.config_of(self.params, self.keep_distribution),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Embedding:
        # Loading a model must not overwrite the table of one that is in use.
        with registry.sharing_nothing():
            layer = cls(**serialization.arguments_of(config))
        # A config does not say which part a FileSystemSaver gave the table.
        layer.params._whole = None
        return layer


BasicEmbedding = Embedding


def _pooling(module: Any, prefix: str, combiner: Any) -> Callable[..., tf.Tensor]:
    known = sorted(name[len(prefix) :] for name in dir(module) if name.startswith(prefix))
    if combiner not in known:
        raise ValueError(f"combiner must be one of {known}, not {combiner!r}")
    return getattr(module, prefix + combiner)


@_loadable
class SquashedEmbedding(Embedding):
    """Pools the rows of each example by `tf.math.reduce_<combiner>`. A vector is one example."""

    def call(self, ids: Any) -> tf.Tensor:
        pool, rows = _pooling(tf.math, "reduce_", self.combiner), super().call(ids)
        if (rows.shape.rank or 0) < 2:
            raise ValueError(f"{self.name} needs ids of a known rank of at least 1")
        if rows.shape.rank == 2:
            return pool(rows, 0)
        while rows.shape.rank > 2:
            rows = pool(rows, 1)
        return rows


@_loadable
class FieldWiseEmbedding(Embedding):
    """Pools ids `[batch, n]` by their fields, into `[batch, nslots, embedding_size]`.

    `slot_map_fn` maps each id to a field from 0 to `nslots - 1`. The combiner is "sum", "mean" or
    "sqrt_n". The other arguments are those of `Embedding`.
    """

    def __init__(
        self,
        embedding_size: int,
        nslots: int,
        slot_map_fn: Any = None,
        key_dtype: Any = tf.int64,
        value_dtype: Any = tf.float32,
        combiner: str = "sum",
        initializer: Any = None,
        devices: Any = None,
        name: str = _NO_FIELD_WISE_NAME,
        with_unique: bool = True,
        **kwargs: Any,
    ) -> None:
        if not callable(slot_map_fn):
            raise ValueError(f"slot_map_fn must be a function of the ids, not {slot_map_fn!r}")
        if int(nslots) < 1:
            raise ValueError(f"nslots must be at least 1, not {nslots}")
        _pooling(tf.sparse, "segment_", combiner)
        layout = (embedding_size, key_dtype, value_dtype, combiner, initializer, devices)
        super().__init__(*layout, name, with_unique, **kwargs)
        self.nslots, self.slot_map_fn = int(nslots), slot_map_fn

    def call(self, ids: Any) -> tf.Tensor:
        ids = self.params._as_keys(ids)
        if ids.shape.rank not in (2, None):
            raise ValueError(f"{self.name} needs ids of shape [batch, n], not {ids.shape}")
        fields = tf.broadcast_to(tf.cast(self.slot_map_fn(ids), tf.int64), tf.shape(ids))
        batch = tf.shape(ids, tf.int64)[0]
        in_range = tf.debugging.Assert(
            tf.reduce_all((fields >= 0) & (fields < self.nslots)),
            [f"{self.name}: slot_map_fn gave a field outside 0 to {self.nslots - 1}"],
        )
        with tf.control_dependencies([in_range]):
            segments = tf.reshape(fields + tf.range(batch)[:, None] * self.nslots, [-1])
        order = tf.argsort(segments, stable=True)
        pooled = _pooling(tf.sparse, "segment_", self.combiner)(
            self._rows_of(tf.reshape(ids, [-1])),
            order,
            tf.gather(segments, order),
            num_segments=batch * self.nslots,
        )
        return tf.reshape(pooled, [batch, self.nslots, self.embedding_size])

    def get_config(self) -> dict[str, Any]:
        own = {"nslots": self.nslots, "slot_map_fn": serialization.name_of(self.slot_map_fn)}
        return {**super().get_config(), **own}


@_loadable
class HvdAllToAllEmbedding(Embedding):
    """An `Embedding` whose rows are divided between Horovod's ranks by `partitioner`.

    All ranks must call it together. A row's gradient is the sum of theirs.

    Args:
      with_unique: Send each distinct id once.
      with_secondary_unique: Fetch an id once, however many ranks ask for it.
      mpi_size: The number of ranks. 1 keeps every row here, as for serving, and needs no Horovod.
      batch_size: Unused, as in TFRA. The ranks' batches may differ in size.
      *args: Those of `Embedding`.
      **kwargs: Those of `Embedding`.
    """

    def __init__(
        self,
        with_unique: bool = True,
        with_secondary_unique: bool = True,
        mpi_size: int | None = None,
        batch_size: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.with_unique, self.with_secondary_unique = with_unique, with_secondary_unique
        self.mpi_size = 1
        if mpi_size != 1:
            hvd = horovod.module("HvdAllToAllEmbedding")
            if mpi_size not in (None, hvd.size()):
                raise ValueError(f"mpi_size is {mpi_size}, but Horovod has {hvd.size()} ranks")
            self.mpi_size = hvd.size()
            self.params._hold_part_of_horovod_rank(hvd.rank(), hvd.size())
        if self.mpi_size > 1 and self.params.key_dtype == tf.string:
            raise NotImplementedError("key_dtype: Horovod cannot send strings between ranks")

    def _rows_of(self, ids: Any) -> tf.Tensor:
        if self.mpi_size == 1:
            return super()._rows_of(ids)
        ids = self.params._as_keys(ids)
        keys = tf.reshape(ids, [-1])
        if self.with_unique:
            keys, positions = tf.unique(keys)
            rows = tf.gather(self._ask_owners(keys), positions)
        else:
            rows = self._ask_owners(keys)
        return lookups.shaped_like(ids, rows, self.embedding_size)

    def _ask_owners(self, keys: tf.Tensor) -> tf.Tensor:
        owners = self.params.partition_fn(keys, self.mpi_size)
        once_each = self.with_secondary_unique
        return horovod.ask_owners(keys, owners, lambda asked: self._local_rows(asked, once_each))

    def get_config(self) -> dict[str, Any]:
        own = {"with_secondary_unique": self.with_secondary_unique, "mpi_size": self.mpi_size}
        return {**super().get_config(), **own}
