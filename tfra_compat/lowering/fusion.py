"""Lets an update sum the gradients of repeated ids itself, which it does while it probes."""

from __future__ import annotations

from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import Node, Tensor
from tfra_compat.lowering.patterns import match

_COUNT = ("StridedSlice", ("Shape", "ids"), 0, 1, 1)
_SUM = ("UnsortedSegmentSum", "values", "positions", _COUNT)


def sum_in_updates(graph: Graph) -> None:
    for name in list(graph.changed):
        if graph[name].op == "TfraCompatUpdate":
            _fuse(graph, graph[name])


def _fuse(graph: Graph, update: Node) -> None:
    at = update.attr("N").i
    ids, operands = update.inputs[at : at + 2]
    unique, found = graph[ids], match(graph, operands, _SUM)
    if not found or unique.op != "Unique":
        return
    if (found["ids"], found["positions"]) != (Tensor(unique.name), Tensor(unique.name, 1)):
        return
    fused = [unique.name, *found.nodes]
    readers = {user.name for name in fused for user, _ in graph.consumers(name)}
    if ids.port != 0 or readers - graph.retired - {update.name, *fused}:
        return
    update = update.with_input(at, unique.inputs[0]).with_input(at + 1, found["values"])
    waits = (each for name in fused for each in graph[name].controls if each not in fused)
    graph.put(update.with_attrs(sum_duplicates=True).with_controls(waits))
    graph.retire(fused, "a swapped table sums its gradients itself")
