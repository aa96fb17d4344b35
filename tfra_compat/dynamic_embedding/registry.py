"""The tables of the current graph, or of eager execution, by name."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding.base_variable import BaseVariable

# A collection whose key is no string stays out of exported graphs.
_ALL, _SHARED = ("tfra_compat.tables",), ("tfra_compat.shared_tables",)


class GraphKeys:
    """The names of two collections that stay empty, as in TFRA."""

    DYNAMIC_EMBEDDING_VARIABLES = "dynamic_embedding_variables"
    TRAINABLE_DYNAMIC_EMBEDDING_VARIABLES = "trainable_dynamic_embedding_variables"


def _collection(key: tuple[str]) -> list[Any]:
    graph = tf.get_default_graph()
    # A tf.function must find the program's tables, or it would train one of its own. But layers
    # that Keras builds eagerly inside a scratch graph share tables only within that graph.
    if key is _ALL or not tf.executing_eagerly():
        while graph.building_function:
            graph = graph.outer_graph
    return graph.get_collection_ref(key)


def scoped(name: str) -> str:
    scope = tf.get_variable_scope().name
    return f"{scope}/{name}" if scope else name


def tables() -> list[BaseVariable]:
    return [table for reference in _collection(_ALL) if (table := reference()) is not None]


def add(table: BaseVariable) -> None:
    _collection(_ALL)[:] = map(weakref.ref, [*tables(), table])


def discard(table: BaseVariable) -> None:
    _collection(_ALL).remove(weakref.ref(table))


def share(table: BaseVariable) -> None:
    """Keeps a table for later calls of `get_variable`."""
    _collection(_SHARED).append(table)


@contextlib.contextmanager
def sharing_nothing() -> Iterator[None]:
    kept = _collection(_SHARED)
    before, kept[:] = list(kept), []
    try:
        yield
    finally:
        kept[:] = before


def shared(
    name: str, reuse: Any, key_dtype: Any, value_dtype: Any, dim: int
) -> BaseVariable | None:
    table = next((each for each in _collection(_SHARED) if each.name == name), None)
    if table is None:
        return None
    if not reuse:
        raise ValueError(
            f"the table '{name}' already exists. To share it, open its variable scope with "
            "reuse=True or reuse=tf.compat.v1.AUTO_REUSE"
        )
    has = (table.key_dtype.name, table.value_dtype.name, table.dim)
    wanted = (tf.as_dtype(key_dtype).name, tf.as_dtype(value_dtype).name, dim)
    if has != wanted:
        raise ValueError(f"the table '{name}' has the keys, values and dim {has}, not {wanted}")
    return table
