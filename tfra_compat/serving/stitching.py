"""Finds the lookups that split their ids over a table's shards only to join the rows again.

An export holds all shards as one, so such a lookup becomes a single read.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tfra_compat.graph import constants
from tfra_compat.graph.accesses import column_of
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor


class Stitch(NamedTuple):
    node: Node
    route: Node
    finds: list[Node]
    # The finds, and the ops that pass their rows on to `node`.
    replaced: list[str]


def stitches(graph: Graph) -> Iterator[Stitch]:
    for node in graph.of_type("DynamicStitch", "ParallelDynamicStitch"):
        if stitch := _match(graph, node):
            yield stitch


def _match(graph: Graph, node: Node) -> Stitch | None:
    count = node.attr("N").i
    positions = _split_of(graph, node.inputs[:count])
    if positions is None or not _counts_up(graph, positions.inputs[0]):
        return None
    finds, replaced = [], []
    for rows in node.inputs[count:]:
        while len(graph.consumers(rows)) == 1 and graph[rows].op == "Identity":
            replaced.append(rows.node)
            rows = graph[rows].inputs[0]
        find = graph[rows]
        if len(graph.consumers(rows)) != 1 or find.op != "TfraCompatFind" or find.attr("nd").b:
            return None
        finds.append(find)
        replaced.append(find.name)
    route = graph[positions.inputs[1]]
    indices = _split_of(graph, tuple(find.inputs[1] for find in finds))
    routed = (Tensor(route.name, 1), Tensor(route.name, 0))
    if indices is None or indices.inputs != routed or positions.inputs[1] != routed[1]:
        return None
    columns = [column_of(graph, find.inputs[0]) for find in finds]
    return Stitch(node, route, finds, replaced) if _are_its_shards(columns, route) else None


def _split_of(graph: Graph, parts: tuple[Tensor, ...]) -> Node | None:
    split = graph[parts[0]]
    is_whole = split.op == "DynamicPartition" and list(parts) == graph.outputs(split)
    return split if is_whole else None


def _counts_up(graph: Graph, tensor: Tensor) -> bool:
    node = graph[tensor]
    node = graph[node.inputs[0]] if node.op == "Reshape" else node
    return node.op == "Range" and [constants.integer(graph, each) for each in node.inputs[::2]] == [
        0,
        1,
    ]


def _are_its_shards(columns: list[Node], route: Node) -> bool:
    first = columns[0]
    in_order = all(
        column.attr("table_name") == first.attr("table_name")
        and (column.attr("shard").i, column.attr("shards").i) == (number, len(columns))
        for number, column in enumerate(columns)
    )
    if route.op == "TfraCompatRouteConcatenated":
        return in_order and first.attr("strategy").s == b"div"
    contract = ("declared_rows", "shards", "strategy")
    agrees = all(route.attr(name) == first.attr(name) for name in contract)
    return in_order and route.op == "TfraCompatRoute" and agrees
