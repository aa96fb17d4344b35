"""Matches the parts of a lookup in a partitioned variable. TensorFlow writes it as:

partitions, indices = arithmetic on the ids          (lowering puts a route op in its place)
indices   = DynamicPartition(indices, partitions)
positions = DynamicPartition(range(size(ids)), partitions)
rows      = stitch(positions, [gather(part, each) for part, each in zip(parts, indices)])
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.patterns import Match, Pattern, extend_match, match

_COUNTING = ("Range", 0, "count", 1)


class Splits(NamedTuple):
    indices: Node
    positions: Node
    # The ops that count the positions.
    counting: list[str]


class Stitch(NamedTuple):
    node: Node
    finds: list[Node]
    # The finds, and the ops that pass their rows on. Nothing but `node` reads them.
    rows: list[Node]


def arithmetic(
    graph: Graph, indices: Tensor, rows: int, parts: int, part: int
) -> tuple[str, Match] | None:
    """The strategy by which TensorFlow computed one part's indices, and from which "ids"."""
    split = graph[indices]
    if split.op != "DynamicPartition" or indices.port != part:
        return None
    short, extra = divmod(rows, parts)
    shifted = ("Sub", "ids", extra)
    div = ("Maximum", ("FloorDiv", "ids", short + 1), ("FloorDiv", shifted, short))
    in_long, in_short = ("FloorMod", "ids", short + 1), ("FloorMod", shifted, short)
    patterns: dict[str, tuple[Pattern, Pattern]] = {
        "mod": (("FloorMod", "ids", parts), ("FloorDiv", "ids", parts)),
        "div": (div, ("Select|SelectV2", ("Less", div, extra), in_long, in_short)),
    }
    for strategy, (partition, index) in patterns.items():
        found = Match()
        if graph[split.inputs[1]].op == "Cast":
            partition = ("Cast", partition)
        pairs = zip(split.inputs[::-1], (partition, index))
        if all(extend_match(graph, *pair, found) for pair in pairs):
            return strategy, found
    return None


def splits(graph: Graph, route: Node) -> Splits | None:
    """The two splits that follow a route op."""
    users = [user for user, _ in graph.consumers(Tensor(route.name))]
    by_kind = {user.inputs[0] == Tensor(route.name, 1): user for user in users}
    if [user.op for user in users] != ["DynamicPartition"] * 2 or len(by_kind) != 2:
        return None
    counted = by_kind[False].inputs[0]
    found = match(graph, counted, _COUNTING) or match(graph, counted, ("Reshape", _COUNTING, "to"))
    return Splits(by_kind[True], by_kind[False], found.nodes) if found else None


def stitches(graph: Graph, indices: list[Tensor], positions: list[Tensor]) -> Iterator[Stitch]:
    """The ops that join the rows of these indices again, if each part is a table's shard."""
    for node in graph.users(positions[0].node):
        if not node.op.endswith("DynamicStitch") or list(node.inputs[: len(indices)]) != positions:
            continue
        finds, rows = [], []
        for tensor in node.inputs[len(indices) :]:
            rows.append(graph[tensor])
            while rows[-1].op == "Identity":
                rows.append(graph[rows[-1].inputs[0]])
            finds.append(rows[-1])
        if all(len(graph.consumers(each.name)) == 1 for each in rows) and all(
            find.op == "TfraCompatFind" and find.inputs[1] == ids and not find.attr("nd").b
            for find, ids in zip(finds, indices)
        ):
            yield Stitch(node, finds, rows)
