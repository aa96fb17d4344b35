"""The names of TensorFlow 1.15.5, as tests/tf1/list_names.py found them.

Each module's name is followed by indented lines, which begin with where their names come from:

    tensorflow.python.ops.control_flow_ops
     . CondContext cond:cond                        made here; `cond` is also `tf.cond`
     tensorflow.python.ops.gen_control_flow_ops no_op      imported
     tensorflow.python.ops util=control_flow_util/         imported as `util`, and a module
"""

from __future__ import annotations

import functools
import gzip
import re
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    """Where an object was made. `paths` lead from `tf` to it, and are known only there."""

    home: str
    name: str
    is_module: bool
    paths: list[str]


@functools.cache
def modules() -> dict[str, str]:
    """Each module's lines, not yet parsed."""
    text = gzip.decompress(Path(__file__).with_name("tensorflow_1_15.txt.gz").read_bytes())
    blocks = (block.partition("\n") for block in re.split(r"\n(?! )", text.decode()))
    return {module: lines for module, _, lines in blocks}


def children(package: str) -> list[str]:
    return [name for name in modules() if name.rpartition(".")[0] == package]


@functools.cache
def entries(module: str) -> dict[str, Entry]:
    found = {}
    for line in modules().get(module, "").splitlines():
        home, *words = line.split()
        for word in words:
            names, *paths = word.rstrip("/").split(":")
            name, _, original = names.partition("=")
            found[name] = Entry(
                module if home == "." else home, original or name, word.endswith("/"), paths
            )
    return found


def has(module: str, name: str) -> bool:
    return name in entries(module) or f"{module}.{name}" in modules()
