"""The gradient of a one-part sparse lookup refuses ids beyond the declared rows.

It gets their positions among the distinct ids instead, which gives the same result.
"""

from __future__ import annotations

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor

GRADIENTS = [f"SparseSegment{combiner}GradV2" for combiner in ("Sum", "Mean", "SqrtN")]


def lift_range_check(graph: Graph, gradient: Node, distinct: Tensor | None = None) -> None:
    """`distinct` is the TfraCompatSortedUnique of its ids, if there is one already."""
    ids = distinct or graph.add(gradient, "ids", "TfraCompatSortedUnique", gradient.inputs[1])
    inputs = (gradient.inputs[0], Tensor(ids.node, 1), gradient.inputs[2])
    count = graph.add(gradient, "count", "Size", ids)
    values = graph.add(gradient, "values", gradient.op, *inputs, count)
    graph.replace(gradient, "IdentityN", [values, ids])
