"""Replaces chains of small ops by one op each. The numbers stay, and so do the chains' names.

A retired chain runs only if one of its tensors is fetched.
"""

from __future__ import annotations

from typing import NamedTuple

from tfra_compat.graph import accesses, partitioned
from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.patterns import match
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.fuse import stitch_masks
from tfra_compat.lowering.keys import buckets

_COUNT = ("StridedSlice", ("Shape", "ids"), 0, 1, 1)
_SUM = ("UnsortedSegmentSum", "values", "positions", _COUNT)
REASON = "its work was fused into a swapped table's ops. install(fuse=False) keeps it apart"


def sum_in_updates(context: Context) -> None:
    """Lets an update sum the gradients of repeated ids itself, which it does while it probes."""
    graph = context.graph
    for name in list(graph.changed):
        if graph[name].op == "TfraCompatUpdate":
            _sum_in_update(graph, graph[name])


def _sum_in_update(graph: Graph, update: Node) -> None:
    ids, operands = accesses.rows_of(update)
    unique, found = graph[ids], match(graph, operands, _SUM)
    if not found or unique.op != "Unique":
        return
    if (found["ids"], found["positions"]) != (Tensor(unique.name), Tensor(unique.name, 1)):
        return
    fused = [unique.name, *found.nodes]
    readers = {user.name for name in fused for user, _ in graph.consumers(name)}
    if ids.port != 0 or readers - graph.retired - {update.name, *fused}:
        return
    update = accesses.with_rows(update, unique.inputs[0], found["values"])
    graph.retire(fused, REASON)
    graph.put(update.with_attrs(sum_duplicates=True))


class Gradient(NamedTuple):
    """A gradient, traced back to the op that picked it out of a larger one."""

    source: Tensor
    nodes: list[str]  # Those on the way, and the op itself.


def trace_gradient(graph: Graph, tensor: Tensor) -> Gradient | None:
    nodes = [tensor.node]
    while graph[tensor].op in ("Identity", "Reshape") and is_gradient(graph, tensor.node):
        tensor = graph[tensor].inputs[0]
        nodes.append(tensor.node)
    return Gradient(tensor, nodes) if is_gradient(graph, tensor.node) else None


def bypass_gradient(graph: Graph, gradient: Gradient) -> None:
    """An optimizer makes each pick wait for the others. It is enough to wait for what they do."""
    pick = graph[gradient.source]
    for name in gradient.nodes:
        graph.bypass(name, REASON)
        for gate in map(graph.__getitem__, graph[name].controls):
            others = [graph[each] for each in gate.controls] if gate.op == "NoOp" else []
            alike = {(each.op, each.inputs[:1]) for each in others}
            if alike == {(pick.op, pick.inputs[:1])} and gate.name not in graph.order.stand_ins:
                graph.skip(gate.name, [edge for each in others for edge in edges_of(each)])


def prepare_ids(context: Context) -> None:
    """Fuses the ops that bring a lookup's ids to its shards, outside functions."""
    graph, running = context.graph, context.running
    for name in [name for name in graph.changed if name not in running and not is_in_body(name)]:
        node = graph[name]
        if node.op == "TfraCompatRoute":
            _partition(graph, node)
        elif node.op == "TfraCompatUpdate":
            _skip_flattening(graph, node)


def _skip_flattening(graph: Graph, update: Node) -> None:
    """The gradient of a gather flattens its ids and rows, and an update takes any shape."""
    ids, operands = (graph[each] for each in accesses.rows_of(update))
    scope, _, last = operands.name.rpartition("/")
    is_pair = scope.endswith("_grad") and buckets.narrow_name(ids.name) == f"{scope}/Reshape_1"
    if is_pair and last == "Reshape" and ids.op == operands.op == "Reshape":
        graph.put(accesses.with_rows(update, ids.inputs[0], operands.inputs[0]))
        for node in (ids, operands):
            graph.bypass(node.name, REASON)


def _partition(graph: Graph, route: Node) -> None:
    """Routing, and the two splits that follow it."""
    splits = partitioned.splits(graph, route)
    if not splits or len(graph.users(route.name)) != 2 or len(splits.counting) != 1:
        return
    shards = route.attr("shards").i
    partition = graph.put(route._replace(name=f"{route.name}/all", op="TfraCompatPartition"))
    outputs = graph.outputs(graph[partition])
    graph.replace(splits.indices, "IdentityN", outputs[:shards])
    graph.replace(splits.positions, "IdentityN", outputs[shards:])
    graph.retire(splits.counting, REASON)
    stitch_masks.drop(graph, graph.outputs(splits.positions), REASON)
