"""Stops safe lookups from dropping negative ids, for tables where they are keys."""

from __future__ import annotations

from tfra_compat.graph import accesses, key_flow, marks
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context

# From a comparison to the positions that it keeps.
_MASK_OPS = ("LogicalAnd", "Where")


def keep_negative_ids(context: Context) -> None:
    graph = context.graph
    tables = {name for name, table in context.swapped.items() if table.options.negative_ids}

    def onward(name: str) -> list[str]:
        node = graph[name]
        passes_on = node.op in _MASK_OPS or key_flow.carried_inputs(graph, node)
        return [each.node for each in node.inputs] if passes_on else []

    found = accesses.row_accesses(graph) if tables else ()
    starts = [node.inputs[position].node for node, position, table in found if table in tables]
    for node in [graph[name] for name in walk(starts, onward)]:
        if marks.DROPS_NEGATIVE_IDS in node.attrs:
            graph.replace(node, "Equal", node.inputs[0], node.inputs[0])
