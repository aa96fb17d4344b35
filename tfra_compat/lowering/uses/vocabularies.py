"""Warm starts that move rows to a new vocabulary, which TensorFlow does with LoadAndRemapMatrix.

It takes line n of a vocabulary for row n of the saved tensor and of the partitions together. That
holds for `div` only. Where a restore would go by id (see resharding.py), line n is id n, so words
keep their rows under `mod` too.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from tfra_compat.graph import constants, marks
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT64, STRING, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Restore, Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses import resharding

_OP = "TfraCompatLoadAndRemapMatrix"


def _starts(context: Context, table: Table, nodes: Iterable[Node]) -> list[dict[int, Node]]:
    """For each warm start of the weights or of a slot, the assignment of each shard."""
    starts: dict[bytes, dict[int, Node]] = collections.defaultdict(dict)
    for node in filter(_is_marked, nodes):
        variable = context.aliases.variable_of(node.inputs[0])
        if variable in table.columns:
            starts[node.attr(marks.VOCABULARY).s][table.columns[variable]] = node
    return list(starts.values())


def _is_marked(node: Node) -> bool:
    return marks.VOCABULARY in node.attrs


def _is_interleaved(table: Table) -> bool:
    return table.strategy == "mod" and len(table.shards) > 1


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    by_node = {use.node: use for use in uses if use.direct}
    for start in _starts(context, table, (context.source[name] for name in by_node)):
        if _is_interleaved(table) and len(start) == len(table.shards):
            assigns = [start[each] for each in sorted(start)]
            claimed = [by_node[node.name] for node in assigns]
            yield Rewrite(claimed, functools.partial(_deal_out, context, table, assigns))


def lower(context: Context) -> None:
    """Lets every remap read a saved table, and by id only if its result can be placed by id."""
    source, graph = context.source, context.graph
    for node in source.of_type("LoadAndRemapMatrix"):
        never = graph.add_constant(node, "never", resharding.NEVER, STRING, node.inputs[1])
        ours = graph[node.name]._replace(op=_OP, inputs=(*graph[node.name].inputs, never))
        graph.put(ours.with_attrs(shards=1, strategy="div"))
    marked = list(filter(_is_marked, source.of_type(*ASSIGNS)))
    for table in context.all_tables:
        for start in _starts(context, table, marked):
            assigns = [start[each] for each in sorted(start)]
            context.restores.append(_lower_start(context, table, assigns))


def _lower_start(context: Context, table: Table, assigns: list[Node]) -> Restore:
    graph, is_swapped = context.graph, table.shards[0].name in context.tables
    remaps = [_remap_of(context.source, node.inputs[1]) for node in assigns]
    is_dealt = _is_interleaved(table) and is_swapped and len(assigns) == len(table.shards)
    reshard = resharding.default_for(table, is_swapped)
    if _is_interleaved(table) and not is_dealt:
        reshard = resharding.NEVER
    switch = graph.add_constant(remaps[0], "reshard", reshard, STRING)
    for remap in remaps:
        ours = graph[remap.name].with_input(len(remap.inputs), switch)
        graph.put(ours.with_attrs(shards=len(table.shards), strategy=table.strategy))
    prefix, name = remaps[0].inputs[0], constants.value_of(graph, remaps[0].inputs[1])
    saved_as = b"" if name is None else name.item()
    fed = switch if is_swapped else None
    return Restore(switch.node, table, prefix, saved_as, reshard, fed, has_vocabulary=True)


def _deal_out(context: Context, table: Table, assigns: list[Node]) -> None:
    """By id, each shard takes every nth of all the values. By position it takes its own."""
    graph, values, start = context.graph, [node.inputs[1] for node in assigns], 0
    # The output that `lower` adds to the op.
    by_id = Tensor(_remap_of(context.source, values[0]).name, 1)
    for shard, node in enumerate(assigns):
        handle, end = context.handle(node.inputs[0]), start + table.shards[shard].shape[0]
        choices = [
            graph.add_constant(node, role, np.array(bounds)[:, None], INT64)
            for role, bounds in [
                ("id_bounds", [shard, table.rows, len(assigns)]),
                ("position_bounds", [start, end, 1]),
            ]
        ]
        chosen = graph.add(node, "chosen", "SelectV2", by_id, *choices)
        bounds = graph.outputs(graph[graph.add(node, "bounds", "Unpack", chosen, num=3)])
        whole = context.join(node, "whole", values, handle)
        rows = graph.add(node, "rows", "StridedSlice", whole, *bounds)
        context.replace_effect(node, "TfraCompatAssign", handle, rows)
        start = end


def _remap_of(graph: Graph, value: Tensor) -> Node:
    """Rows and columns for words outside the vocabulary are appended to the remapped ones."""
    while graph[value].op == "ConcatV2":
        value = graph[value].inputs[0]
    return graph[value]
