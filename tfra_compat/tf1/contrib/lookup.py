"""The parts of `tf.contrib.lookup` whose parameters differ from TensorFlow's own."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import lookup_ops

__all__ = ["HashTable", "index_table_from_tensor", "index_to_string_table_from_tensor"]


class HashTable(lookup_ops.HashTable):
    def __init__(
        self,
        initializer: Any,
        default_value: Any,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        if shared_name is not None:
            raise NotImplementedError(
                "tfra_compat's tf.contrib.lookup.HashTable cannot honour "
                f"shared_name={shared_name!r}; share the table object instead"
            )
        super().__init__(initializer, default_value, name=name)


def index_table_from_tensor(
    mapping: Any,
    num_oov_buckets: int = 0,
    default_value: int = -1,
    hasher_spec: Any = lookup_ops.FastHashSpec,
    dtype: tf.DType = tf.string,
    name: str | None = None,
) -> Any:
    """A table from each item of `mapping` to its position."""
    return lookup_ops.index_table_from_tensor(
        mapping, num_oov_buckets, default_value, hasher_spec, dtype, name
    )


def index_to_string_table_from_tensor(
    mapping: Any, default_value: str = "UNK", name: str | None = None
) -> Any:
    """A table from each position in `mapping` to its item."""
    return lookup_ops.index_to_string_table_from_tensor(mapping, default_value, name)
