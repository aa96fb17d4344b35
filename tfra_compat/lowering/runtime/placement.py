"""Tables live in host memory, on the task that their variables were placed on."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.graph.devices import host_of
from tfra_compat.lowering.core.context import Context


def _is_accelerator(device: str) -> bool:
    return bool(device) and tf.DeviceSpec.from_string(device).device_type not in (None, "CPU")


def keep_on_host(context: Context) -> None:
    """Moves table ops off accelerators, and frees the ops that were to stay beside them."""
    graph, carriers = context.graph, context.carriers
    moved = {name for name in graph.changed if _is_accelerator(graph[name].device)}
    moved = {name for name in moved if name in carriers or graph[name].op.startswith("TfraCompat")}
    for name in sorted(moved):
        graph.put(graph[name].without_attr("_class")._replace(device=host_of(graph[name].device)))
    for node in list(graph.nodes.values()) if moved else ():
        if _is_accelerator(node.device) and not moved.isdisjoint(node.colocation()):
            graph.put(node.without_attr("_class"))
