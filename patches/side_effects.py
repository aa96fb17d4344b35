"""Hides a call of the user's code that the user's program did not make."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import logging
import random
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.patches.user_graph import LIBRARIES

# A larger container is data, such as a vocabulary, and would only take time.
_MAX_ITEMS = 1_000
_MAX_OBJECTS = 100_000
_GRAPH_ELEMENTS = (tf.Tensor, tf.Operation, tf.Variable, tf.SparseTensor, tf.RaggedTensor)
_MODES = ("train", "eval", "infer")
_ABSENT = object()


@contextlib.contextmanager
def undone(model_fn: Any) -> Iterator[None]:
    """Drops the block's output, and puts back the seeds and what `model_fn` notes of its graph.

    A `model_fn` may keep its tensors or its mode in attributes, for a hook to read at every step.
    All else stays as it is, since the program's other threads may have changed it meanwhile.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(record=True))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for holder in _reachable(model_fn):
            _remember(stack, holder)
        yield


def _remember(stack: contextlib.ExitStack, holder: Any) -> None:
    if isinstance(holder, types.FunctionType) and not _is_of_a_library(holder.__module__):
        stack.callback(_restore_dict, holder.__globals__, dict(holder.__globals__))
    elif isinstance(holder, dict) and len(holder) <= _MAX_ITEMS:
        stack.callback(_restore_dict, holder, dict(holder))
    elif isinstance(holder, list) and len(holder) <= _MAX_ITEMS:
        stack.callback(_restore_list, holder, list(holder))
    elif isinstance(holder, types.CellType):
        for old in _parts_of(holder):
            stack.callback(_restore_cell, holder, old)
    elif type(holder) is random.Random:
        stack.callback(holder.setstate, holder.getstate())
    elif isinstance(holder, np.random.RandomState):
        stack.callback(holder.set_state, holder.get_state(legacy=False))
    elif isinstance(holder, np.random.Generator):
        stack.callback(setattr, holder.bit_generator, "state", holder.bit_generator.state)


def _restore_dict(holder: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key, new in list(holder.items()):
        old = before.get(key, _ABSENT)
        if _is_to_be_undone(old, new):
            if old is _ABSENT:
                del holder[key]
            else:
                holder[key] = old


def _restore_list(holder: list[Any], before: list[Any]) -> None:
    pairs = itertools.zip_longest(before, holder, fillvalue=_ABSENT)
    if any(old is not new and _holds_graph_elements([old, new]) for old, new in pairs):
        holder[:] = before


def _restore_cell(holder: types.CellType, old: Any) -> None:
    if _is_to_be_undone(old, holder.cell_contents):
        holder.cell_contents = old


def _is_to_be_undone(old: Any, new: Any) -> bool:
    is_flag = isinstance(old, bool) or (isinstance(old, str) and old in _MODES)
    return old is not new and (is_flag or _holds_graph_elements([old, new]))


def _holds_graph_elements(value: Any) -> bool:
    return any(isinstance(each, _GRAPH_ELEMENTS) for each in _reachable(value))


def _reachable(start: Any) -> Iterator[Any]:
    """Nearest first. The objects need not be hashable."""
    found, seen = [start], {id(start)}
    for item in itertools.islice(found, _MAX_OBJECTS):
        yield item
        for part in _parts_of(item):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)


def _parts_of(item: Any) -> Iterable[Any]:
    if isinstance(item, (dict, list, tuple)):
        values = item.values() if isinstance(item, dict) else item
        return list(values) if len(values) <= _MAX_ITEMS else ()
    if isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):
            return [item.cell_contents]
    elif isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    elif isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    elif isinstance(item, types.FunctionType):
        names = () if _is_of_a_library(item.__module__) else item.__code__.co_names
        return [item.__closure__, item.__defaults__, *map(item.__globals__.get, names)]
    elif not isinstance(item, (type, types.ModuleType)):
        kind = type(item)
        if kind.__dictoffset__ and not _is_of_a_library(kind.__module__):
            return [object.__getattribute__(item, "__dict__")]
    return ()


def _is_of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in (*LIBRARIES, "absl", "logging", "threading")
