"""Finds which runs of a lowered graph save or restore tables, and where they get the path."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfra_compat.graph import accesses, constants
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.core.plans import Restore

_SAVES = ("TfraCompatSave", "TfraCompatShardSave")
_RESTORES = ("TfraCompatRestore", "TfraCompatShardRestore")


@dataclasses.dataclass(eq=False)
class CheckpointUse:
    """The save or the restore of one Saver.

    Attributes:
      path: The tensors that hold the prefix. The first that is fed counts.
      default_path: The prefix if none is fed.
      tables: By its name in the checkpoint, whether each variable has lost its hash buckets.
      restores: Of the looked-up variables, swapped or not.
    """

    saves: bool
    path: list[str]
    default_path: np.ndarray | None
    tables: dict[str, bool] = dataclasses.field(default_factory=dict)
    restores: list[Restore] = dataclasses.field(default_factory=list)


def find(graph: Graph, restores: list[Restore]) -> dict[str, list[CheckpointUse]]:
    """By node, the uses that running it causes. Nothing in a function's body can be fed."""
    ops: dict[CheckpointUse, list[str]] = collections.defaultdict(list)
    use_of = functools.cache(functools.partial(_use, graph))
    for node in graph.of_type(*_SAVES, *_RESTORES):
        for prefix in () if is_in_body(node.name) else _prefixes(graph, node):
            use = use_of(node.op in _SAVES, prefix)
            use.tables.update(_tables(graph, node))
            ops[use].append(node.name)
    for restore in (each for each in restores if not is_in_body(each.op)):
        use = use_of(False, restore.prefix)
        use.restores.append(restore)
        ops[use].append(restore.op)
    found = collections.defaultdict(list)
    for use, names in ops.items():
        for name in graph.descendants(names, controls=True):
            found[name].append(use)
    return dict(found)


def in_run(
    uses: Mapping[str, list[CheckpointUse]], wanted: Iterable[str], feeds: Mapping[str, Any]
) -> Iterator[tuple[CheckpointUse, str]]:
    """Those of the `wanted` nodes, each with its prefix, unless the graph computes that."""
    for use in dict.fromkeys(use for name in wanted for use in uses.get(name, ())):
        value = next((feeds[name] for name in use.path if name in feeds), use.default_path)
        if value is not None and np.size(value) == 1:
            yield use, os.fsdecode(np.asarray(value).item())


def _prefixes(graph: Graph, node: Node) -> list[Tensor]:
    """A save is given a temporary prefix. The op that publishes it has the user's."""
    if node.op in _RESTORES:
        return [node.inputs[0]]
    later = map(graph.__getitem__, graph.descendants([node.name], controls=True))
    return [each.inputs[1] for each in later if each.op == "TfraCompatPublishSave"]


def _use(graph: Graph, saves: bool, prefix: Tensor) -> CheckpointUse:
    tensors = [prefix]
    while graph[tensors[-1]].op in ("Identity", "PlaceholderWithDefault"):
        tensors.append(graph[tensors[-1]].inputs[0])
    value = constants.value_of(graph, tensors[-1])
    return CheckpointUse(saves, list(map(str, tensors)), value)


def _tables(graph: Graph, node: Node) -> dict[str, bool]:
    if "names" in node.attrs:
        return {name.decode(errors="replace"): False for name in node.attr("names").list.s}
    return {
        name.decode(errors="replace"): accesses.column_of(graph, handle).attr("wide").b
        for name, handle in zip(node.attr("column_names").list.s, node.inputs[1:])
    }
