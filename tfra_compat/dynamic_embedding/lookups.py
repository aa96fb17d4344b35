"""Lookups that can be trained through."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding.registry import scoped
from tfra_compat.dynamic_embedding.shadow import ShadowVariable
from tfra_compat.dynamic_embedding.trainable import TrainableWrapper
from tfra_compat.dynamic_embedding.variable import Variable

_SEGMENT_REDUCERS = {
    "sum": tf.sparse.segment_sum,
    "mean": tf.sparse.segment_mean,
    "sqrtn": tf.sparse.segment_sqrt_n,
}


def embedding_lookup(
    params: Any,
    ids: Any,
    partition_strategy: str | None = None,
    name: str | None = None,
    validate_indices: bool | None = None,
    max_norm: Any = None,
    return_trainable: bool = False,
) -> Any:
    """The rows of `ids`, in a tensor of shape `ids.shape + [dim]`.

    Args:
      params: A `Variable`. A `ShadowVariable` stands for its table.
      ids: Keys of the table's `key_dtype`, in any shape.
      partition_strategy: Makes no difference: a key has the same row under both strategies.
      name: Outside v1 graphs, lookups of one name share a `TrainableWrapper`.
      validate_indices: Makes no difference: every key is valid.
      max_norm: Scales down the returned rows whose L2 norm is larger.
      return_trainable: Also return the `TrainableWrapper`, for an optimizer's `var_list`.
    """
    rows, trainable = _look_up(params, ids, partition_strategy, name, max_norm)
    return _result(rows, trainable, return_trainable)


def embedding_lookup_unique(
    params: Any,
    ids: Any,
    partition_strategy: str | None = None,
    name: str | None = None,
    validate_indices: bool | None = None,
    max_norm: Any = None,
    return_trainable: bool = False,
) -> Any:
    """As `embedding_lookup`, but asks a server for each distinct key once."""
    rows, trainable = _look_up(params, ids, partition_strategy, name, max_norm, once_each=True)
    return _result(rows, trainable, return_trainable)


@tf.autograph.experimental.do_not_convert
def _look_up(
    params: Any,
    ids: Any,
    partition_strategy: str | None,
    name: str | None,
    max_norm: Any,
    once_each: bool = False,
) -> tuple[tf.Tensor, TrainableWrapper]:
    if partition_strategy not in (None, "mod", "div"):
        raise ValueError(f"partition_strategy must be 'mod' or 'div', not {partition_strategy!r}")
    params, table, name = _only_table(params), _table_of(params), name or "embedding_lookup"
    ids = table._as_keys(ids)
    keys = tf.reshape(ids, [-1]) if once_each and ids.shape.rank != 1 else ids
    if isinstance(params, TrainableWrapper):
        trainable, rows = params, params._look_up(keys, once_each)
    elif tf.executing_eagerly_outside_functions():
        if name not in table._by_name:
            ShadowVariable(table, name)._hidden_in = _calling_module()
        trainable = table._by_name[name]
        rows = trainable._look_up(keys, once_each)
    else:
        with tf.name_scope(scoped(name) + "/"):
            trainable = table._by_name[name] = TrainableWrapper(table, name)
            rows = trainable._look_up(keys, once_each)
            trainable._stand_for(keys, rows, once_each)
    if keys is not ids:
        rows = shaped_like(ids, rows, table.dim)
    for limit in (max_norm, trainable.max_norm):
        if limit is not None:
            rows = tf.clip_by_norm(rows, limit, axes=[-1])
    return rows, trainable


@tf.autograph.experimental.do_not_convert
def _result(rows: tf.Tensor, trainable: TrainableWrapper, return_trainable: bool) -> Any:
    if trainable.trainable and tf.executing_eagerly() and not internals.is_taping():
        trainable.params._untaped_rows[id(rows)] = rows
    if not return_trainable:
        return rows
    trainable._hidden_in = None
    return rows, trainable


def _calling_module() -> Callable[[], Any] | None:
    """A weak reference to the layer or module whose method is running, if there is one."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), tf.Module):
            return weakref.ref(owner)
    return None


def shaped_like(ids: tf.Tensor, rows: tf.Tensor, dim: int) -> tf.Tensor:
    """The rows of the flattened `ids`, in the shape of `ids`."""
    rows = tf.reshape(rows, tf.concat([tf.shape(ids), [dim]], 0))
    rows.set_shape(ids.shape.concatenate([dim]))
    return rows


def embedding_lookup_sparse(
    params: Any,
    sp_ids: Any,
    sp_weights: Any,
    partition_strategy: str | None = None,
    name: str = "embedding_lookup_sparse",
    combiner: str = "mean",
    max_norm: Any = None,
    return_trainable: bool = False,
) -> Any:
    """Combines the rows of each example's ids, as `tf.nn.embedding_lookup_sparse` does."""
    _check_sparse(sp_ids, sp_weights, combiner)
    combined = _combine(params, sp_ids, sp_weights, combiner, partition_strategy, name, max_norm)
    return _result(*combined, return_trainable)


def safe_embedding_lookup_sparse(
    embedding_weights: Any,
    sparse_ids: Any,
    sparse_weights: Any = None,
    combiner: str = "mean",
    default_id: Any = None,
    name: str = "safe_embedding_lookup_sparse",
    partition_strategy: str | None = None,
    max_norm: Any = None,
    return_trainable: bool = False,
) -> Any:
    """As `embedding_lookup_sparse`, over the last axis of ids of any rank.

    An example with no ids gets the row of `default_id`, or zeros. Unless the combiner is "sum",
    ids whose weight is not positive are dropped. Negative ids are keys like any other.
    """
    _check_sparse(sparse_ids, sparse_weights, combiner)
    table = _table_of(embedding_weights)
    leading = sparse_ids.dense_shape[:-1]
    examples = tf.reduce_prod(leading)
    ids = tf.sparse.reshape(sparse_ids, [examples, sparse_ids.dense_shape[-1]])
    weights = None if sparse_weights is None else ids.with_values(sparse_weights.values)
    if weights is not None and combiner != "sum":
        positive = weights.values > 0
        ids, weights = tf.sparse.retain(ids, positive), tf.sparse.retain(weights, positive)
    if default_id is not None:
        ids, _ = tf.sparse.fill_empty_rows(ids, default_id)
        weights = None if weights is None else tf.sparse.fill_empty_rows(weights, 1)[0]
    name += "/embedding_lookup_sparse"
    rows, trainable = _combine(
        embedding_weights, ids, weights, combiner, partition_strategy, name, max_norm, examples
    )
    rows = tf.reshape(rows, tf.concat([leading, [table.dim]], 0))
    rows.set_shape(sparse_ids.shape[:-1].concatenate([table.dim]))
    return _result(rows, trainable, return_trainable)


def _combine(
    params: Any,
    ids: tf.SparseTensor,
    weights: tf.SparseTensor | None,
    combiner: str,
    partition_strategy: str | None,
    name: str,
    max_norm: Any,
    examples: Any = None,
) -> tuple[tf.Tensor, TrainableWrapper]:
    distinct, positions = tf.unique(ids.values)
    name += "/embedding_lookup"
    rows, trainable = _look_up(params, distinct, partition_strategy, name, max_norm)
    if rows.dtype in (tf.float16, tf.bfloat16):
        rows = tf.cast(rows, tf.float32)
    segments = ids.indices[:, 0]
    if weights is None:
        reduce = _SEGMENT_REDUCERS[combiner]
        return reduce(rows, positions, segments, num_segments=examples), trainable

    def per_example(values: tf.Tensor) -> tf.Tensor:
        if examples is None:
            return tf.segment_sum(values, segments)
        return tf.unsorted_segment_sum(values, segments, examples)

    scale = tf.cast(weights.values, rows.dtype)[:, None]
    combined = per_example(tf.gather(rows, positions) * scale)
    if combiner == "mean":
        combined = tf.div_no_nan(combined, per_example(scale))
    elif combiner == "sqrtn":
        combined = tf.div_no_nan(combined, tf.sqrt(per_example(tf.square(scale))))
    return combined, trainable


def _check_sparse(ids: Any, weights: Any, combiner: str) -> None:
    if combiner not in _SEGMENT_REDUCERS:
        raise ValueError(f"combiner must be 'mean', 'sqrtn' or 'sum', not {combiner!r}")
    if not isinstance(ids, tf.SparseTensor):
        raise TypeError(f"the ids must be a SparseTensor, not {type(ids).__name__}")
    if not isinstance(weights, (tf.SparseTensor, type(None))):
        raise TypeError(f"the weights must be a SparseTensor or None, not {type(weights).__name__}")


def _only_table(params: Any) -> Any:
    if isinstance(params, (list, tuple)):
        if len(params) != 1:
            raise ValueError(f"params must be one table, not {len(params)}. Shard it by devices=")
        (params,) = params
    if not isinstance(params, (Variable, TrainableWrapper)):
        raise TypeError(f"params must be a dynamic_embedding.Variable, not {type(params).__name__}")
    return params


def _table_of(params: Any) -> Variable:
    params = _only_table(params)
    return params.params if isinstance(params, TrainableWrapper) else params
