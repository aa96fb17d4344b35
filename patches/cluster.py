"""Marks what differs between replicas, and adds the remedy to the errors of a wrong server."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph import marks
from tfra_compat.internals import (
    AttrValue,
    BaseSession,
    collective_ops,
    is_symbolic_tensor,
    summary_op_util,
)
from tfra_compat.patches.ledger import Set, Wrap, require

_SUMMARISED = {"histogram": "values", "scalar": "tensor"}
_OWN_MODULES = (__name__, Wrap.__module__)
# A server appends its latest log lines, which may be about any earlier run.
_SERVER_LOG = re.compile(r"Recent warning and error logs:(\n  .*)*")
_REMEDIES = {
    r"Op type not registered 'TfraCompat": (
        "a task of this cluster runs without this version of tfra_compat. Start every task, "
        "parameter servers included, with `tfra-compat run`"
    ),
    r"_tables_\d+ did not exist|(No such file|Failed to find).*/TfraCompat/(save|tables)_\d": (
        "a server reads and writes the rows of its own tables. If the checkpoint's folder exists "
        "here, check that every server sees it under the same path"
    ),
}


def patches() -> list[Wrap | Set]:
    for name, parameter in _SUMMARISED.items():
        require(tf.summary, name, ["name", parameter])
    return [
        Wrap(summary_op_util, "skip_summary", [], _mark_skipped),
        Wrap(collective_ops, "broadcast_recv", ["shape", "dtype"], _mark_initial_value),
        Wrap(BaseSession, "_do_call", ["self", "fn"], _with_remedy),
    ]


def _caller() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(each for each in frames if each.f_globals["__name__"] not in _OWN_MODULES)


def _mark_initial_value(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """MultiWorkerMirroredStrategy builds each worker's initial value, and passes only its shape."""
    received, caller = original(*args, **kwargs), _caller()
    own = caller.f_locals.get("initial_value")
    is_for_a_variable = caller.f_code.co_name == "initial_value_fn"
    if is_for_a_variable and isinstance(own, tf.Tensor) and is_symbolic_tensor(received):
        received.op._set_attr(marks.INITIAL_VALUE, AttrValue(s=own.name.encode()))
    return received


def _mark_skipped(original: Callable[[], Any]) -> Any:
    """Every spelling of a summary calls this, but with no argument: only its caller has that."""
    skips = original()
    if skips and not tf.executing_eagerly():
        caller = _caller()
        tensor = caller.f_locals.get(_SUMMARISED.get(caller.f_code.co_name, ""))
        if isinstance(tensor, tf.Tensor) and tensor.graph is tf.get_default_graph():
            tensor.op._set_attr(marks.SUMMARY_SKIPPED, AttrValue(b=True))
    return skips


def _with_remedy(original: Callable[..., Any], session: Any, *args: Any) -> Any:
    try:
        return original(session, *args)
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
        own = _SERVER_LOG.sub("", error.message)
        for symptom, remedy in _REMEDIES.items():
            if session.sess_str and re.search(symptom, own, re.DOTALL):
                message = f"tfra_compat: {remedy}.\n{error.message}"
                raise type(error)(error.node_def, error.op, message) from None
        raise
