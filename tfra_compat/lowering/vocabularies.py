"""Warm starts that move rows to a new vocabulary, which TensorFlow does with LoadAndRemapMatrix.

It takes line n of a vocabulary for row n of the saved tensor and of the partitions together. That
holds for `div` only. Here line n is id n, so words keep their rows under `mod` too.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator

from tfra_compat.lowering import marks
from tfra_compat.lowering.aliases import Use
from tfra_compat.lowering.columns import Columns, Rewrite
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import INT64, Node, Tensor
from tfra_compat.lowering.patterns import ASSIGNS
from tfra_compat.lowering.tables import Table


def _starts(columns: Columns, table: Table, nodes: Iterable[Node]) -> list[dict[int, Node]]:
    """For each warm start of the weights or of a slot, the assignment of each shard."""
    starts: dict[bytes, dict[int, Node]] = collections.defaultdict(dict)
    for node in filter(_is_marked, nodes):
        variable = columns.aliases.variable_of(node.inputs[0])
        if variable in table.columns:
            starts[node.attr(marks.VOCABULARY).s][table.columns[variable]] = node
    return list(starts.values())


def _is_marked(node: Node) -> bool:
    return marks.VOCABULARY in node.attrs


def _is_interleaved(table: Table) -> bool:
    return table.strategy == "mod" and len(table.shards) > 1


def plan(columns: Columns, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    by_node = {use.node: use for use in uses if use.direct}
    for start in _starts(columns, table, (columns.source[name] for name in by_node)):
        if _is_interleaved(table) and len(start) == len(table.shards):
            assigns = [start[shard] for shard in sorted(start)]
            claimed = [by_node[node.name] for node in assigns]
            yield Rewrite(claimed, functools.partial(_deal_out, columns, table, assigns))


def _deal_out(columns: Columns, table: Table, assigns: list[Node]) -> None:
    """The values together are the rows in the order of ids, and each shard takes every nth."""
    graph, values = columns.graph, [node.inputs[1] for node in assigns]
    for shard, node in enumerate(assigns):
        handle = columns.handle(node.inputs[0])
        bounds = {"begin": shard, "end": table.rows, "step": len(assigns)}
        limits = [graph.add_constant(node, role, [bounds[role]], INT64) for role in bounds]
        whole = columns.join(node, "by_id", values, handle)
        rows = graph.add(node, "rows", "StridedSlice", whole, *limits)
        columns.replace_effect(node, "TfraCompatAssign", handle, rows)


def lower(columns: Columns, tables: Iterable[Table]) -> None:
    """Lets every remap read a saved table, and by id wherever its result is also placed by id."""
    source, strategies = columns.source, {}
    marked = list(filter(_is_marked, source.of_type(*ASSIGNS)))
    for table in tables:
        swapped = table.shards[0].name in columns.tables
        for start in _starts(columns, table, marked):
            if not _is_interleaved(table) or (swapped and len(start) == len(table.shards)):
                for assign in start.values():
                    strategies[_first_piece(source, assign.inputs[1]).name] = table.strategy
    for node in source.of_type("LoadAndRemapMatrix"):
        ours = columns.graph[node.name]._replace(op="TfraCompatLoadAndRemapMatrix")
        columns.graph.put(ours.with_attrs(strategy=strategies.get(node.name, "")))


def _first_piece(graph: Graph, value: Tensor) -> Node:
    """Rows and columns for words outside the vocabulary are appended to the remapped ones."""
    while graph[value].op == "ConcatV2":
        value = graph[value].inputs[0]
    return graph[value]
