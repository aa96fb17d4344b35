"""Lowers the ops of tfra_compat.table(), which address all of a variable's shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tfra_compat.lowering import monitoring
from tfra_compat.lowering.aliases import Use
from tfra_compat.lowering.columns import Columns, Rewrite
from tfra_compat.lowering.nodes import Node, Tensor
from tfra_compat.lowering.tables import Table

_OP = "TfraCompatTableCall"


def plan(columns: Columns, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    """Only claims the uses. A call on a static table needs lowering too, into a refusal."""
    for use in uses:
        node = columns.source[use.node]
        if node.op == _OP and use.position < _variable_count(node):
            yield Rewrite([use], lambda: None)


def _variable_count(node: Node) -> int:
    return len(node.attr("Tvariables").list.type)


def lower(columns: Columns, looked_up: Mapping[str, Table]) -> None:
    for node in columns.source.of_type(_OP):
        variables = node.inputs[: _variable_count(node)]
        table = looked_up.get(columns.aliases.variable_of(variables[0]) or "")
        if not table or not all(map(columns.is_swapped, variables)):
            why = (
                f"'{table.name}' is static: {table.obstacles[0].reason}" if table else "it is none"
            )
            columns.refuse(node, f"tfra_compat.table() needs a swapped table, and {why}")
        elif len(variables) != len(table.shards):
            columns.refuse(node, f"tfra_compat.table() needs all partitions of '{table.name}'")
        else:
            _lower(columns, node, variables, node.inputs[len(variables) :])


def _lower(
    columns: Columns, node: Node, variables: tuple[Tensor, ...], arguments: tuple[Tensor, ...]
) -> None:
    graph = columns.graph
    method = node.attr("method").s.decode()
    op = f"TfraCompat{method.capitalize()}" if method != "stats" else "TfraCompatCounters"
    shards = []
    for number, alias in enumerate(variables):
        [variable] = columns.aliases.of[alias].parts
        role, handle = f"shard_{number}", columns.handle(alias)
        if method == "export":
            shards.append(columns.read(node, role, op, variable, handle))
        else:
            device = columns.device(variable)
            shards.append(graph.add(node, role, op, handle, *arguments, device=device))
    if method == "size":
        graph.replace(node, "AddN", shards)
    elif method == "stats":
        graph.replace(node, "Identity", monitoring.figures(graph, node, "figures", shards))
    elif method == "export":
        frame = columns.handle(variables[0])
        keys = columns.join(node, "keys", shards, frame)
        rows = columns.join(node, "rows", [Tensor(each.node, 1) for each in shards], frame)
        graph.replace(node, "IdentityN", [keys, rows])
    else:
        graph.replace(node.with_controls(each.node for each in shards), "NoOp")
