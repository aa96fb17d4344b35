"""Adds the figures of each table to the summaries of a monitored Session."""

from __future__ import annotations

from tfra_compat.graph import marks
from tfra_compat.graph.devices import host_of
from tfra_compat.graph.nodes import STRING, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses.table_calls import figures
from tfra_compat.records import FIGURES


def add_summaries(context: Context) -> None:
    graph, tables = context.graph, context.swapped.values()
    for merge in context.source.of_type("MergeSummary"):
        if tables and marks.MONITORED in merge.attrs:
            added = [_summary(context, merge, table) for table in tables]
            graph.replace(graph[merge.name], "MergeSummary", [*graph[merge.name].inputs, *added])


def _summary(context: Context, merge: Node, table: Table) -> Tensor:
    graph = context.graph
    near = merge._replace(device=host_of(merge.device), inputs=())
    counters = [
        graph.add(
            near,
            f"{table.name}/shard_{number}",
            "TfraCompatCounters",
            context.root(shard.name),
            device=context.device(shard.name),
        )
        for number, shard in enumerate(table.shards)
    ]
    storage = table.options.storage
    uncounted = "new_keys" if storage.is_redis else "hit_rate" if storage == "gpu" else None
    shown = [figure for figure in FIGURES if figure != uncounted]
    names = [f"tfra_compat/{table.name}/{figure}" for figure in shown]
    tags = graph.add_constant(near, f"{table.name}/tags", names, STRING)
    values = figures(graph, near, f"{table.name}/figures", counters, shown)
    return graph.add(near, f"{table.name}/summary", "ScalarSummary", tags, values)
