"""The `embedding_variable` API of TFRA's older releases, on this package's tables."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat import dynamic_embedding as _de
from tfra_compat import internals
from tfra_compat.dynamic_embedding import registry

__all__ = [
    "AdagradOptimizer",
    "AdamOptimizer",
    "EmbeddingVariable",
    "GradientDescentOptimizer",
    "get_variable",
]

# A partitioner that splits by size is shown a table so large that it gives its most partitions.
_MANY_ROWS = 2**40
_MOST_SHARDS = 1024


class EmbeddingVariable(_de.TrainableWrapper, internals.SaveableObject):
    """A table for `tf.nn.embedding_lookup`, its sparse forms and `tf.gather`.

    It is a global variable, and a Saver that is given it saves the table.

    Args:
      embedding_dim: The length of a row.
      initializer: What a key reads until it is trained.
      trainable: Whether lookups have a gradient.
      collections: Those that it also joins.
      caching_device: Refused.
      name: Made unique in a v1 graph, as that of a variable is.
      ktype: The type of the keys, by default int32.
      vtype: The type of the rows, by default float32.
      variable_def: Refused.
      import_scope: Refused.
      constraint: Refused.
      distribute_strategy: The strategy in whose scope it is made.
      synchronization: Refused.
      aggregation: Refused.
      invalid_key: Not needed: the table reserves no key.
      devices: One device per shard.
    """

    _collection = tf.GraphKeys.GLOBAL_VARIABLES

    def __init__(
        self,
        embedding_dim: Any,
        initializer: Any,
        trainable: bool = True,
        collections: Any = None,
        caching_device: Any = None,
        name: str | None = None,
        ktype: Any = None,
        vtype: Any = None,
        variable_def: Any = None,
        import_scope: Any = None,
        constraint: Any = None,
        distribute_strategy: Any = None,
        synchronization: Any = None,
        aggregation: Any = None,
        invalid_key: Any = -1,
        *,
        devices: list[str] | None = None,
    ) -> None:
        _refuse_whole_table(name, constraint=constraint, caching_device=caching_device)
        if any((variable_def, import_scope, synchronization, aggregation)):
            raise NotImplementedError(
                "EmbeddingVariable takes no variable_def, import_scope, synchronization or "
                "aggregation"
            )
        if distribute_strategy not in (None, tf.distribute.get_strategy()):
            raise ValueError("distribute_strategy: make the variable in that strategy's scope")
        if isinstance(embedding_dim, tf.TensorShape):
            (embedding_dim,) = embedding_dim.with_rank(1).as_list()
        name, is_eager = name or "EmbeddingVariable", tf.executing_eagerly_outside_functions()
        if not is_eager and not name.endswith("/"):
            name = tf.get_default_graph().unique_name(name, mark_as_used=False)
        name = name.rstrip("/")
        table = _de.Variable(
            ktype or tf.int32,
            vtype or tf.float32,
            embedding_dim,
            devices,
            name=name,
            initializer=initializer,
            trainable=trainable,
            # In a graph, a Saver reaches the table through the variable.
            checkpoint=is_eager,
        )
        with tf.name_scope(None):
            super().__init__(table, name)
        table.trainable_store[name] = self
        self._track_trackable(table, "params")
        already = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.TRAINABLE_VARIABLES)
        tf.add_to_collections([key for key in collections or () if key not in already], self)

    @property
    def specs(self) -> Any:
        return self.params._table.saveable.specs

    def restore(self, restored_tensors: Any, restored_shapes: Any) -> Any:
        return self.params._table.saveable.restore(restored_tensors, restored_shapes)

    def is_initialized(self, name: str | None = None) -> tf.Tensor:
        return tf.constant(True, name=name)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        # TensorFlow's lookups colocate this with the anchor, which is not where the rows are.
        with tf.name_scope(name, "Gather"), internals.colocate_with(None, ignore_existing=True):
            return self._look_up(self.params._table.as_keys(indices))

    def total_count(self) -> tf.Tensor:
        """The number of rows and their length."""
        return tf.stack([self.size(), self.params.dim])


def get_variable(
    name: str,
    embedding_dim: int,
    key_dtype: Any = tf.int64,
    value_dtype: Any = tf.float32,
    initializer: Any = None,
    regularizer: Any = None,
    reuse: Any = None,
    trainable: bool = True,
    collections: Any = None,
    caching_device: Any = None,
    partitioner: Any = None,
    validate_shape: bool = True,
    constraint: Any = None,
) -> EmbeddingVariable:
    """A table in the current variable scope, with a shard for each of `partitioner`'s parts.

    The initializer is by default `truncated_normal_initializer()`. `collections` are those that
    the result joins. A `regularizer`, `constraint` or `caching_device` needs the whole table, and
    is refused.
    """
    scope, name = tf.get_variable_scope(), registry.scoped(name)
    _refuse_whole_table(
        name,
        regularizer=regularizer or scope.regularizer,
        constraint=constraint or scope.constraint,
        caching_device=caching_device or scope.caching_device,
    )
    if reuse is None:
        reuse = tf.AUTO_REUSE if tf.executing_eagerly_outside_functions() else scope.reuse
    if table := registry.shared(name, reuse, key_dtype, value_dtype, embedding_dim):
        if not isinstance(table.trainable_store.get(name), EmbeddingVariable):
            raise ValueError(f"the table '{name}' was made by dynamic_embedding.get_variable")
        return table.trainable_store[name]
    if reuse is True:
        raise ValueError(f"reuse=True, but there is no table '{name}'")

    variable = EmbeddingVariable(
        embedding_dim,
        tf.truncated_normal_initializer() if initializer is None else initializer,
        trainable,
        collections,
        # As with name scopes, the slash makes it the whole name.
        name=f"{name}/",
        ktype=key_dtype,
        vtype=value_dtype,
        devices=_devices(partitioner or scope.partitioner, embedding_dim, tf.as_dtype(value_dtype)),
    )
    registry.share(variable.params)
    return variable


def _refuse_whole_table(name: str | None, **arguments: Any) -> None:
    for argument, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{argument}, given here or by the variable scope, needs all of '{name}' as one "
                "array. Apply it to the rows that are looked up"
            )


def _devices(partitioner: Any, dim: int, dtype: tf.DType) -> list[str] | None:
    """Where the device setter would put the partitions of a variable."""
    if partitioner is None:
        return None
    shards, columns = partitioner(shape=tf.TensorShape([_MANY_ROWS, dim]), dtype=dtype)
    if columns != 1 or not 1 <= shards <= _MOST_SHARDS:
        raise ValueError(
            f"partitioner must split the rows into 1 to {_MOST_SHARDS} parts, as "
            f"fixed_size_partitioner does, but it asks for {shards} x {columns}"
        )
    with tf.init_scope():
        stand_ins = [tf.Variable(0, trainable=False, collections=[]) for _ in range(shards)]
    places = (tf.DeviceSpec.from_string(each.device) for each in stand_ins)
    return [place.replace(device_type="CPU", device_index=0).to_string() for place in places]


def _for_tables(optimizer: type) -> Any:
    class ForTables(optimizer):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            _de.DynamicEmbeddingOptimizer(self)

    ForTables.__name__ = ForTables.__qualname__ = optimizer.__name__
    return ForTables


AdagradOptimizer = _for_tables(tf.train.AdagradOptimizer)
AdamOptimizer = _for_tables(tf.train.AdamOptimizer)
GradientDescentOptimizer = _for_tables(tf.train.GradientDescentOptimizer)
