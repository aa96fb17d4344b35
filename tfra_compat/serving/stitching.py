"""Finds the lookups that split their ids over a table's shards only to join the rows again.

An export holds all shards as one, so such a lookup becomes a single read.
"""

from __future__ import annotations

from collections.abc import Iterator

from tfra_compat.graph import partitioned
from tfra_compat.graph.accesses import column_of
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node

ROUTES = ("TfraCompatRoute", "TfraCompatRouteConcatenated")


def stitches(graph: Graph) -> Iterator[tuple[Node, partitioned.Stitch]]:
    """Each with its route op."""
    for route in graph.of_type(*ROUTES):
        if splits := partitioned.splits(graph, route):
            indices, positions = graph.outputs(splits.indices), graph.outputs(splits.positions)
            for stitch in partitioned.stitches(graph, indices, positions):
                columns = [column_of(graph, find.inputs[0]) for find in stitch.finds]
                if _are_its_shards(columns, route):
                    yield route, stitch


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
    return in_order and all(route.attr(name) == first.attr(name) for name in contract)
