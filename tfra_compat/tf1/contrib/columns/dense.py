"""Columns that turn ids into a dense vector."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import tensorflow.compat.v1 as tf
import tf_slim

from tfra_compat.tf1.contrib.columns.base import (
    DenseColumn,
    IdColumn,
    IdsAndWeights,
    Inputs,
    as_matrix,
)


@dataclasses.dataclass(frozen=True)
class _OverIds(DenseColumn):
    sparse_id_column: IdColumn

    def __post_init__(self) -> None:
        source = self.sparse_id_column
        if not isinstance(source, IdColumn) or isinstance(source, DenseColumn):
            raise TypeError(f"expected a sparse, weighted or crossed contrib column: {source!r}")

    @property
    def length(self) -> int:
        return self.sparse_id_column.length

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return self.sparse_id_column.config

    def _ids_and_weights(self, inputs: Inputs) -> IdsAndWeights:
        ids, weights = self.sparse_id_column._get_sparse_tensors(inputs)
        return IdsAndWeights(as_matrix(ids), None if weights is None else as_matrix(weights))


@dataclasses.dataclass(frozen=True)
class OneHotColumn(_OverIds):
    @property
    def name(self) -> str:
        return f"{self.sparse_id_column.name}_one_hot"

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return ("one_hot", self.sparse_id_column.sort_key)

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.length])

    def _transform_feature(self, inputs: Inputs) -> tf.Tensor:
        ids, weights = self._ids_and_weights(inputs)
        rows = tf.one_hot(tf.reshape(ids.values, [-1]), self.length)
        if weights is not None:
            rows *= tf.reshape(weights.values, [-1, 1])
        return tf.unsorted_segment_sum(rows, ids.indices[:, 0], ids.dense_shape[0])


@dataclasses.dataclass(frozen=True)
class EmbeddingColumn(_OverIds):
    dimension: int
    combiner: str
    initializer: Any
    ckpt_to_load_from: str | None
    tensor_name_in_ckpt: str | None
    max_norm: float | None
    trainable: bool
    shared_embedding_name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.initializer is not None and not callable(self.initializer):
            raise ValueError(f"the initializer of column {self.name!r} must be callable")

    @property
    def name(self) -> str:
        suffix = "embedding" if self.shared_embedding_name is None else "shared_embedding"
        return f"{self.sparse_id_column.name}_{suffix}"

    @property
    def sort_key(self) -> tuple[Any, ...]:
        fields = (
            self.dimension,
            self.combiner,
            self.ckpt_to_load_from,
            self.tensor_name_in_ckpt,
            self.shared_embedding_name,
            self.max_norm,
            self.trainable,
        )
        return ("embedding", self.sparse_id_column.sort_key, *map(str, fields))

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.dimension])

    def _transform_feature(self, inputs: Inputs) -> IdsAndWeights:
        return self._ids_and_weights(inputs)

    def _get_dense_tensor(
        self, inputs: Inputs, weight_collections: Any = None, trainable: Any = None
    ) -> tf.Tensor:
        ids, weights = inputs.get(self)
        table = self._table(weight_collections, bool(trainable and self.trainable))
        self.restore(table)
        return tf.nn.safe_embedding_lookup_sparse(
            table, ids, weights, self.combiner, name=f"{self.name}weights", max_norm=self.max_norm
        )

    def _table(self, collections: Any, trainable: bool) -> Any:
        if self.shared_embedding_name is None:
            return self._new_table("weights", collections, trainable)
        # The first column of a graph to need the table creates it, in that column's scope.
        key = f"SHARED_EMBEDDING_COLLECTION_{self.shared_embedding_name.upper()}"
        shared = tf.get_collection_ref(key)
        if not shared:
            shared.append(self._new_table(self.shared_embedding_name, collections, trainable))
        (table,) = shared
        if table.shape != [self.length, self.dimension]:
            raise ValueError(
                f"the shared embedding {self.shared_embedding_name!r} has shape {table.shape}, "
                f"but column {self.name!r} needs {(self.length, self.dimension)}"
            )
        return table

    def _new_table(self, name: str, collections: Any, trainable: bool) -> Any:
        # By the number of rows, where `tf.feature_column` scales by the dimension.
        default = tf.truncated_normal_initializer(stddev=1 / math.sqrt(self.length))
        return tf_slim.model_variable(
            name,
            [self.length, self.dimension],
            dtype=tf.float32,
            initializer=default if self.initializer is None else self.initializer,
            trainable=trainable,
            collections=collections,
        )
