"""Gives whole hashes to the tables that `widening.py` chose.

The ops from the hash to the table are cloned, and all other consumers keep the buckets. Only the
ops that give regrouped tensors change in place.
"""

from __future__ import annotations

from tfra_compat.graph import key_flow
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT64, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import accumulators, buckets
from tfra_compat.lowering.keys.widening import Flow, Widening


def lower(context: Context, widening: Widening) -> None:
    graph, cloner = context.graph, _Cloner(context.graph)
    refused = {obstacle.node for _, obstacle in widening.refusals}
    for name, flow in widening.flows.items():
        table = context.swapped[name]
        for tensor in flow.tensors:
            cloner.widen(table, flow, tensor)
        for node, position in (*widening.accesses[name], *flow.feeders, *flow.ends):
            if node.name in graph.retired:
                graph.refuse(graph[node.name], _no_buckets(table))
            elif node.name not in refused:
                wide = cloner.widen(table, flow, node.inputs[position])
                if node.op == "SparseAccumulatorApplyGradient":
                    wide = accumulators.entering(graph, table, node, wide)
                graph.put(key_flow.with_int64_input(graph, graph[node.name], position, wide))
        # Any id is a key once its modulo is gone.
        signed = any(graph[each].op == "FloorMod" for each in flow.buckets)
        for column in map(graph.__getitem__, map(context.root, table.columns)):
            graph.put(
                column.with_attrs(wide=True, negative_ids=signed or table.options.negative_ids)
            )


class _Cloner:
    """Tables that share a hash share its clones."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._wide: dict[Tensor, Tensor] = {}

    def widen(self, table: Table, flow: Flow, tensor: Tensor) -> Tensor:
        if tensor in self._wide:
            return self._wide[tensor]
        graph, node = self._graph, self._graph[tensor]
        name = buckets.wide_name(node.name)
        if node.name in flow.buckets:
            whole_hash = graph.put(buckets.removed(graph, node, table.rows), node)
            wide = Tensor(whole_hash.node, tensor.port)
        elif positions := key_flow.sources(graph, tensor):
            clone = node if flow.tensors[tensor] else graph.nodes.get(name, node.renamed(name))
            for at in positions:
                source = self.widen(table, flow, node.inputs[at])
                clone = key_flow.with_int64_input(graph, clone, at, source)
            wide = Tensor(graph.put(clone).node, tensor.port)
        elif key_flow.feeders(graph, tensor):
            wide = accumulators.leaving(graph, table, tensor)
        else:
            return graph.put(graph.make(name, "Cast", [tensor], node.device, DstT=INT64))
        graph.unfeedable[tensor] = _no_buckets(table)
        if flow.tensors[tensor]:
            graph.unfetchable[tensor] = _no_buckets(table)
        self._wide[tensor] = wide
        return wide


def _no_buckets(table: Table) -> str:
    return (
        f"the table '{table.name}' gets whole hashes, no longer bucket ids. "
        "keep_buckets=True keeps the buckets"
    )
