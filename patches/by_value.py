"""Lets programs copy tables by value: fetch the variables, and feed the values to assignments.

A table that is fetched in a list or a dict comes as a TableCopy if an array cannot hold it. Fetched
alone, it is usually wanted for its numbers, so it is an array or an error.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.table_copy import TableCopy
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.order import CONTROL
from tfra_compat.internals import c_api
from tfra_compat.lowering.uses import copies
from tfra_compat.patches.ledger import OnImport, Wrap
from tfra_compat.patches.lowered_graph import LoweredGraph, name_of
from tfra_compat.versions.renamed import KERAS_BACKENDS

# On a graph: the copies that it holds in place of constants, by the names of their placeholders.
_HELD = "_tfra_compat_copies"
# On a variable of Keras: an op that assigns to it, and the placeholder for the value.
_ASSIGN = "_tfra_compat_assign"


def patches() -> list[OnImport]:
    return [OnImport(name, _patches_of_keras) for name in KERAS_BACKENDS]


def _patches_of_keras(backend: Any) -> list[Wrap]:
    # Keras 3 has no graph mode.
    if not hasattr(backend, "get_session"):
        return []
    return [Wrap(backend, "batch_set_value", ["tuples"], functools.partial(_set_weights, backend))]


def _set_weights(backend: Any, original: Callable[..., None], tuples: Any) -> None:
    """Keras makes an array of each value before it feeds it."""
    if tf.executing_eagerly() or tf.get_default_graph().building_function:
        return original(tuples)
    others, assigns, feeds = [], [], {}
    with backend.get_graph().as_default():
        for variable, value in tuples or ():
            if not isinstance(value, TableCopy):
                others.append((variable, value))
                continue
            if not hasattr(variable, _ASSIGN):
                fed = tf.placeholder(variable.dtype.base_dtype)
                setattr(variable, _ASSIGN, (tf.group(variable.assign(fed)), fed))
            assign, fed = getattr(variable, _ASSIGN)
            assigns.append(assign)
            feeds[fed] = value
        if assigns:
            backend.get_session().run(assigns, feeds)
    return original(others)


def _as_tensor(value: TableCopy, dtype: Any = None, name: Any = None, as_ref: bool = False) -> Any:
    """For `variable.assign(value)`. Each run that needs the placeholder is given the copy."""
    packed, graph = value.packed, tf.get_default_graph()
    is_plain_graph = not tf.executing_eagerly() and not graph.building_function
    if packed is None or not is_plain_graph or dtype not in (None, tf.as_dtype(packed.dtype)):
        return tf.convert_to_tensor(np.asarray(value), dtype, name)
    with tf.control_dependencies(None):
        placeholder = tf.placeholder(packed.dtype, value.shape, "copy_of_a_table")
    setattr(graph, _HELD, {**getattr(graph, _HELD, {}), placeholder.name: value.copy()})
    return placeholder


tf.register_tensor_conversion_function(TableCopy, _as_tensor)


class Request(NamedTuple):
    """Takes the place of a run's options, which TensorFlow hands on without looking at them."""

    options: Any
    # Taken out of the feeds, of which TensorFlow would make arrays. By the names of their tensors.
    fed: Mapping[str, TableCopy]
    is_nested: bool


class Copying:
    """Gives and takes the copies of one Session."""

    def __init__(self, graph: tf.Graph, lowered: LoweredGraph, extend: Callable[[], None]) -> None:
        self._graph, self._lowered, self._extend = graph, lowered, extend
        self._lock = threading.Lock()
        self._added: set[str] = set()
        self._copiers: dict[str, copies.Copier | None] = {}
        self._executed_held: dict[tuple[tuple[str, ...], ...], list[str]] = {}

    def request(self, fetches: Any, feeds: Any, options: Any) -> tuple[Any, Request]:
        """Takes the arguments of `Session.run`. Returns the feeds that are left."""
        fed = {}
        if feeds and TableCopy in map(type, feeds.values()):
            feeds = dict(feeds)
            for key, value in list(feeds.items()):
                if isinstance(value, TableCopy) and (name := self._taker(key, value)):
                    fed[name] = feeds.pop(key)
        return feeds, Request(options, fed, isinstance(fetches, (list, tuple, Mapping)))

    def _taker(self, key: Any, value: TableCopy) -> str | None:
        """The tensor's name if the copy fits it. Otherwise TensorFlow casts it, or raises."""
        tensor = self._graph.as_graph_element(key, allow_operation=False)
        fits = (
            value.packed is not None
            and tensor.dtype.base_dtype == tf.as_dtype(value.packed.dtype)
            and tensor.shape.is_compatible_with(value.shape)
            and self._graph.is_feedable(tensor)
        )
        return tensor.name if fits else None

    def run(
        self,
        request: Request,
        feeds: dict[Any, Any],
        fetches: list[Any],
        targets: list[Any],
        stock: Callable[[dict[Any, Any], list[Any]], list[Any]],
    ) -> list[Any]:
        """As `stock(feeds, fetches)`, on the C API's tensors."""
        lowered, given = self._lowered, {}
        if request.fed or hasattr(self._graph, _HELD):
            wanted = (*map(name_of, fetches), *map(c_api.TF_OperationName, targets))
            given = self._given(request.fed, tuple(map(name_of, feeds)), wanted)
        feeds = lowered.prepare_run({**feeds, **given} if given else feeds, fetches, targets)
        # To run the assignment of a copy is to fetch the variable.
        gives_copies = request.is_nested or given
        found = [self._copier(name_of(each)) for each in fetches] if gives_copies else []
        if not any(found):
            return stock(feeds, fetches)
        fed = set(map(name_of, feeds))
        found = [each if each and fed.isdisjoint(each.skipped) else None for each in found]

        def output(copier: copies.Copier, port: int) -> Any:
            return lowered.private.output(Tensor(copier.node.name, port))

        results = stock(
            feeds,
            [output(copier, 0) if copier else each for each, copier in zip(fetches, found)]
            + [output(copier, 1) for copier in found if copier],
        )
        refusals = iter(results[len(fetches) :])
        return [
            self._value(copier, value, next(refusals)) if copier else value
            for value, copier in zip(results, found)
        ]

    def _given(
        self, fed: Mapping[str, TableCopy], others: tuple[str, ...], wanted: tuple[str, ...]
    ) -> dict[Any, np.ndarray]:
        """What to feed for each copy: itself if only tables take it, and otherwise its rows."""
        lowered, held = self._lowered, getattr(self._graph, _HELD, {})
        names = (*others, *fed)
        if held and (names, wanted) not in self._executed_held:
            executed = lowered.lowering.executed(names, wanted)
            needed = [name for name in held if Tensor.parse(name).node in executed]
            self._executed_held[names, wanted] = [name for name in needed if name not in names]
        fed = {**{name: held[name] for name in self._executed_held.get((names, wanted), ())}, **fed}
        if not fed:
            return {}
        cut = {each for name in (*others, *fed) for each in lowered.fed_with(name)}
        ends = (Tensor.parse(name) if ":" in name else Tensor(name, CONTROL) for name in wanted)
        as_rows = copies.read_as_rows(lowered.lowering.running, cut, ends)
        return {
            lowered.private.output(Tensor.parse(name)): value.packed
            if value.packed is not None and as_rows.isdisjoint(lowered.fed_with(name))
            else np.asarray(value)
            for name, value in fed.items()
        }

    def _copier(self, name: str) -> copies.Copier | None:
        if name not in self._copiers:
            with self._lock:
                found = copies.copier(self._lowered.lowering.running, Tensor.parse(name))
                if found and found.node.name not in self._added:
                    self._lowered.add_node(found.node)
                    self._extend()
                    self._added.add(found.node.name)
                self._copiers[name] = found
        return self._copiers[name]

    def _value(self, copier: copies.Copier, value: np.ndarray, refusal: bytes) -> Any:
        if value.ndim == len(copier.shape):
            return value
        message = f"tfra_compat: table '{copier.table}': {refusal.decode()}"
        error = functools.partial(_refusal, self._lowered.way_back.with_advice, message)
        return TableCopy(copier.table, copier.shape, value, error if refusal else None)


def _refusal(with_advice: Callable[[Any], Exception], message: str) -> Exception:
    return with_advice(tf.errors.InvalidArgumentError(None, None, message))
