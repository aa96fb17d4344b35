"""Finds how lookups split their ids over partitions, and extends that to every int64."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfra_compat.graph import constants, families, key_flow, marks, partitioned
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.patterns import Match
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Aliases, Use
from tfra_compat.lowering.discover.tables import Obstacle, Table, is_lookup, uses_of

_ARITHMETIC = ("Add", "AddV2", "Cast", "Maximum", "Minimum", "Mul", "Sub")


class _Lookup(NamedTuple):
    node: Node
    # None for a plain gather from one variable.
    strategy: str | None
    # TensorFlow's arithmetic on the ids, if it splits them over partitions.
    split: Match | None = None


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite | Obstacle]:
    """Claims no use: it edits the ops that bring the ids."""
    graph = context.source
    lookups = list(_lookups(graph, table, uses, marks.strategy_of).values())
    first_lookup = {each.strategy: each.node.name for each in reversed(lookups) if each.strategy}
    for strategy, name in first_lookup.items():
        if strategy != table.strategy and len(table.shards) > 1:
            reason = (
                f"{graph.describe(name)} looks it up with partition_strategy='{strategy}', and "
                f"another lookup with '{table.strategy}', so an id has no one row. Use one strategy"
            )
            yield Obstacle(reason, name)
    splits = {each.node.inputs[1].node: each for each in lookups}
    for name, (_, strategy, split) in splits.items():
        if split and strategy == table.strategy:
            yield Rewrite([], functools.partial(_route, context, table, graph[name], split))


def with_strategies(
    aliases: Aliases,
    table: Table,
    in_one_partition: Callable[[Node], str | None] = marks.strategy_of,
) -> Table:
    """The table with the `strategy` and the `lookup_strategy` that its lookups show."""
    graph, uses = aliases.graph, uses_of(aliases, table)
    lookups, by_id = _lookups(graph, table, uses, in_one_partition), set()
    nodes = (graph[use.node] for use in uses)
    updated = {tensor for node in filter(is_training_op, nodes) for tensor in node.inputs}
    weights = {shard.name for shard in table.shards}
    for use, (node, strategy, split) in lookups.items():
        # An optimizer gathers the rows that it updates, which says nothing about their order.
        if strategy or (node.inputs[1] not in updated and weights.intersection(use.parts)):
            ids = split["ids"] if split else node.inputs[1]
            by_id.add("" if not strategy or _are_positions(graph, ids) else strategy)

    shared = None if not lookups else by_id.pop() if len(by_id) == 1 else ""
    # With one partition the strategy only says which graphs may read its checkpoints by id.
    strategies = {each.strategy for each in lookups.values() if each.strategy}
    is_mod = strategies == {"mod"} if len(table.shards) > 1 else shared == "mod"
    return dataclasses.replace(table, strategy="mod" if is_mod else "div", lookup_strategy=shared)


def _lookups(
    graph: Graph, table: Table, uses: list[Use], in_one_partition: Callable[[Node], str | None]
) -> dict[Use, _Lookup]:
    def examine(use: Use) -> _Lookup:
        node = graph[use.node]
        if len(table.shards) == 1:
            return _Lookup(node, in_one_partition(node))
        if len(use.parts) > 1:
            return _Lookup(node, "div")
        shard = table.columns[use.parts[0]]
        found = partitioned.arithmetic(graph, node.inputs[1], table.rows, len(table.shards), shard)
        return _Lookup(node, *found) if found else _Lookup(node, None)

    return {use: examine(use) for use in uses if is_lookup(graph, use)}


def _are_positions(graph: Graph, ids: Tensor) -> bool:
    """Whether the graph allows for `mod` partitions itself, as `ids % n * rows + ids // n` does."""

    def operands(tensor: Tensor) -> list[Tensor]:
        node = graph[tensor]
        if node.op in _ARITHMETIC:
            return list(node.inputs)
        # A table of where each partition starts is gathered by the remainder.
        indices = node.inputs[1:2] if node.op in families.GATHER_OPS else ()
        return [*key_flow.source_tensors(graph, tensor), *indices]

    nodes = [graph[tensor] for tensor in walk([ids], operands)]
    remainders, quotients = (
        {
            (each.inputs[0], constants.integer(graph, each.inputs[1]))
            for each in nodes
            if each.op == op
        }
        for op in ("FloorMod", "FloorDiv")
    )
    return not remainders.isdisjoint(quotients)


def _route(context: Context, table: Table, split: Node, arithmetic: Match) -> None:
    graph = context.graph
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
