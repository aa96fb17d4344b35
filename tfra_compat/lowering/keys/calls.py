"""Gives a call one more argument, result or loop variable, for the twin of one that it has."""

from __future__ import annotations

from collections.abc import Callable

from tfra_compat.graph import functions
from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import INT64, Tensor
from tfra_compat.lowering.keys import moves


def carry(graph: Graph, tensor: Tensor, name: str, twin: Callable[[Tensor], Tensor]) -> None:
    """As a crossing does (see crossings.py)."""
    node = graph[tensor]
    call = graph[enclosing_calls(node.name)[0]] if node.op == "_Arg" else node
    dtype = graph.dtype(tensor) if moves.is_container(graph, tensor) else INT64
    sources = [each.inputs[at] for each, at in moves.entries(graph, tensor)]
    local = "tfra_compat_" + name.rpartition("/TfraCompat/")[2].replace("/", "_")

    def give(value: Tensor) -> None:
        # Under a name of its own, since the next lowering may number the call's outputs otherwise.
        graph.put(graph.make(name, "Identity", [value], T=dtype))

    if node.op != "_Arg" and not functions.is_loop(call):
        give(functions.add_result(graph, call.name, list(map(twin, sources)), dtype))
        return
    first, *again = sources
    position = functions.add_argument(graph, call.name, local, twin(first), dtype)
    if node.op == "_Arg":
        body = node.name.rpartition("|")[0]
        arguments = functions.arguments(graph, graph[call.name], position)
        give(next(Tensor(each.name) for each in arguments if each.name.startswith(f"{body}|")))
    else:
        give(Tensor(call.name, position))
    for source in again:
        [result] = functions.results(graph, graph[call.name], position)
        graph.relay(result.name, 0, twin(source))
