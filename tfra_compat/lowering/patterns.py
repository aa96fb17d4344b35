"""Matches expressions against small patterns, and names the families of ops that passes share.

A pattern is one of:
  ("Add|AddV2", pattern, ...)   one of these ops, with these inputs
  "name"                        any tensor, and the same one wherever the name appears
  7                             a constant with this value
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Union

from tfra_compat.lowering import constants
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import Node, Tensor

Pattern = Union[str, int, tuple[Any, ...]]

ELEMENTWISE = frozenset(
    [
        "Abs",
        "Add",
        "AddN",
        "AddV2",
        "Cast",
        "CheckNumerics",
        "ClipByValue",
        "DivNoNan",
        "Equal",
        "Exp",
        "Greater",
        "GreaterEqual",
        "Identity",
        "IsFinite",
        "IsInf",
        "IsNan",
        "Less",
        "LessEqual",
        "Log",
        "Maximum",
        "Minimum",
        "Mul",
        "Neg",
        "NotEqual",
        "Pow",
        "RealDiv",
        "Relu",
        "Rsqrt",
        "Select",
        "SelectV2",
        "Sigmoid",
        "Sign",
        "Snapshot",
        "Sqrt",
        "Square",
        "SquaredDifference",
        "StopGradient",
        "Sub",
        "Tanh",
    ]
)
ASSIGNS = frozenset({"Assign", "AssignVariableOp"})

_TRAINING_OP = re.compile(
    r"(Resource)?(Sparse)?(Apply(?!.*Quant)|AccumulatorApplyGradient)"
    r"|(Resource)?Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)$"
)


def is_training_op(node: Node) -> bool:
    return bool(_TRAINING_OP.match(node.op))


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
    node = graph[tensor]
    ops, *operands = pattern
    if node.op not in ops.split("|") or len(node.inputs) != len(operands):
        return False
    found.nodes.append(node.name)
    return all(extend_match(graph, *pair, found) for pair in zip(node.inputs, operands))


def only_feeds(graph: Graph, names: list[str], *others: str) -> bool:
    """Whether nothing reads the outputs of `names` but those nodes and `others`."""
    allowed = {*names, *others}
    return all(user.name in allowed for name in names for user, _ in graph.consumers(name))
