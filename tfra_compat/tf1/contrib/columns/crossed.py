"""The crossed column, and the hash that contrib crossed with by default."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.tf1.contrib.columns.base import IdColumn, Inputs
from tfra_compat.tf1.contrib.columns.sparse import SparseColumn

_SEED = 0xDECAFCAFFE
_MIXER = 0x9E3779B97F4A7800 - 2**64  # As a signed integer.


@dataclasses.dataclass(frozen=True)
class CrossedColumn(IdColumn):
    columns: tuple[IdColumn, ...]
    hash_bucket_size: int
    hash_key: int | None
    combiner: str
    ckpt_to_load_from: str | None
    tensor_name_in_ckpt: str | None

    @property
    def name(self) -> str:
        return "_X_".join(column.name for column in self.columns)

    @property
    def sort_key(self) -> tuple[Any, ...]:
        parts = tuple(column.sort_key for column in self.columns)
        return ("crossed", parts, str(self.hash_bucket_size), str(self.hash_key), self.combiner)

    @property
    def _num_buckets(self) -> int:
        return self.hash_bucket_size

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return {name: spec for column in self.columns for name, spec in column.config.items()}

    def _transform_feature(self, inputs: Inputs) -> tf.SparseTensor:
        # A sparse column is crossed by its raw values, not by its ids.
        features = [
            inputs.get(leaf.name if isinstance(leaf, SparseColumn) else leaf)
            for leaf in self._leaves()
        ]
        if self.hash_key:
            return tf.sparse.cross_hashed(features, self.hash_bucket_size, self.hash_key)
        return _unkeyed_cross(features, self.hash_bucket_size)

    def _leaves(self) -> Iterator[IdColumn]:
        for column in self.columns:
            yield from column._leaves() if isinstance(column, CrossedColumn) else [column]


def _unkeyed_cross(features: Sequence[Any], num_buckets: int) -> tf.SparseTensor:
    """The buckets of contrib's SparseFeatureCross op, which left TensorFlow with it."""
    # The op took its sparse inputs before its dense ones, and the hash depends on the order.
    ordered = sorted(features, key=lambda feature: not isinstance(feature, tf.SparseTensor))
    columns = [_fingerprints(feature) for feature in ordered]

    # One entry per combination so far. Each column replaces an entry with one per value.
    batch_size = columns[0].nrows()
    examples = tf.range(batch_size)
    hashes = tf.fill([batch_size], tf.constant(_SEED, tf.int64))
    for column in columns:
        values = tf.gather(column, examples)
        examples = tf.gather(examples, values.value_rowids())
        before = tf.gather(hashes, values.value_rowids())
        shifted = tf.bitwise.left_shift(before, 10) + tf.bitwise.right_shift(before, 4)
        hashes = tf.bitwise.bitwise_xor(before, values.values + _MIXER + shifted)

    buckets = tf.floormod(tf.bitcast(hashes, tf.uint64), tf.constant(num_buckets, tf.uint64))
    ids = tf.bitcast(buckets, tf.int64)
    return tf.RaggedTensor.from_value_rowids(ids, examples, batch_size, validate=False).to_sparse()


def _fingerprints(feature: Any) -> tf.RaggedTensor:
    """Each example's values as int64: strings by their fingerprint, integers as they are."""
    if isinstance(feature, tf.SparseTensor):
        indices = tf.ensure_shape(feature.indices, [None, 2])
        rows = tf.RaggedTensor.from_value_rowids(
            feature.values, indices[:, 0], feature.dense_shape[0]
        )
    else:
        rows = tf.RaggedTensor.from_tensor(tf.ensure_shape(feature, [None, None]))
    if rows.dtype == tf.string:
        return rows.with_values(tf.bitcast(tf.fingerprint(rows.values), tf.int64))
    return tf.cast(rows, tf.int64)
