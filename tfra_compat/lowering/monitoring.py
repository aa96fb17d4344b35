"""The figures of a table, for tfra_compat.table() and for the summaries of a monitored Session."""

from __future__ import annotations

from collections.abc import Sequence

from tfra_compat.lowering import marks
from tfra_compat.lowering.columns import Columns
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import STRING, Node, Tensor
from tfra_compat.lowering.placement import host_of
from tfra_compat.lowering.tables import Table
from tfra_compat.records import FIGURES


def figures(
    graph: Graph, near: Node, role: str, counters: Sequence[Tensor], names: Sequence[str] = FIGURES
) -> Tensor:
    """A float64 vector in the order of `names`, from the TfraCompatCounters of all shards."""
    total = graph.add(near, f"{role}/total", "AddN", counters)
    each = graph.add(near, f"{role}/each", "Unpack", total, num=len(FIGURES) + 1)
    *counts, hits, lookups = graph.outputs(graph[each])
    hit_rate = graph.add(near, f"{role}/hit_rate", "DivNoNan", hits, lookups)
    by_name = dict(zip(FIGURES, [*counts, hit_rate]))
    return graph.add(near, role, "Pack", [by_name[name] for name in names])


def add_summaries(columns: Columns, tables: Sequence[Table]) -> None:
    graph = columns.graph
    for merge in columns.source.of_type("MergeSummary"):
        if tables and marks.MONITORED in merge.attrs:
            added = [_summary(columns, merge, table) for table in tables]
            graph.replace(graph[merge.name], "MergeSummary", [*graph[merge.name].inputs, *added])


def _summary(columns: Columns, merge: Node, table: Table) -> Tensor:
    graph = columns.graph
    near = merge._replace(device=host_of(merge.device), inputs=())
    counters = [
        graph.add(
            near,
            f"{table.name}/shard_{number}",
            "TfraCompatCounters",
            columns.root(shard.name),
            device=columns.device(shard.name),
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
