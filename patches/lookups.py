"""Marks the ops that TensorFlow's lookup functions make, with what only their arguments say."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat import versions
from tfra_compat.graph import families, marks
from tfra_compat.internals import (
    AttrValue,
    PartitionedVariable,
    Variable,
    embedding_ops,
    is_symbolic_tensor,
    try_evaluate_constant,
)
from tfra_compat.options import Options
from tfra_compat.patches import report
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


def patches(options: Callable[[], Options]) -> list[Wrap | Set]:
    return [
        Wrap(
            embedding_ops,
            "_embedding_lookup_and_transform",
            ["params", "ids", "partition_strategy"],
            functools.partial(_mark_lookup, families.GATHER_OPS),
        ),
        _sparse_lookups(options),
        Wrap(embedding_ops, "_prune_invalid_ids", ["sparse_ids"], _mark_pruning),
    ]


def _sparse_lookups(options: Callable[[], Options]) -> Wrap:
    if versions.has_sparse_lookup_impl():
        marker = functools.partial(_mark_sparse_lookup, options)
        return Wrap(embedding_ops, "embedding_lookup_sparse_impl", _SPARSE_PARAMETERS, marker)
    # Every spelling of a sparse lookup finds this name when it is called.
    hider = functools.partial(_hide_distinct_ids, options)
    return Wrap(embedding_ops, "embedding_lookup", ["params", "ids"], hider)


def marking(name: str, value: AttrValue, ops: Collection[str]) -> Any:
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    graph = tf.get_default_graph()
    return graph._attr_scope({name: lambda node: value if node.op in ops else None})


def _mark_lookup(
    ops: Collection[str], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    arguments = call.arguments
    _notice_eager_mode(arguments["params"])
    if ops is families.GATHER_OPS and _would_be_miscounted(arguments["params"], arguments["ids"]):
        arguments["ids"] = _hidden(arguments["ids"])
    strategy = "div" if arguments.get("partition_strategy") == "div" else "mod"
    with marking(marks.LOOKUP, AttrValue(s=strategy.encode()), ops):
        return original(*call.args, **call.kwargs)


def _would_be_miscounted(params: Any, ids: Any) -> bool:
    """Whether constant ids lie outside the declared rows, where a table routes them otherwise."""
    parts = list(params) if isinstance(params, (list, PartitionedVariable)) else []
    if len(parts) < 2 or not versions.counts_constant_ids() or tf.executing_eagerly():
        return False
    if is_symbolic_tensor(ids):
        ids = try_evaluate_constant(ids)
    elif any(map(tf.is_tensor, tf.nest.flatten(ids))):
        return False
    if ids is None or not all(isinstance(part, Variable) and part.shape.rank for part in parts):
        return False
    rows = sum(tf.dimension_value(part.shape[0]) or 0 for part in parts)
    return bool(np.any(np.less(ids, 0) | np.greater_equal(ids, rows)))


def _hidden(ids: Any) -> tf.Tensor:
    """The same ids, where shape inference cannot see their values."""
    ids = tf.convert_to_tensor(ids)
    with marking(marks.HIDES_CONSTANT_IDS, AttrValue(b=True), ["PlaceholderWithDefault"]):
        return tf.placeholder_with_default(ids, ids.shape, "tfra_compat_ids")


def _notice_eager_mode(params: Any) -> None:
    """Such a program never opens a Session, so nothing else would tell its user."""
    first = params[0] if isinstance(params, (list, tuple)) and params else params
    # A variable of no rows stands for a table of `embedding_variable`.
    is_static = isinstance(first, Variable) and first.shape.num_elements() != 0
    if is_static and tf.executing_eagerly_outside_functions():
        name = first.name.partition(":")[0]
        report.warn_once(
            "eager",
            f"'{name}' is looked up in eager mode, where nothing is swapped. The swap needs a "
            "Session or an Estimator. Eager programs can use tfra_compat.dynamic_embedding",
        )


def _mark_sparse_lookup(
    options: Callable[[], Options], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    ids = call.arguments["ids"]
    if _would_count_buckets(options(), call.arguments["params"], ids):
        call.arguments["ids"] = _hidden(ids)
    return _mark_lookup(families.SEGMENT_OPS, original, *call.args, **call.kwargs)


def _hide_distinct_ids(
    options: Callable[[], Options], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    params, ids = call.arguments["params"], call.arguments["ids"]
    is_sparse = isinstance(params, list) and is_symbolic_tensor(ids) and ids.op.type == "Unique"
    if is_sparse and _would_count_buckets(options(), params, ids.op.inputs[0]):
        call.arguments["ids"] = _hidden(ids)
    return original(*call.args, **call.kwargs)


def _would_count_buckets(options: Options, parts: list[Any], ids: Any) -> bool:
    """Whether TensorFlow would count the distinct buckets now, and build that into gradients."""
    may_widen = options.may_remove_buckets() and not tf.executing_eagerly()
    return may_widen and len(parts) > 1 and _is_computed_constant(ids)


def _is_computed_constant(ids: Any) -> bool:
    """A literal cannot be a hash."""
    if not tf.is_tensor(ids) or tf.get_static_value(ids) is not None:
        return False
    return try_evaluate_constant(ids) is not None


def _mark_pruning(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with marking(marks.DROPS_NEGATIVE_IDS, AttrValue(b=True), ["GreaterEqual"]):
        return original(*args, **kwargs)
