"""The way of a handle from its column to a table op, and the ids that the op gets."""

from __future__ import annotations

from collections.abc import Iterator

from tfra_compat.graph import families, functions
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor

# They take any number of sparse gradients.
PROGRAM_OPS = ("TfraCompatEvaluate", "TfraCompatSum", "TfraCompatSweep")
UPDATE_OPS = ("TfraCompatSweep", "TfraCompatUpdate")


def handed_from(graph: Graph, handle: Tensor) -> Tensor:
    """The same handle, one op nearer to its column."""
    node = graph[handle]
    return node.inputs[handle.port if functions.is_loop(node) else 0]


def _way(graph: Graph, handle: Tensor) -> list[Tensor]:
    """From the column to `handle`."""
    way = [handle]
    while graph[way[-1]].inputs:
        way.append(handed_from(graph, way[-1]))
    return way[::-1]


def column_of(graph: Graph, handle: Tensor) -> Node:
    return graph[_way(graph, handle)[0]]


def entrances(graph: Graph, handle: Tensor) -> list[Tensor]:
    """The outputs by which the handle entered branches, loops and functions, outermost first."""
    return [each for each in _way(graph, handle) if families.is_entrance(graph[each])]


def carry(
    graph: Graph, entrance: Node, port: int, tensor: Tensor, name: str, device: str
) -> Tensor:
    """Takes a handle or a ref where that output of `entrance` goes, by a twin of that op."""
    if entrance.op == "_Arg":
        return functions.pass_handle(graph, entrance, tensor)
    given, op = graph.output_ports(graph[tensor])[tensor.port], entrance.op.removeprefix("Ref")
    twin = entrance.twin(name)._replace(op=f"Ref{op}" if given.arg.is_ref else op, device=device)
    return Tensor(graph.put(twin.with_input(0, tensor).with_attrs(T=given.dtype)).node, port)


def table_of(column: Node) -> str:
    return str(column.attr("table_name").s.decode())


def ids_position(node: Node) -> int:
    """The input by which a Find or an Update gets its ids. An update's operands come next."""
    return 1 if node.op == "TfraCompatFind" else int(node.attr("N").i)


def rows_of(update: Node) -> tuple[Tensor, ...]:
    """Its ids and its operands."""
    return update.inputs[ids_position(update) :][:2]


def with_rows(update: Node, ids: Tensor, operands: Tensor) -> Node:
    at = ids_position(update)
    return update.with_input(at, ids).with_input(at + 1, operands)


def row_accesses(graph: Graph) -> Iterator[tuple[Node, int, str]]:
    """Each op on rows, the position of its ids, and the name of its table."""
    for name in list(graph.changed):
        node = graph[name]
        if node.op in ("TfraCompatFind", "TfraCompatUpdate"):
            yield node, ids_position(node), table_of(column_of(graph, node.inputs[0]))
        elif node.op in PROGRAM_OPS:
            first = node.attr("N").i
            for position in range(first, first + node.attr("M").i):
                yield node, position, table_of(column_of(graph, node.inputs[0]))
