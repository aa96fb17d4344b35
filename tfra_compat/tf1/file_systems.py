"""Gives back `s3://` and `hdfs://`, which TensorFlow 1.x opened with no further import."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat import file_schemes
from tfra_compat.patches import ledger

_GROUP = "tf1 file systems"


def install(undo: ExitStack) -> None:
    """Nothing says which paths a program will open, so what is missing is told when one fails."""
    first, *others = file_schemes.IN_TENSORFLOW_IO
    if not (missing := file_schemes.load(first)):
        return
    advice = {
        f"File system scheme '{scheme}' not implemented": missing.replace(first, scheme, 1)
        for scheme in (first, *others)
    }

    def explain(
        original: Callable[..., None], error: Any, node_def: Any, op: Any, message: Any, *args: Any
    ) -> None:
        for symptom, remedy in advice.items():
            if isinstance(message, str) and symptom in message and remedy not in message:
                message = f"{message}\ntfra_compat: {remedy}"
        original(error, node_def, op, message, *args)

    parameters = ["self", "node_def", "op", "message"]
    ledger.apply(
        _GROUP, [ledger.Wrap(tf.errors.UnimplementedError, "__init__", parameters, explain)]
    )
    undo.callback(ledger.undo, _GROUP)
