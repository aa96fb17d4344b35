"""The items of `Variable.tables`."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.explicit.inputs import tensor_of


class Shard:
    """One shard of a table, with the methods of TFRA's table classes.

    `size`, `export` and `clear` are of this shard. The others take any key of the table to its own
    shard, because a program that divides keys by `partition_fn` divides them in another way.
    """

    def __init__(self, variable: BaseVariable, index: int) -> None:
        self._variable, self._index = variable, index
        self.name = f"{variable.name.replace('/', '_')}_mht_{index + 1}of{variable.shard_num}"
        self.key_dtype, self.value_dtype = variable.key_dtype, variable.value_dtype

    @property
    def resource_handle(self) -> tf.Tensor:
        return self._variable._table.handles[self._index]

    def size(self, name: str | None = None) -> tf.Tensor:
        return self._variable.size(self._index, name)

    def export(self, name: str | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.name_scope(name, "export"):
            return self._variable._table.export(self._variable._slot, self._index)

    def clear(self, name: str | None = None) -> Any:
        with tf.name_scope(name, "clear"):
            return self._variable._whole_rows("clear").clear(self._index)

    def lookup(
        self,
        keys: Any,
        dynamic_default_values: Any = None,
        return_exists: bool = False,
        name: str | None = None,
    ) -> Any:
        rows, exists = self._variable.lookup(keys, True, name)
        if dynamic_default_values is not None:
            defaults = tensor_of(dynamic_default_values, self.value_dtype, "values", self.name)
            rows = tf.where_v2(exists[..., None], rows, defaults)
        return (rows, exists) if return_exists else rows

    def insert(self, keys: Any, values: Any, name: str | None = None) -> Any:
        return self._variable.upsert(keys, values, name)

    def accum(self, keys: Any, values_or_deltas: Any, exists: Any, name: str | None = None) -> Any:
        deltas = tensor_of(values_or_deltas, self.value_dtype, "values", self.name)
        return self._variable.accum(keys, tf.zeros_like(deltas), deltas, exists, name)

    def remove(self, keys: Any, name: str | None = None) -> Any:
        return self._variable.remove(keys, name)
