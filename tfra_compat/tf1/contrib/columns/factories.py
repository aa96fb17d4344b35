"""The functions that make columns, with contrib's parameters and defaults."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.tf1.contrib.columns.base import Column, IdColumn
from tfra_compat.tf1.contrib.columns.crossed import CrossedColumn
from tfra_compat.tf1.contrib.columns.dense import EmbeddingColumn, OneHotColumn
from tfra_compat.tf1.contrib.columns.numeric import BucketizedColumn, RealValuedColumn
from tfra_compat.tf1.contrib.columns.sparse import (
    HashedColumn,
    IntegerizedColumn,
    KeysColumn,
    SparseColumn,
    VocabularyFileColumn,
    WeightedColumn,
)

__all__ = [
    "bucketized_column",
    "create_feature_spec_for_parsing",
    "crossed_column",
    "embedding_column",
    "one_hot_column",
    "real_valued_column",
    "shared_embedding_columns",
    "sparse_column_with_hash_bucket",
    "sparse_column_with_integerized_feature",
    "sparse_column_with_keys",
    "sparse_column_with_vocabulary_file",
    "weighted_sparse_column",
]


def sparse_column_with_hash_bucket(
    column_name: str,
    hash_bucket_size: int,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
    hash_keys: Sequence[Sequence[int]] | None = None,
) -> HashedColumn:
    if hash_keys is not None and {len(key) for key in hash_keys} != {2}:
        raise ValueError(f"hash_keys of column {column_name!r} must be pairs: {hash_keys}")
    keys = tuple(map(tuple, hash_keys or ()))
    return HashedColumn(column_name, hash_bucket_size, combiner, dtype, keys)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: tf.DType = tf.int64
) -> IntegerizedColumn:
    if not dtype.is_integer:
        raise ValueError(f"column {column_name!r} must hold integers: {dtype}")
    return IntegerizedColumn(column_name, bucket_size, combiner, dtype)


def sparse_column_with_keys(
    column_name: str,
    keys: Iterable[Any],
    default_value: int = -1,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
) -> KeysColumn:
    keys = tuple(keys)
    return KeysColumn(column_name, len(keys), combiner, dtype, keys, default_value)


def sparse_column_with_vocabulary_file(
    column_name: str,
    vocabulary_file: str,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
) -> VocabularyFileColumn:
    if vocab_size is None:
        raise ValueError(f"column {column_name!r} needs vocab_size")
    size = vocab_size + num_oov_buckets
    return VocabularyFileColumn(
        column_name, size, combiner, dtype, vocabulary_file, num_oov_buckets, default_value
    )


def weighted_sparse_column(
    sparse_id_column: IdColumn, weight_column_name: str, dtype: tf.DType = tf.float32
) -> WeightedColumn:
    _check_kind("weighted_sparse_column", [sparse_id_column], SparseColumn, CrossedColumn)
    _check_numeric(weight_column_name, dtype)
    return WeightedColumn(sparse_id_column, weight_column_name, dtype)


def real_valued_column(
    column_name: str,
    dimension: int = 1,
    default_value: float | list[float] | None = None,
    dtype: tf.DType = tf.float32,
    normalizer: Callable[..., Any] | None = None,
) -> RealValuedColumn:
    if not isinstance(dimension, int) or dimension < 1:
        raise ValueError(f"column {column_name!r} needs a positive dimension: {dimension!r}")
    _check_numeric(column_name, dtype)
    if default_value is None:
        return RealValuedColumn(column_name, dimension, None, dtype, normalizer)
    defaults = default_value if isinstance(default_value, list) else [default_value] * dimension
    if len(defaults) != dimension:
        raise ValueError(f"column {column_name!r} needs {dimension} default values: {defaults}")
    if not all(isinstance(each, int if dtype.is_integer else (int, float)) for each in defaults):
        raise TypeError(f"the default of column {column_name!r} is no {dtype.name}: {defaults}")
    converted = tuple(defaults if dtype.is_integer else map(float, defaults))
    return RealValuedColumn(column_name, dimension, converted, dtype, normalizer)


def bucketized_column(
    source_column: RealValuedColumn, boundaries: Sequence[float]
) -> BucketizedColumn:
    _check_kind("bucketized_column", [source_column], RealValuedColumn)
    if len(boundaries) == 0 or list(boundaries) != sorted(boundaries):
        raise ValueError(f"column {source_column.name!r} needs sorted boundaries: {boundaries}")
    return BucketizedColumn(source_column, tuple(sorted(set(boundaries))))


def crossed_column(
    columns: Iterable[IdColumn],
    hash_bucket_size: int,
    combiner: str = "sum",
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    hash_key: int | None = None,
) -> CrossedColumn:
    columns = list(columns)
    _check_kind("crossed_column", columns, SparseColumn, BucketizedColumn, CrossedColumn)
    _check_checkpoint(ckpt_to_load_from, tensor_name_in_ckpt)
    if len(columns) < 2 or hash_bucket_size < 2:
        raise ValueError(
            "crossed_column needs at least two columns and two buckets; "
            f"got {len(columns)} and {hash_bucket_size}"
        )
    by_name = tuple(sorted(columns, key=lambda column: column.name))
    return CrossedColumn(
        by_name, hash_bucket_size, hash_key, combiner, ckpt_to_load_from, tensor_name_in_ckpt
    )


def one_hot_column(sparse_id_column: IdColumn) -> OneHotColumn:
    return OneHotColumn(sparse_id_column)


def embedding_column(
    sparse_id_column: IdColumn,
    dimension: int,
    combiner: str = "mean",
    initializer: Any = None,
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> EmbeddingColumn:
    _check_checkpoint(ckpt_to_load_from, tensor_name_in_ckpt)
    return EmbeddingColumn(
        sparse_id_column,
        dimension,
        combiner,
        initializer,
        ckpt_to_load_from,
        tensor_name_in_ckpt,
        max_norm,
        trainable,
    )


def shared_embedding_columns(
    sparse_id_columns: Sequence[IdColumn],
    dimension: int,
    combiner: str = "mean",
    shared_embedding_name: str | None = None,
    initializer: Any = None,
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> Sequence[EmbeddingColumn]:
    if not sparse_id_columns:
        raise ValueError("shared_embedding_columns needs at least one column")
    _check_kind("shared_embedding_columns", sparse_id_columns, SparseColumn, WeightedColumn)
    _check_same_ids(sparse_id_columns)
    if len(sparse_id_columns) > 1 and not shared_embedding_name:
        shared_embedding_name = _shared_name(sparse_id_columns)
    options = (combiner, initializer, ckpt_to_load_from, tensor_name_in_ckpt, max_norm, trainable)
    shared = [
        dataclasses.replace(
            embedding_column(column, dimension, *options),
            shared_embedding_name=shared_embedding_name,
        )
        for column in sparse_id_columns
    ]
    return tuple(shared) if len(shared) > 1 else shared  # Programs concatenate the result.


def create_feature_spec_for_parsing(
    feature_columns: Iterable[Column] | Mapping[Any, Column],
) -> dict[str, Any]:
    """The `features` argument of `tf.parse_example` for these columns."""
    if isinstance(feature_columns, Mapping):
        feature_columns = feature_columns.values()
    columns = list(feature_columns)
    _check_kind("create_feature_spec_for_parsing", columns, Column)
    return {name: spec for column in columns for name, spec in column.config.items()}


def _shared_name(columns: Sequence[IdColumn]) -> str:
    ordered = sorted(columns, key=lambda column: (isinstance(column, WeightedColumn), column.name))
    names = [column.name for column in ordered[:3]]
    if len(columns) > 3:
        names.append(f"plus_{len(columns) - 3}_others")
    return "_".join([*names, "shared_embedding"])


def _check_same_ids(columns: Sequence[IdColumn]) -> None:
    first, *others = [
        column.sparse_id_column if isinstance(column, WeightedColumn) else column
        for column in columns
    ]
    for other in others:
        if first.vocabulary and other.vocabulary:
            alike = first.vocabulary == other.vocabulary
        else:
            alike = first.dtype.is_integer == other.dtype.is_integer
        if not alike or first.length != other.length:
            raise ValueError(
                f"columns {first.name!r} and {other.name!r} cannot share an embedding: "
                "they differ in size, type or vocabulary"
            )


def _check_kind(function: str, columns: Iterable[Any], *kinds: type) -> None:
    for column in columns:
        if not isinstance(column, kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{function} takes a contrib {wanted}, not {column!r}")


def _check_numeric(name: str, dtype: tf.DType) -> None:
    if not (dtype.is_integer or dtype.is_floating):
        raise ValueError(f"feature {name!r} must hold numbers: {dtype}")


def _check_checkpoint(path: str | None, tensor_name: str | None) -> None:
    if (path is None) != (tensor_name is None):
        raise ValueError("give both of ckpt_to_load_from and tensor_name_in_ckpt, or neither")
