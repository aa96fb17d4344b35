"""Matches expressions against small patterns.

A pattern is one of:
  ("Add|AddV2", pattern, ...)   one of these ops, with these inputs
  "name"                        any tensor, and the same one wherever the name appears
  7                             a constant with this value
  [0.5, 1]                      a scalar or a vector that is constant, with these elements
"""

from __future__ import annotations

import dataclasses
from typing import Any, Union

from tfra_compat.graph import constants
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor

Pattern = Union[str, int, list[Any], tuple[Any, ...]]


@dataclasses.dataclass
class Match:
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    nodes: list[str] = dataclasses.field(default_factory=list)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


def match(graph: Graph, tensor: Tensor, pattern: Pattern) -> Match | None:
    found = Match()
    return found if extend_match(graph, tensor, pattern, found) else None


def extend_match(graph: Graph, tensor: Tensor, pattern: Pattern, found: Match) -> bool:
    if isinstance(pattern, str):
        return found.tensors.setdefault(pattern, tensor) == tensor
    if isinstance(pattern, int):
        return constants.integer(graph, tensor) == pattern
    if isinstance(pattern, list):
        value = constants.value_of(graph, tensor)
        return value is not None and value.ndim <= 1 and value.reshape(-1).tolist() == pattern
    node = graph[tensor]
    ops, *operands = pattern
    if node.op not in ops.split("|") or len(node.inputs) != len(operands):
        return False
    found.nodes.append(node.name)
    return all(extend_match(graph, *pair, found) for pair in zip(node.inputs, operands))


def restored_value(graph: Graph, assign: Node) -> tuple[Tensor, list[Node]] | None:
    """The output of RestoreV2 that an op assigns, and the ops between the two."""
    tensor, between = assign.inputs[1], []
    while graph[tensor].op in ("Identity", "Reshape"):
        between.append(graph[tensor])
        tensor = graph[tensor].inputs[0]
    return (tensor, between) if graph[tensor].op == "RestoreV2" else None


def only_feeds(graph: Graph, names: list[str], *others: str) -> bool:
    """Whether nothing reads the outputs of `names` but those nodes and `others`."""
    allowed = {*names, *others}
    return all(user.name in allowed for name in names for user, _ in graph.consumers(name))
