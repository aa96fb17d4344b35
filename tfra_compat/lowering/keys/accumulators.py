"""Keeps whole hashes in the order of their buckets while they are in a sparse accumulator.

TensorFlow's accumulator, which SyncReplicasOptimizer uses, merges two gradients as if their ids
were sorted. They are not, so it averages some shared rows and sums others, depending on how the ids
compare. For the same result without buckets, hashes must compare as their buckets do.
"""

from __future__ import annotations

from tfra_compat.graph import key_flow
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.tables import Table


def entering(graph: Graph, table: Table, feeder: Node, keys: Tensor) -> Tensor:
    """What `feeder` gives the accumulator in place of `keys`."""
    buckets, laps = _sizes(graph, table, feeder)
    return _transposed(graph, feeder, keys, buckets, laps)


def leaving(graph: Graph, table: Table, taken: Tensor) -> Tensor:
    """The keys again, from the ids that the accumulator gives out."""
    [(feeder, _), *_] = key_flow.feeders(graph, taken)
    buckets, laps = _sizes(graph, table, feeder)
    return _transposed(graph, graph[taken], taken, laps, buckets)


def _sizes(graph: Graph, table: Table, feeder: Node) -> tuple[int, int]:
    """A key, or its index in a partition, is `bucket + lap * buckets`."""
    laps = (2**63 - 1) // table.rows
    for tensor in walk(feeder.inputs[2:3], lambda each: key_flow.source_tensors(graph, each)):
        node = graph[tensor]
        if node.op == "DynamicPartition" and graph[node.inputs[0]].op == "TfraCompatRoute":
            return table.shards[tensor.port].shape[0], laps
    return table.rows, laps


def _transposed(graph: Graph, near: Node, ids: Tensor, width: int, height: int) -> Tensor:
    """Turns `column + row * width` into `row + column * height`. Ids outside that grid stay."""

    def add(role: str, op: str, *inputs: Tensor) -> Tensor:
        return graph.add(near, f"in_order/{role}", op, *inputs)

    def constant(role: str, value: int) -> Tensor:
        return graph.add_constant(near, f"in_order/{role}", value, INT64, frame)

    frame = add("ids", "Identity", ids)
    columns, rows = constant("width", width), constant("height", height)
    row, column = add("row", "FloorDiv", ids, columns), add("column", "FloorMod", ids, columns)
    moved = add("moved", "AddV2", row, add("start", "Mul", column, rows))
    is_inside = add("is_inside", "Equal", row, add("wrapped", "FloorMod", row, rows))
    return add("result", "SelectV2", is_inside, moved, ids)
