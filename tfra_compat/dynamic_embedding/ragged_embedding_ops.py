"""The sparse lookups, for ids in a `tf.RaggedTensor`. They take a table or a shadow."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat.dynamic_embedding import lookups

__all__ = ["embedding_lookup_sparse", "safe_embedding_lookup_sparse"]


def embedding_lookup_sparse(
    params: Any,
    sp_ids: Any,
    sp_weights: Any,
    name: str = "embedding_lookup_sparse",
    combiner: str = "mean",
) -> tf.Tensor:
    ids, weights = _as_sparse(sp_ids, sp_weights)
    name, combiner = name or "embedding_lookup_sparse", combiner or "mean"
    return lookups.embedding_lookup_sparse(params, ids, weights, name=name, combiner=combiner)


def safe_embedding_lookup_sparse(
    embedding_weights: Any,
    sparse_ids: Any,
    sparse_weights: Any = None,
    combiner: str = "mean",
    default_id: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    ids, weights = _as_sparse(sparse_ids, sparse_weights)
    name, combiner = name or "safe_embedding_lookup_sparse", combiner or "mean"
    return lookups.safe_embedding_lookup_sparse(
        embedding_weights, ids, weights, combiner, default_id, name
    )


def _as_sparse(ids: Any, weights: Any) -> tuple[tf.SparseTensor, tf.SparseTensor | None]:
    for what, given in (("ids", ids), ("weights", ids if weights is None else weights)):
        if not isinstance(given, tf.RaggedTensor) or given.shape.rank != 2:
            raise TypeError(f"the {what} must be a RaggedTensor of rank 2, not {given!r}")
    # If all examples are empty, there must still be a place for `default_id`.
    rows, longest = tf.unstack(ids.bounding_shape(out_type=tf.int64))
    sparse = tf.SparseTensor(ids.to_sparse().indices, ids.values, [rows, tf.maximum(longest, 1)])
    if weights is None:
        return sparse, None
    splits = (tf.cast(each.row_splits, tf.int64) for each in (ids, weights))
    alike = tf.debugging.assert_equal(*splits, "the weights must have the row lengths of the ids")
    with tf.control_dependencies([alike]):
        return sparse, sparse.with_values(tf.identity(weights.values))
