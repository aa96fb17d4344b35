"""Tables live in host memory, on the task that their variables were placed on."""

from __future__ import annotations

from tfra_compat.graph.devices import host_of, is_accelerator
from tfra_compat.lowering.core.context import Context


def move_slots_to_their_weights(context: Context) -> None:
    """For the slots that were placed on another server, with the ops that were to stay by them."""
    graph, variables = context.graph, context.aliases.variables
    devices = {name: context.device(name) for name in context.tables}
    moved = {name: to for name, to in devices.items() if to != variables[name].node.device}
    moved.update({context.root(name).node: to for name, to in moved.items()})
    for node in list(graph.nodes.values()) if moved else ():
        for name in moved.keys() & {node.name, *node.colocation()}:
            graph.put(node._replace(device=moved[name]))


def keep_on_host(context: Context) -> None:
    """Moves table ops off accelerators, and frees the ops that were to stay beside them."""
    graph, carriers = context.graph, context.carriers
    moved = {name for name in graph.changed if is_accelerator(graph[name].device)}
    moved = {name for name in moved if name in carriers or graph[name].op.startswith("TfraCompat")}
    for name in sorted(moved):
        graph.put(graph[name].without_attr("_class")._replace(device=host_of(graph[name].device)))
    for node in list(graph.nodes.values()) if moved else ():
        if is_accelerator(node.device) and not moved.isdisjoint(node.colocation()):
            graph.put(node.without_attr("_class"))
