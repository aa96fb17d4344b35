"""Lookups through a `ShadowVariable` that the program has made."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat.dynamic_embedding import lookups
from tfra_compat.dynamic_embedding.shadow import DEResourceVariable, ShadowVariable

__all__ = ["DEResourceVariable", "ShadowVariable", "embedding_lookup", "embedding_lookup_unique"]


def embedding_lookup(
    shadow: ShadowVariable,
    ids: Any,
    partition_strategy: str | None = None,
    name: str | None = None,
    validate_indices: bool | None = None,
) -> tf.Tensor:
    """The rows of `ids`, with a gradient for `shadow`."""
    return lookups.embedding_lookup(_checked(shadow), ids, partition_strategy, name)


def embedding_lookup_unique(
    shadow: ShadowVariable,
    ids: Any,
    embedding_size: int,
    with_unique: bool = True,
    name: str | None = None,
) -> Any:
    """The rows of dense or ragged `ids`. `with_unique` asks a server for each distinct key once."""
    if embedding_size != (dim := _checked(shadow).params.dim):
        raise ValueError(f"embedding_size is {embedding_size}, but the rows have {dim} values")
    look_up = lookups.embedding_lookup_unique if with_unique else lookups.embedding_lookup
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(look_up(shadow, ids.flat_values, name=name))
    return look_up(shadow, ids, name=name)


def _checked(shadow: Any) -> ShadowVariable:
    if not isinstance(shadow, ShadowVariable):
        raise TypeError(f"shadow must be a ShadowVariable, not {type(shadow).__name__}")
    return shadow
