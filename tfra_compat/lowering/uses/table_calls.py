"""Lowers the ops of tfra_compat.table(), which address all of a variable's shards."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.records import FIGURES

_OP = "TfraCompatTableCall"


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    calls = collections.defaultdict(list)
    for use in uses:
        node = context.source[use.node]
        if node.op == _OP and use.position < _variable_count(node):
            calls[node.name].append(use)
    for name, claimed in calls.items():
        node = context.source[name]
        if _variable_count(node) == len(claimed) == len(table.shards):
            yield Rewrite(claimed, functools.partial(_lower, context, node, table))
        else:
            message = f"tfra_compat.table() needs all partitions of '{table.name}'"
            yield Rewrite(claimed, functools.partial(context.refuse, node, message))


def _variable_count(node: Node) -> int:
    return len(node.attr("Tvariables").list.type)


def refuse_on_static(context: Context) -> None:
    for node in context.graph.of_type(_OP):
        if node.name in context.key_calls:
            continue
        table = context.looked_up.get(context.aliases.variable_of(node.inputs[0]) or "")
        why = f"'{table.name}' is static: {context.why_static(table)}" if table else "it is none"
        context.refuse(node, f"tfra_compat.table() needs a swapped table, and {why}")


def _lower(context: Context, node: Node, table: Table) -> None:
    count = _variable_count(node)
    variables, arguments = node.inputs[:count], node.inputs[count:]
    graph = context.graph
    method = node.attr("method").s.decode()
    if method == "keys_of":
        # Only keys/by_value.py can tell the keys. Until then the op must not read the variables.
        handles = [each for alias in variables for each in context.handles(alias)]
        results, field = node.attr("Tresults").list.type, node.attr("field").s
        graph.replace(node, _OP, handles, arguments, Tresults=results, method=method, field=field)
        context.key_calls[node.name] = table.name
        return
    op = f"TfraCompat{method.capitalize()}" if method != "stats" else "TfraCompatCounters"
    shards = []
    for number, alias in enumerate(variables):
        [variable] = context.aliases.of[alias].parts
        role, handle = f"shard_{number}", context.handle(alias)
        if method in ("export", "rows"):
            shards.append(context.read(node, role, op, variable, handle, *arguments))
        else:
            device = context.device(variable)
            shards.append(graph.add(node, role, op, handle, *arguments, device=device))
    if method in ("size", "forget"):
        graph.replace(node, "AddN", shards)
    elif method in ("rows", "levels"):
        graph.replace(node, "DynamicStitch", shards, [Tensor(each.node, 1) for each in shards])
    elif method == "stats":
        graph.replace(node, "Identity", figures(graph, node, "figures", shards))
    elif method == "export":
        frame = context.handle(variables[0])
        keys = context.join(node, "keys", shards, frame)
        rows = context.join(node, "rows", [Tensor(each.node, 1) for each in shards], frame)
        graph.replace(node, "IdentityN", [keys, rows])
    else:
        graph.replace(node.with_controls(each.node for each in shards), "NoOp")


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
