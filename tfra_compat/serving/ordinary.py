"""Which tables an export holds as ordinary variables, and which keep TensorFlow's lookup too."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from tfra_compat.checkpoints import Level, SavedShard, SavedTable, pool
from tfra_compat.graph import partitioned
from tfra_compat.graph.graph import Graph
from tfra_compat.lowering.discover.aliases import Aliases, Use
from tfra_compat.lowering.discover.tables import Table, is_lookup, uses_of
from tfra_compat.lowering.keys.id_bounds import Bounds, IdBounds
from tfra_compat.serving import pruning


def is_complete(table: SavedTable) -> bool:
    """Whether it holds all its declared rows and no other key. A small one may lack rows."""
    return all(_is_complete(table, shard) for shard in table.shards)


def _is_complete(table: SavedTable, shard: SavedShard) -> bool:
    geometry, own = table.geometry, shard.rows[Level.OWN]
    has_all = shard.has_every_base_row or pool.is_small(geometry.declared_rows, table.row_shape)
    if not own:
        return has_all
    size = geometry.rows_in(shard.number)
    # The row of a whole hash is not its bucket's.
    if table.wide or own > size or not (has_all or own + shard.rows[Level.BASE] >= size):
        return False
    held = np.full(size, has_all)
    for level in [Level.OWN] if has_all else Level:
        for keys, _ in shard.chunks(level):
            if not geometry.declares(keys).all():
                return False
            held[geometry.positions(shard.number, keys)] = True
    return bool(held.all())


def out_of_range(table: Table, saved: SavedTable) -> str:
    """What training did with an id beyond the declared rows."""
    options = table.options
    if saved.wide:
        return "error"
    if options.out_of_range or options.negative_ids:
        return options.out_of_range or "key"
    return "zeros" if any(shard.zeros_out_of_range for shard in saved.shards) else "key"


def stock_answers_alike(
    aliases: Aliases, table: Table, mode: str, bounds: IdBounds, needed: Container[str]
) -> bool:
    """Whether the user's own ops read a complete table as training did. They fail out of range."""
    graph, weights = aliases.graph, {shard.name for shard in table.shards}
    for use in uses_of(aliases, table):
        is_needed = pruning.outermost(use.node) in needed
        if graph[use.node].op == "TfraCompatTableCall" and is_needed:
            return False
        if is_lookup(graph, use) and (is_needed or not weights.isdisjoint(use.parts)):
            (least, most), rows = _reach(graph, aliases, table, use, bounds)
            # A gather from a concatenation has no keys beyond its rows.
            has_keys = mode == "key" and len(use.parts) == 1
            if most >= rows and (has_keys or mode == "zeros"):
                return False
            if least < 0 and (table.options.negative_ids or mode == "zeros"):
                return False
    return True


def _reach(
    graph: Graph, aliases: Aliases, table: Table, use: Use, bounds: IdBounds
) -> tuple[Bounds, int]:
    """The ids of a lookup, and how many rows they address."""
    ids = graph[use.node].inputs[1]
    if len(use.parts) == 1 and len(table.shards) > 1:
        shard = table.columns[use.parts[0]]
        if split := partitioned.arithmetic(graph, ids, table.rows, len(table.shards), shard):
            return bounds.of(split[1]["ids"]), table.rows
    return bounds.of(ids), sum(aliases.variables[part].shape[0] for part in use.parts)
