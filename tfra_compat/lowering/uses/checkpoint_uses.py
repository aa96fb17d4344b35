"""Finds which runs of a lowered graph save or restore tables, and where they get the path."""

from __future__ import annotations

import collections
import dataclasses

from tfra_compat.graph import constants
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import Node, Tensor

_SAVES = ("TfraCompatSave", "TfraCompatShardSave")
_RESTORES = ("TfraCompatRestore", "TfraCompatShardRestore")


@dataclasses.dataclass(eq=False)
class CheckpointUse:
    """The save or the restore of one Saver.

    Attributes:
      path: The tensors that hold the prefix. The first that is fed counts.
      default_path: The prefix if none is fed.
      tables: By its name in the checkpoint, whether each variable has lost its hash buckets.
    """

    saves: bool
    path: list[str]
    default_path: bytes | None
    tables: dict[str, bool] = dataclasses.field(default_factory=dict)


def find(graph: Graph) -> dict[str, list[CheckpointUse]]:
    """By node, the uses that running it causes."""
    groups = collections.defaultdict(list)
    for node in graph.of_type(*_SAVES, *_RESTORES):
        if not is_in_body(node.name):
            for prefix in _prefixes(graph, node):
                groups[node.op in _SAVES, prefix].append(node)
    found = collections.defaultdict(list)
    for (saves, prefix), nodes in groups.items():
        use = CheckpointUse(saves, *path_of(graph, prefix))
        for node in nodes:
            use.tables.update(_tables(graph, node))
        for name in graph.descendants([node.name for node in nodes], controls=True):
            found[name].append(use)
    return dict(found)


def _prefixes(graph: Graph, node: Node) -> list[Tensor]:
    """A save is given a temporary prefix. The op that publishes it has the user's."""
    if node.op in _RESTORES:
        return [node.inputs[0]]
    later = map(graph.__getitem__, graph.descendants([node.name], controls=True))
    return [each.inputs[1] for each in later if each.op == "TfraCompatPublishSave"]


def path_of(graph: Graph, prefix: Tensor) -> tuple[list[str], bytes | None]:
    """The tensors that hold a prefix, of which the first that is fed counts, and its default."""
    tensors = [prefix]
    while graph[tensors[-1]].op in ("Identity", "PlaceholderWithDefault"):
        tensors.append(graph[tensors[-1]].inputs[0])
    value = constants.value_of(graph, tensors[-1])
    return list(map(str, tensors)), value.item() if value is not None and value.size == 1 else None


def _tables(graph: Graph, node: Node) -> dict[str, bool]:
    if "names" in node.attrs:
        return {name.decode(errors="replace"): False for name in node.attr("names").list.s}
    return {
        name.decode(errors="replace"): graph[graph.skip_identities(handle)].attr("wide").b
        for name, handle in zip(node.attr("column_names").list.s, node.inputs[1:])
    }
