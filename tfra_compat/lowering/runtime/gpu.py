"""Runs the lookups and updates of a table in GPU storage on its GPU.

The table's handle stays on the CPU, with every other op on it. See kernels/ops/gpu_ops.cc.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.graph import accesses
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import INT64, RESOURCE, Node, Tensor
from tfra_compat.lowering.core.context import Context

_ON_GPU = {"TfraCompatFind": "TfraCompatGpuFind", "TfraCompatUpdate": "TfraCompatGpuUpdate"}


def lower(context: Context) -> None:
    """No other pass knows these ops, so it must stay the last."""
    graph = context.graph
    # By variable, and by the node that gives its handle.
    devices = {
        name: _without_cpu(table.weights_of(name).node.device)
        for name, table in context.tables.items()
        if table.options.storage == "gpu"
    }
    if not devices:
        return
    for name in list(devices):
        column, table = graph[context.root(name)], context.tables[name]
        index = tf.DeviceSpec.from_string(devices[name]).device_index or 0
        share = -(-(table.options.gpu_memory_bytes or 0) // len(table.shards))
        graph.put(column.with_attrs(gpu_index=index, gpu_bytes=share))
        devices[column.name] = devices[name]
    for node in list(graph.nodes.values()):
        if is_in_body(node.name):
            continue
        if node.op in _ON_GPU and not node.attr("nd").b:
            if (column_name := accesses.column_of(graph, node.inputs[0]).name) in devices:
                op = _ON_GPU[node.op]
                attrs = {attr.name: node.attr(attr.name) for attr in graph.definition(op).attr}
                inputs, device = (*node.inputs, _ids_as_int64(graph, node)), devices[column_name]
                graph.put(node._replace(op=op, inputs=inputs, attrs=attrs, device=device))
        elif not devices.keys().isdisjoint(node.colocation()) and _takes_only_values(graph, node):
            graph.put(node.without_attr("_class")._replace(device=_without_cpu(node.device)))


def _ids_as_int64(graph: Graph, node: Node) -> Tensor:
    """For the op's copy of its ids on the GPU. TensorFlow would keep int32 on the host."""
    ids = node.inputs[1 if node.op == "TfraCompatFind" else node.attr("N").i]
    if node.attr("Tids").type == INT64:
        return ids
    return graph.add(node, "device_ids", "Cast", ids, SrcT=node.attr("Tids").type, DstT=INT64)


def _without_cpu(device: str) -> str:
    """With no type left, TensorFlow prefers the first GPU of the task."""
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type == "CPU":
        spec = spec.replace(device_type=None, device_index=None)
    return str(spec.to_string())


def _takes_only_values(graph: Graph, node: Node) -> bool:
    """Such an op was put beside the variable to be near its rows, which are not at the handle."""
    if node.op.startswith("TfraCompat"):
        return False
    ports = [*graph.input_ports(node), *graph.output_ports(node)]
    return not any(port.arg.is_ref or port.dtype == RESOURCE for port in ports)
