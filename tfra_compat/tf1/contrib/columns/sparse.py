"""Columns that turn one feature's values into ids."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, ClassVar

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import lookup_ops
from tf_slim.layers.sparse_ops import dense_to_sparse_tensor

from tfra_compat.tf1.contrib.columns.base import IdColumn, IdsAndWeights, Inputs, as_matrix


@dataclasses.dataclass(frozen=True)
class SparseColumn(IdColumn):
    kind: ClassVar[str]

    column_name: str
    size: int
    combiner: str
    dtype: tf.DType

    def __post_init__(self) -> None:
        if self.dtype != tf.string and not self.dtype.is_integer:
            raise ValueError(f"column {self.name!r} must hold strings or integers: {self.dtype}")
        if self.size is None or self.size < 1:
            raise ValueError(f"column {self.name!r} must have at least one id: {self.size}")

    @property
    def name(self) -> str:
        return self.column_name

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return ("sparse", self.kind, repr(self.name), str(self.size), self.combiner)

    @property
    def vocabulary(self) -> Any:
        """What gives the ids their meaning, if anything does."""
        return None

    @property
    def _num_buckets(self) -> int:
        return self.size

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return {self.name: tf.VarLenFeature(self.dtype)}

    def _transform_feature(self, inputs: Inputs) -> tf.SparseTensor:
        values = inputs.get(self.name)
        if not isinstance(values, tf.SparseTensor):
            padding = "" if values.dtype == tf.string else -1
            values = dense_to_sparse_tensor(as_matrix(values), padding)
        return self._ids(values)

    @abc.abstractmethod
    def _ids(self, values: tf.SparseTensor) -> tf.SparseTensor: ...

    def _strings(self, values: tf.SparseTensor) -> tf.Tensor:
        return tf.as_string(values.values) if self.dtype.is_integer else values.values


@dataclasses.dataclass(frozen=True)
class HashedColumn(SparseColumn):
    kind = "hashed"

    hash_keys: tuple[tuple[int, ...], ...]

    def _ids(self, values: tf.SparseTensor) -> tf.SparseTensor:
        strings = self._strings(values)
        if not self.hash_keys:
            return values.with_values(tf.strings.to_hash_bucket_fast(strings, self.size))
        hashes = [
            values.with_values(tf.strings.to_hash_bucket_strong(strings, self.size, key))
            for key in self.hash_keys
        ]
        return tf.sparse.concat(1, hashes)


@dataclasses.dataclass(frozen=True)
class IntegerizedColumn(SparseColumn):
    kind = "integerized"

    def _ids(self, values: tf.SparseTensor) -> tf.SparseTensor:
        return values.with_values(tf.floormod(values.values, self.size))


@dataclasses.dataclass(frozen=True)
class KeysColumn(SparseColumn):
    kind = "keys"

    keys: tuple[Any, ...]
    default_value: int

    @property
    def vocabulary(self) -> Any:
        return self.keys, self.default_value

    def _ids(self, values: tf.SparseTensor) -> tf.SparseTensor:
        table = lookup_ops.index_table_from_tensor(
            self.keys, default_value=self.default_value, dtype=self.dtype, name="lookup"
        )
        return table.lookup(values)


@dataclasses.dataclass(frozen=True)
class VocabularyFileColumn(SparseColumn):
    kind = "vocabulary"

    vocabulary_file: str
    num_oov_buckets: int
    default_value: int

    @property
    def vocabulary(self) -> Any:
        return self.vocabulary_file, self.num_oov_buckets, self.default_value

    def _ids(self, values: tf.SparseTensor) -> tf.SparseTensor:
        table = lookup_ops.index_table_from_file(
            self.vocabulary_file,
            self.num_oov_buckets,
            vocab_size=self.size - self.num_oov_buckets,
            default_value=self.default_value,
            name=f"{self.name}_lookup",
        )
        return table.lookup(values.with_values(self._strings(values)))


@dataclasses.dataclass(frozen=True)
class WeightedColumn(IdColumn):
    sparse_id_column: Any
    weight_column_name: str
    dtype: tf.DType

    @property
    def name(self) -> str:
        return f"{self.sparse_id_column.name}_weighted_by_{self.weight_column_name}"

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return ("weighted", self.sparse_id_column.sort_key, repr(self.weight_column_name))

    @property
    def combiner(self) -> str:
        return self.sparse_id_column.combiner

    @property
    def _num_buckets(self) -> int:
        return self.sparse_id_column.length

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        weights = {self.weight_column_name: tf.VarLenFeature(self.dtype)}
        return {**self.sparse_id_column.config, **weights}

    def _transform_feature(self, inputs: Inputs) -> IdsAndWeights:
        weights = inputs.get(self.weight_column_name)
        if not isinstance(weights, tf.SparseTensor):
            weights = dense_to_sparse_tensor(weights)
        if not self.dtype.is_floating:
            weights = tf.cast(weights, tf.float32)
        return IdsAndWeights(inputs.get(self.sparse_id_column), weights)

    def _get_sparse_tensors(
        self, inputs: Inputs, weight_collections: Any = None, trainable: Any = None
    ) -> IdsAndWeights:
        return inputs.get(self)
