"""The kinds of ops that several passes tell apart."""

from __future__ import annotations

import re

from tfra_compat.graph.nodes import Node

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
SEGMENT_OPS = frozenset(
    f"SparseSegment{combiner}{suffix}"
    for combiner in ("Sum", "Mean", "SqrtN")
    for suffix in ("", "WithNumSegments")
)
GATHER_OPS = frozenset({"Gather", "GatherNd", "GatherV2", "ResourceGather", "ResourceGatherNd"})
LOOKUP_OPS = GATHER_OPS | SEGMENT_OPS
HOROVOD_GATHERS = ("HorovodAllgather", "HorovodGroupedAllgather")
# They give every task the tensors of all.
COLLECTIVE_GATHERS = ("CollectiveGather", "CollectiveGatherV2", *HOROVOD_GATHERS)
CONDITIONALS = ("If", "StatelessIf")

_ENTRANCES = ("Enter", "RefEnter", "RefSwitch", "Switch", "_Arg")
_TRAINING_OP = re.compile(
    r"(Resource)?(Sparse)?(Apply(?!.*Quant)|AccumulatorApplyGradient)"
    r"|(Resource)?Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)$"
)


def is_training_op(node: Node) -> bool:
    return bool(_TRAINING_OP.match(node.op))


def is_entrance(node: Node) -> bool:
    """Whether it takes a tensor into a branch, a loop or a function."""
    return node.op in _ENTRANCES


def enters_a_loop(node: Node) -> bool:
    return node.op in ("Enter", "RefEnter")


def ends_a_round(node: Node) -> bool:
    """Whether it hands a tensor to the next round of a v1 loop."""
    return node.op in ("NextIteration", "RefNextIteration")
