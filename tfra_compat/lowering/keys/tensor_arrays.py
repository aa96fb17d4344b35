"""The crossing by which a v1 `map_fn`, `scan` or `dynamic_rnn` hands each round its ids.

They unstack a tensor into a TensorArray, and read one element a round. The twin takes the twin of
that tensor into the loop whole, and gathers from it.
"""

from __future__ import annotations

from collections.abc import Callable

from tfra_compat.graph import constants
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table


def sources(context: Context, table: Table, tensor: Tensor) -> list[Tensor]:
    graph = context.graph
    if graph[tensor].op != "TensorArrayReadV3":
        return []
    scatter = _way(graph, graph[tensor])[0]
    if scatter.op != "TensorArrayScatterV3" or graph[scatter.inputs[3]].op != "TensorArrayV3":
        return []
    places = graph[scatter.inputs[1]]
    steps = [constants.integer(graph, each) for each in places.inputs[::2]]
    return [scatter.inputs[2]] if (places.op, steps) == ("Range", [0, 1]) else []


def carry(context: Context, tensor: Tensor, name: str, twin: Callable[[Tensor], Tensor]) -> None:
    graph, read = context.graph, context.graph[tensor]
    scatter, *entrances = _way(graph, read)
    whole = twin(scatter.inputs[2])
    for number, node in enumerate(entrances):
        clone = node.twin(f"{name}/enter_{number}").with_input(0, whole).with_attrs(T=INT64)
        whole = graph.put(clone)
    role = name.rpartition("/TfraCompat/")[2]
    index = graph.add(read, f"{role}/index", "Identity", read.inputs[1])
    axis = graph.add_constant(read, f"{role}/axis", 0, INT32, index)
    graph.put(graph.make(name, "GatherV2", [whole, index, axis], read.device, Tparams=INT64), read)


def _way(graph: Graph, read: Node) -> list[Node]:
    """From the array's last write, by which the read is ordered, through the loops between."""
    way = [graph[read.inputs[2]]]
    while way[-1].op == "Enter" and way[-1].attr("is_constant").b:
        way.append(graph[way[-1].inputs[0]])
    return way[::-1]
