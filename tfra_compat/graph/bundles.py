"""Keras passes all its gradients through one IdentityN, so that each waits for all."""

from __future__ import annotations

from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import Tensor


def take_out(graph: Graph, output: Tensor, stand_in: Tensor) -> None:
    """Lets the other outputs wait for `stand_in`, a tensor of the same type, in place of this."""
    bundle, others = graph[output], derived_name(output.node, "others")
    if others not in graph.nodes:
        graph.put(bundle.renamed(others))
        for user, position in graph.consumers(bundle.name):
            graph.rewire(user.name, position, Tensor(others, user.inputs[position].port))
    graph.rewire(others, output.port, stand_in)
    for user, position in graph.consumers(Tensor(others, output.port)):
        graph.rewire(user.name, position, output)
