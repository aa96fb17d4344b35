"""Lets updates read their gradients where they lie in the gradient of a concatenation.

Most models put their embeddings side by side. Cutting that gradient apart again copies all of it,
while every update waits. The concatenation itself stays: if lookups wrote straight into it, the
embeddings could no longer be fed.
"""

from __future__ import annotations

from tfra_compat.graph import accesses, constants
from tfra_compat.graph.devices import task_of
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import INT32, Node, Tensor
from tfra_compat.graph.patterns import match
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.fuse.fusion import bypass_gradient, trace_gradient


def read_in_place(context: Context) -> None:
    """Follows the other fusions, which then need not know its op."""
    graph, running = context.graph, context.running
    for node in map(graph.__getitem__, list(graph.changed)):
        if node.name in running or is_in_body(node.name):
            continue
        if node.op == "TfraCompatCollect":
            _read_in_place(graph, node, 1)
        elif node.op == "TfraCompatUpdate" and node.attr("sum_duplicates").b:
            handle = node.inputs[0]
            in_memory = context.table_of(handle).options.storage == "memory"
            if in_memory and not accesses.entrances(graph, handle):
                update = node.without_attr("nd")._replace(op="TfraCompatUpdateFromSlice")
                _read_in_place(graph, update, accesses.ids_position(node) + 1)


def _read_in_place(graph: Graph, reader: Node, position: int) -> None:
    gradient = trace_gradient(graph, reader.inputs[position])
    if gradient and (sliced := reading_in_place(graph, reader, position, gradient.source)):
        bypass_gradient(graph, gradient)
        graph.put(sliced)


def reading_in_place(graph: Graph, reader: Node, position: int, piece: Tensor) -> Node | None:
    """`reader` with the whole gradient in place of `piece`, if that is a slice of one."""
    cut = graph[piece]
    axis = _last_axis_of_cut(graph, cut)
    if axis is None or task_of(graph[cut.inputs[0]].device) != task_of(reader.device):
        return None
    if cut.op == "Slice":
        whole, starts, sizes = cut.inputs
        index = axis
    else:
        whole, sizes, _ = cut.inputs
        zero = graph.add_constant(cut, "axis", 0, INT32, sizes)
        starts = graph.add(cut, "starts", "Cumsum", sizes, zero, exclusive=True)
        index = piece.port
    reader = reader.with_input(position, whole)
    reader = reader._replace(inputs=(*reader.inputs, starts, sizes))
    return reader.with_attrs(P=2, slice_index=index)


def _last_axis_of_cut(graph: Graph, cut: Node) -> int | None:
    """The axis, if `cut` is the gradient of a concatenation along its last."""
    if cut.op == "SplitV":
        axis = cut.inputs[2]
    elif cut.op == "Slice" and graph[cut.inputs[1]].op == "ConcatOffset":
        axis = graph[cut.inputs[1]].inputs[0]
    else:
        return None
    found = match(graph, axis, ("FloorMod", "axis", "rank"))
    if not found or graph.dtype(cut.inputs[1]) != INT32:
        return None
    number, rank = constants.integer(graph, axis), constants.integer(graph, found["rank"])
    return number if rank is not None and number == rank - 1 else None
