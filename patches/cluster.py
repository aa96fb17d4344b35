"""Adds the remedy to the errors that come from a server which is set up wrongly."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import BaseSession
from tfra_compat.patches.ledger import Set, Wrap

_REMEDIES = {
    r"Op type not registered 'TfraCompat": (
        "a task of this cluster runs without this version of tfra_compat. Start every task, "
        "parameter servers included, with `tfra-compat run`"
    ),
    r"_tables_\d+ did not exist|(?s:No such file|Failed to find).*/TfraCompat/(save|tables)_\d": (
        "a server reads and writes the rows of its own tables. If the checkpoint's folder exists "
        "here, check that every server sees it under the same path"
    ),
}


def patches() -> list[Wrap | Set]:
    return [Wrap(BaseSession, "_do_call", ["self", "fn"], _with_remedy)]


def _with_remedy(original: Callable[..., Any], session: Any, *args: Any) -> Any:
    try:
        return original(session, *args)
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
        for symptom, remedy in _REMEDIES.items():
            if session.sess_str and re.search(symptom, error.message):
                message = f"tfra_compat: {remedy}.\n{error.message}"
                raise type(error)(error.node_def, error.op, message) from None
        raise
