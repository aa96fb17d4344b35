"""Sends each id of a partitioned lookup to its server once, with one row and one gradient.

In skewed data a good part of a batch repeats a few ids. The worker spreads the rows over the
repeats, and sums their gradients in the order in which the server would have.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.graph import accesses, partitioned
from tfra_compat.graph.devices import task_of
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import FLOAT, INT32, Node, Tensor
from tfra_compat.graph.patterns import match
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.fuse.fusion import REASON, bypass_gradient, trace_gradient

# Narrower types are summed as floats by the update, and would be rounded on the way.
_SUMMED_EXACTLY = (FLOAT, tf.float64.as_datatype_enum)


def send_once(context: Context) -> None:
    """Follows `fusion.prepare_ids`, whose ops it looks for."""
    graph, running = context.graph, context.running
    for partition in map(graph.__getitem__, list(graph.changed)):
        if partition.op != "TfraCompatPartition":
            continue
        by_port = {split.inputs[0].port: split for split in graph.users(partition.name)}
        indices, positions = (graph.outputs(by_port[port]) for port in sorted(by_port))
        for stitch in partitioned.stitches(graph, indices, positions):
            is_new = not any(node.name in running for node in [stitch.node, *stitch.finds])
            if is_new and _is_remote(graph, stitch, graph[indices[0]].device):
                distinct = _look_up_once(graph, partition, stitch.node, stitch.finds)
                _update_once(graph, distinct, indices, positions, _row_shape(stitch.finds))
                break


def _is_remote(graph: Graph, stitch: partitioned.Stitch, device: str) -> bool:
    """Whether some rows come from another task, and no control edge meets them on their way."""
    here = task_of(device)
    return (
        (stitch.node.op, task_of(stitch.node.device)) == ("ParallelDynamicStitch", here)
        and any(task_of(find.device) != here for find in stitch.finds)
        and all(len(graph.users(node.name)) == 1 for node in stitch.rows)
        and not any(node.controls for node in stitch.rows if node.op == "Identity")
    )


def _row_shape(finds: list[Node]) -> tf.TensorShape:
    return tf.TensorShape(finds[0].attr("row_shape").shape)


def _look_up_once(graph: Graph, partition: Node, stitch: Node, finds: list[Node]) -> Node:
    splits = [finds[0].inputs[1].node, stitch.inputs[0].node]
    distinct = partition._replace(
        name=f"{partition.name}/distinct", op="TfraCompatPartitionDistinct"
    )
    graph.put(distinct, *map(graph.__getitem__, splits))
    *indices, places = graph.outputs(distinct)
    parts = [
        graph.put(find.renamed(f"{distinct.name}/rows_{shard}").with_input(1, indices[shard]))
        for shard, find in enumerate(finds)
    ]
    rows = graph.add(
        distinct, "rows", "TfraCompatSpread", places, parts, row_shape=_row_shape(finds)
    )
    for find, part in zip(finds, parts):
        graph.skip(find.name, [part])
    graph.replace(stitch, "Identity", rows)
    axis = graph.add_constant(distinct, "axis", 0, INT32, places)
    for find, positions, stitched in zip(finds, stitch.inputs, stitch.inputs[len(finds) :]):
        # Not a second lookup, which a step that also trains could run after the update.
        graph.put(graph.make(find.name, "GatherV2", [rows, positions, axis], distinct.device))
        while stitched.node != find.name:
            graph.bypass(stitched.node, REASON)
            stitched = graph[stitched].inputs[0]
        graph.bypass(find.name, REASON)
    for name in splits:
        graph.bypass(name, REASON)
    return distinct


def _update_once(
    graph: Graph,
    distinct: Node,
    repeated: list[Tensor],
    positions: list[Tensor],
    row_shape: tf.TensorShape,
) -> None:
    *indices, places = graph.outputs(distinct)
    sums: dict[Tensor, str] = {}
    for shard, ids in enumerate(repeated):
        for update, _ in graph.consumers(ids):
            if update.op != "TfraCompatUpdate" or not update.attr("sum_duplicates").b:
                continue
            gradient = trace_gradient(graph, accesses.rows_of(update)[1])
            found = gradient and match(graph, gradient.source, ("GatherV2", "rows", "positions", 0))
            if not gradient or not found or found["positions"] != positions[shard]:
                continue
            rows = found["rows"]
            if graph.dtype(rows) not in _SUMMED_EXACTLY:
                continue
            if rows not in sums:
                near = graph[gradient.source]._replace(device=distinct.device)
                inputs = (places, rows, indices)
                sums[rows] = graph.add(
                    near, "sums", "TfraCompatCollect", *inputs, row_shape=row_shape
                ).node
            bypass_gradient(graph, gradient)
            graph.put(accesses.with_rows(update, indices[shard], Tensor(sums[rows], shard)))
