"""Sends all the ids, rows or gradients between two tasks as one message.

TensorFlow makes a remote call for each tensor that crosses, and a model with many tables spends
most of its step on those. Here the tensors are packed on one side and unpacked on the other.
The lookups stay separate ops, so that they run on all threads and each can be fetched alone.

A pack would make a run compute all its members, whatever is fetched. So each member enters through
a gate, and the Session feeds an empty tensor to the gates of those that a run does not need.
A gate is a Merge, because Grappler drops a control edge if another path leads the same way. It
counts paths through fed tensors too, but none through a Merge.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from tfra_compat.graph.branches import Branches
from tfra_compat.graph.devices import host_of, task_of
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import RESOURCE, Node, Tensor
from tfra_compat.lowering.core.context import Context

_ROW_OPS = ("TfraCompatFind", "TfraCompatSum", "TfraCompatSweep", "TfraCompatUpdate")


class Gate(NamedTuple):
    tensor: Tensor
    dtype: int
    is_needed: bool


class _Edge(NamedTuple):
    tensor: Tensor
    reader: str
    position: int


def pack(context: Context) -> None:
    graph, running = context.graph, context.running
    # With packed transfers, half-synchronous ranks can wait for each other for ever.
    if graph.of_type("HorovodBroadcast"):
        return
    branches = Branches(graph)
    edges = [
        edge
        for edge in dict.fromkeys(_row_edges(graph))
        if edge.reader not in running
        and task_of(graph[edge.tensor].device) != task_of(graph[edge.reader].device)
        # A tensor of a branch that is not taken would take the whole message with it.
        and not branches.around(edge.tensor)
    ]
    hops = _hops(graph, edges)
    messages: dict[object, dict[Tensor, list[_Edge]]] = collections.defaultdict(dict)
    for edge in edges:
        route = (host_of(graph[edge.tensor].device), host_of(graph[edge.reader].device))
        messages[route, hops[edge.tensor.node]].setdefault(edge.tensor, []).append(edge)
    for members in messages.values():
        if len(members) > 1:
            _pack(graph, members)


def _row_edges(graph: Graph) -> Iterator[_Edge]:
    for node in map(graph.__getitem__, graph.changed):
        if node.op in _ROW_OPS and not is_in_body(node.name):
            for position, port in enumerate(graph.input_ports(node)):
                if port.dtype != RESOURCE:
                    yield _Edge(node.inputs[position], node.name, position)
            for reader, position in graph.consumers(node.name):
                if reader.op != "_Arg":
                    yield _Edge(Tensor(node.name), reader.name, position)


def _hops(graph: Graph, edges: list[_Edge]) -> dict[str, int]:
    """By node, the most of `edges` on any path to it.

    Tensors with equal counts do not depend on each other's arrival, so they can travel together.
    """
    crossing = {(edge.tensor.node, edge.reader) for edge in edges}
    hops: dict[str, int] = collections.defaultdict(int)
    pending = collections.deque(dict.fromkeys(edge.tensor.node for edge in edges))
    while pending:
        name = pending.popleft()
        for user in graph.users(name):
            count = hops[name] + ((name, user.name) in crossing)
            if count > hops[user.name]:
                hops[user.name] = count
                pending.append(user.name)
    return hops


def _pack(graph: Graph, members: dict[Tensor, list[_Edge]]) -> None:
    tensor, (first, *_) = next(iter(members.items()))
    near, role = graph[first.reader], f"message_{first.position}"
    source = host_of(graph[tensor].device)
    entries = [
        graph.add(near, f"{role}/gate_{number}", "Merge", [member], device=source)
        for number, member in enumerate(members)
    ]
    packed = graph.add(near, f"{role}/pack", "TfraCompatPackMessage", entries, device=source)
    dtypes = [graph.dtype(member) for member in members]
    unpack = graph.add(
        near, role, "TfraCompatUnpackMessage", packed, T=dtypes, device=host_of(near.device)
    )
    for port, edges in enumerate(members.values()):
        for edge in edges:
            graph.relay(edge.reader, edge.position, Tensor(unpack.node, port))


def gates(
    nodes: Mapping[str, Node],
    feeds: Container[Tensor],
    wanted: Iterable[Tensor | str],
    detours: Mapping[Tensor, Tensor],
) -> list[Gate]:
    pending = list(wanted)
    seen: set[Tensor | str] = set()
    found: dict[Tensor, None] = {}
    while pending:
        item = pending.pop()
        if item in seen or item in feeds:
            continue
        seen.add(item)
        if isinstance(item, str):
            pending += [*nodes[item].inputs, *nodes[item].controls]
        elif item in detours:
            pending.append(detours[item])
        elif nodes[item.node].op == "TfraCompatUnpackMessage":
            members = nodes[nodes[item.node].inputs[0].node].inputs
            found.update(dict.fromkeys(members))
            pending.append(members[item.port])
        else:
            pending.append(item.node)
    return [Gate(each, nodes[each.node].attr("T").type, each in seen) for each in found]
