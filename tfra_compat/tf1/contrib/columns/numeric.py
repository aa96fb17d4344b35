"""Columns of numbers, as they are or in buckets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.tf1.contrib.columns.base import DenseColumn, IdColumn, Inputs, as_matrix


@dataclasses.dataclass(frozen=True)
class RealValuedColumn(DenseColumn):
    column_name: str
    dimension: int
    default_value: tuple[float, ...] | None
    dtype: tf.DType
    normalizer: Callable[..., Any] | None

    @property
    def name(self) -> str:
        return self.column_name

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return ("real", f"{self.name},", str(self.dimension), str(self.default_value))

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.dimension])

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        default = None if self.default_value is None else list(self.default_value)
        return {self.name: tf.FixedLenFeature([self.dimension], self.dtype, default)}

    def _transform_feature(self, inputs: Inputs) -> tf.Tensor:
        values = inputs.get(self.name)
        if isinstance(values, tf.SparseTensor):
            raise ValueError(f"the real-valued column {self.name!r} needs a dense feature")
        if self.normalizer is not None:
            values = self.normalizer(values)
        return as_matrix(tf.cast(values, tf.float32))


@dataclasses.dataclass(frozen=True)
class BucketizedColumn(IdColumn, DenseColumn):
    """Each dimension of the source has its own run of ids."""

    source_column: RealValuedColumn
    boundaries: tuple[float, ...]

    combiner = "sum"

    @property
    def name(self) -> str:
        return f"{self.source_column.name}_bucketized"

    @property
    def sort_key(self) -> tuple[Any, ...]:
        source = self.source_column
        return ("bucketized", repr(source.name), source.sort_key, str(self.boundaries))

    @property
    def length(self) -> int:
        return len(self.boundaries) + 1

    @property
    def _num_buckets(self) -> int:
        return self.length * self.source_column.dimension

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self._num_buckets])

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return self.source_column.config

    def _transform_feature(self, inputs: Inputs) -> tf.SparseTensor:
        dimension = self.source_column.dimension
        values = tf.ensure_shape(inputs.get(self.source_column), [None, dimension])
        buckets = tf.raw_ops.Bucketize(input=values, boundaries=self.boundaries)
        ids = tf.cast(buckets + self.length * tf.range(dimension), tf.int64)
        everywhere = tf.where(tf.ones_like(ids, tf.bool))
        return tf.SparseTensor(everywhere, tf.reshape(ids, [-1]), tf.shape(ids, out_type=tf.int64))

    def _get_dense_tensor(
        self, inputs: Inputs, weight_collections: Any = None, trainable: Any = None
    ) -> tf.Tensor:
        buckets = inputs.get(self).values % self.length
        return tf.reshape(tf.one_hot(buckets, self.length), [-1, self._num_buckets])
