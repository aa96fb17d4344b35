"""Finds how lookups split their ids over partitions, and extends that to every int64."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tfra_compat.lowering import marks
from tfra_compat.lowering.aliases import Use
from tfra_compat.lowering.columns import Columns, Rewrite
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import Node, Tensor
from tfra_compat.lowering.patterns import Match, Pattern, extend_match
from tfra_compat.lowering.tables import Obstacle, Table, is_lookup


def plan(columns: Columns, table: Table, uses: list[Use], fixed: str | None) -> Iterator[Rewrite]:
    """Also sets the table's strategy, to `fixed` if a Session has already chosen one."""
    graph = columns.source
    first_lookup: dict[str, str] = {}
    splits: dict[str, tuple[str, Match]] = {}
    for use in uses:
        if not is_lookup(graph, use):
            continue
        node = graph[use.node]
        if len(table.shards) == 1:
            strategy = marks.strategy_of(node)
        elif len(use.parts) > 1:
            strategy = "div"
        elif found := _match_split(graph, table, node.inputs[1], table.columns[use.parts[0]]):
            strategy, _ = splits[node.inputs[1].node] = found
        else:
            continue
        if strategy:
            first_lookup.setdefault(strategy, node.name)

    # With one partition the strategy only says how to read a checkpoint that has several.
    table.strategy = fixed or ("mod" if list(first_lookup) == ["mod"] else "div")
    for strategy, name in first_lookup.items():
        if strategy != table.strategy and len(table.shards) > 1:
            reason = (
                f"{graph.describe(name)} looks it up with partition_strategy='{strategy}', and "
                f"another lookup with '{table.strategy}', so an id has no one row. Use one strategy"
            )
            table.obstacles.append(Obstacle(reason, name))
    for name, (strategy, arithmetic) in splits.items():
        if strategy == table.strategy:
            yield Rewrite([], functools.partial(_route, columns, table, graph[name], arithmetic))


def _patterns(table: Table) -> dict[str, tuple[Pattern, Pattern]]:
    """By strategy, how TensorFlow computes an id's partition and its index there."""
    count = len(table.shards)
    short, extra = divmod(table.rows, count)
    shifted = ("Sub", "ids", extra)
    div = ("Maximum", ("FloorDiv", "ids", short + 1), ("FloorDiv", shifted, short))
    in_long, in_short = ("FloorMod", "ids", short + 1), ("FloorMod", shifted, short)
    return {
        "mod": (("FloorMod", "ids", count), ("FloorDiv", "ids", count)),
        "div": (div, ("Select|SelectV2", ("Less", div, extra), in_long, in_short)),
    }


def _match_split(graph: Graph, table: Table, ids: Tensor, shard: int) -> tuple[str, Match] | None:
    split = graph[ids]
    if split.op != "DynamicPartition" or ids.port != shard:
        return None
    indices, partitions = split.inputs
    for strategy, (partition, index) in _patterns(table).items():
        found = Match()
        if graph[partitions].op == "Cast":
            partition = ("Cast", partition)
        if extend_match(graph, partitions, partition, found) and extend_match(
            graph, indices, index, found
        ):
            return strategy, found
    return None


def _route(columns: Columns, table: Table, split: Node, arithmetic: Match) -> None:
    graph = columns.graph
    shards = graph.add(
        split,
        "route",
        "TfraCompatRoute",
        arithmetic["ids"],
        declared_rows=table.rows,
        shards=len(table.shards),
        strategy=table.strategy,
        table_name=table.name,
    )
    graph.rewire(split.name, 0, Tensor(shards.node, 1))
    # The positions of the ids are split likewise.
    for user, position in graph.consumers(split.inputs[1]):
        if user.op == "DynamicPartition" and position == 1:
            graph.rewire(user.name, 1, shards)
    graph.retire(arithmetic.nodes, f"the swapped table '{table.name}' routes its own ids")
