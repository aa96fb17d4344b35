"""Marks the ops that TensorFlow's lookup functions make, with what only their arguments say."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import AttrValue, embedding_ops
from tfra_compat.lowering import marks
from tfra_compat.patches.ledger import Set, Wrap

_SPARSE_PARAMETERS = [
    "params",
    "segment_ids",
    "sp_weights",
    "ids",
    "combiner",
    "ignore_weights",
    "max_norm",
    "allow_fast_lookup",
    "partition_strategy",
]


def patches() -> list[Wrap | Set]:
    return [
        Wrap(
            embedding_ops,
            "_embedding_lookup_and_transform",
            ["params", "ids", "partition_strategy"],
            functools.partial(_mark_lookup, marks.GATHER_OPS),
        ),
        Wrap(
            embedding_ops,
            "embedding_lookup_sparse_impl",
            _SPARSE_PARAMETERS,
            functools.partial(_mark_lookup, marks.SEGMENT_OPS),
        ),
        Wrap(embedding_ops, "_prune_invalid_ids", ["sparse_ids"], _mark_pruning),
    ]


def _marking(name: str, value: AttrValue, ops: Collection[str]) -> Any:
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    graph = tf.get_default_graph()
    return graph._attr_scope({name: lambda node: value if node.op in ops else None})


def _mark_lookup(
    ops: Collection[str], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    strategy = "div" if arguments.get("partition_strategy") == "div" else "mod"
    with _marking(marks.LOOKUP, AttrValue(s=strategy.encode()), ops):
        return original(*args, **kwargs)


def _mark_pruning(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _marking(marks.DROPS_NEGATIVE_IDS, AttrValue(b=True), ["GreaterEqual"]):
        return original(*args, **kwargs)
