"""Writes the graph after each pass, for contributors to compare."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import tensorflow.compat.v1 as tf

from tfra_compat.lowering.core.context import Context

_FOLDER = "TFRA_COMPAT_DUMP"


def writer(context: Context) -> Callable[[str], None]:
    """Each lowering gets a folder of its own, which starts with the user's graph."""
    if not (parent := os.environ.get(_FOLDER)):
        return lambda name: None
    os.makedirs(parent, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{len(os.listdir(parent)):03d}-", dir=parent))
    numbers = itertools.count()

    def write(name: str) -> None:
        graph = tf.GraphDef(node=[node.to_proto() for node in context.graph.nodes.values()])
        (folder / f"{next(numbers):02d}-{name}.pbtxt").write_text(str(graph), encoding="utf-8")

    write("source")
    return write
