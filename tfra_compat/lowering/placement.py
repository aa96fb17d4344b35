"""Tables live in host memory, on the task that their variables were placed on."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.lowering.columns import Columns


def host_of(device: str) -> str:
    """The CPU device that holds the resources of an op placed on `device`."""
    spec = tf.DeviceSpec.from_string(device)
    index = spec.device_index if spec.device_type == "CPU" else None
    return str(spec.replace(device_type="CPU", device_index=index or 0).to_string())


def task_of(device: str) -> tuple[str | None, int | None, int | None]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.job, spec.replica, spec.task


def _is_accelerator(device: str) -> bool:
    return bool(device) and tf.DeviceSpec.from_string(device).device_type not in (None, "CPU")


def keep_on_host(columns: Columns) -> None:
    """Moves table ops off accelerators, and frees the ops that were to stay beside them."""
    graph = columns.graph
    moved = {name for name in graph.changed if _is_accelerator(graph[name].device)}
    moved = {name for name in moved if _needs_host(columns, name)}
    for name in sorted(moved):
        graph.put(graph[name].without_attr("_class")._replace(device=host_of(graph[name].device)))
    for node in list(graph.nodes.values()) if moved else ():
        if _is_accelerator(node.device) and not moved.isdisjoint(node.colocation()):
            graph.put(node.without_attr("_class"))


def _needs_host(columns: Columns, name: str) -> bool:
    node = columns.graph[name]
    if node.op.startswith("TfraCompat"):
        return True
    return node.op != "_Arg" and "/TfraCompat/handle_" in name
