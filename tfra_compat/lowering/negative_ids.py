"""Stops safe lookups from dropping negative ids, for tables where they are keys."""

from __future__ import annotations

from collections.abc import Collection

from tfra_compat.lowering import key_flow, marks
from tfra_compat.lowering.graph import Graph

# From a comparison to the positions that it keeps.
_MASK_OPS = ("LogicalAnd", "Where")


def keep_negative_ids(graph: Graph, tables: Collection[str]) -> None:
    accesses = key_flow.row_accesses(graph) if tables else ()
    pending = [node.inputs[position] for node, position, table in accesses if table in tables]
    seen = set()
    while pending:
        node = graph[pending.pop()]
        if node.name in seen:
            continue
        seen.add(node.name)
        if marks.DROPS_NEGATIVE_IDS in node.attrs:
            graph.replace(node, "Equal", node.inputs[0], node.inputs[0])
        elif node.op in _MASK_OPS or key_flow.carried_inputs(graph, node):
            pending += node.inputs
