"""The deep and the linear layers over contrib columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
import tf_slim

from tfra_compat.tf1.contrib.columns.base import Column, DenseColumn, IdColumn, Inputs, partitions
from tfra_compat.tf1.contrib.columns.numeric import RealValuedColumn
from tfra_compat.tf1.contrib.columns.sparse import WeightedColumn

__all__ = [
    "input_from_feature_columns",
    "joint_weighted_sum_from_feature_columns",
    "weighted_sum_from_feature_columns",
]


def input_from_feature_columns(
    columns_to_tensors: Mapping[str, Any],
    feature_columns: Iterable[Column],
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
    scope: Any = None,
    cols_to_outs: dict[Column, tf.Tensor] | None = None,
) -> tf.Tensor:
    """The columns side by side, as the first layer of a network."""
    inputs = Inputs(dict(columns_to_tensors))
    outputs = {}
    with _scope(scope, "input_from_feature_columns", columns_to_tensors):
        for column in _in_order(feature_columns):
            if not isinstance(column, DenseColumn):
                raise ValueError(
                    f"column {column.name!r} holds ids; wrap it in embedding_column or "
                    "one_hot_column for input_from_feature_columns"
                )
            with tf.variable_scope(None, column.name):
                outputs[column] = column._get_dense_tensor(inputs, weight_collections, trainable)
        if cols_to_outs is not None:
            cols_to_outs.update(outputs)
        return tf.concat(list(outputs.values()), axis=1)


def weighted_sum_from_feature_columns(
    columns_to_tensors: Mapping[str, Any],
    feature_columns: Iterable[Column],
    num_outputs: int,
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
    scope: Any = None,
) -> tuple[tf.Tensor, dict[Column, list[tf.Variable]], tf.Variable]:
    """A linear model: its output, each column's variables, and its bias."""
    inputs = Inputs(dict(columns_to_tensors))
    zeros = _zeros_maker(weight_collections, trainable)
    terms, variables = [], {}
    with _scope(scope, "weighted_sum_from_feature_columns", columns_to_tensors):
        for column in _in_order(feature_columns):
            with tf.variable_scope(None, column.name):
                variable, term = _linear_term(column, inputs, num_outputs, zeros)
            column.restore(variable)
            terms.append(tf.reshape(term, [-1, num_outputs]))
            variables[column] = partitions(variable)
        bias = zeros("bias_weight", [num_outputs])
        return tf.nn.bias_add(tf.add_n(terms), bias), variables, bias


def joint_weighted_sum_from_feature_columns(
    columns_to_tensors: Mapping[str, Any],
    feature_columns: Iterable[Column],
    num_outputs: int,
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
    scope: Any = None,
) -> tuple[tf.Tensor, list[tf.Variable], tf.Variable]:
    """A linear model whose columns share one table: its output, that table, and its bias."""
    inputs = Inputs(dict(columns_to_tensors))
    zeros = _zeros_maker(weight_collections, trainable)
    with _scope(scope, "joint_weighted_sum_from_feature_columns", columns_to_tensors):
        shifted, rows = [], 0
        for column in _in_order(feature_columns):
            _check_joinable(column)
            ids = inputs.get(column)
            # An unknown key's -1 lands on the last row of the column before. TensorFlow 1.15
            # did the same, and its checkpoints were trained that way.
            shifted.append(ids.with_values(tf.cast(ids.values, tf.int64) + rows))
            rows += column._num_buckets
        with tf.variable_scope(None, "linear_weights"):
            table = zeros("weights", [rows, num_outputs])
            total = tf.nn.safe_embedding_lookup_sparse(
                table, tf.sparse.concat(1, shifted), combiner="sum"
            )
        bias = zeros("bias_weight", [num_outputs])
        return tf.nn.bias_add(total, bias), partitions(table), bias


def _linear_term(
    column: Column, inputs: Inputs, num_outputs: int, zeros: Callable[..., Any]
) -> tuple[Any, tf.Tensor]:
    if isinstance(column, IdColumn):
        ids, weights = column._get_sparse_tensors(inputs)
        table = zeros("weights", [column._num_buckets, num_outputs])
        return table, tf.nn.safe_embedding_lookup_sparse(table, ids, weights, column.combiner)
    if isinstance(column, RealValuedColumn):
        values = inputs.get(column)
        kernel = zeros("weight", [values.shape[1], num_outputs])
        return kernel, tf.matmul(values, kernel)
    raise ValueError(f"a linear model cannot take column {column.name!r}; give it the ids' column")


def _check_joinable(column: Column) -> None:
    if not isinstance(column, IdColumn) or isinstance(column, WeightedColumn):
        problem = "is not a column of unweighted ids"
    elif column.combiner != "sum":
        problem = f"has combiner={column.combiner!r}, not 'sum'"
    elif getattr(column, "ckpt_to_load_from", None) is not None:
        problem = "has its own ckpt_to_load_from"
    else:
        return
    raise ValueError(
        f"column {column.name!r} {problem}, so it cannot join the others in one table; "
        "use weighted_sum_from_feature_columns"
    )


def _in_order(feature_columns: Iterable[Column]) -> list[Column]:
    by_key: dict[tuple[Any, ...], Column] = {}
    for column in feature_columns:
        if not isinstance(column, Column):
            raise TypeError(f"expected a column from tf.contrib.layers, not {column!r}")
        if column.sort_key in by_key:
            raise ValueError(f"column {column.name!r} is given twice")
        by_key[column.sort_key] = column
    if not by_key:
        raise ValueError("feature_columns is empty")
    return [by_key[key] for key in sorted(by_key)]


def _scope(scope: Any, default_name: str, features: Mapping[str, Any]) -> tf.variable_scope:
    return tf.variable_scope(scope, default_name, list(features.values()))


def _zeros_maker(collections: Sequence[str] | None, trainable: bool) -> Callable[..., Any]:
    return functools.partial(
        tf_slim.model_variable,
        initializer=tf.zeros_initializer(),
        trainable=trainable,
        collections=collections,
    )
