"""The record by which an exported table is read as a saved one. docs/serving.md specifies it.

No lookup needs it. kernels/checkpoint/exported_table.cc is its reader.
"""

from __future__ import annotations

from collections.abc import Sequence

from tfra_compat.checkpoints import Level, SavedTable
from tfra_compat.serving.layout import Pools

_VERSION = 1
# In place of the rows' type, if they stay in Redis.
LIVE = "redis"
NO_POOL = (0, 0)


def places_in(pools: Pools | None, shards: int) -> list[tuple[int, int]]:
    """By shard, where its pool starts and how many samples it has."""
    if not pools:
        return [NO_POOL] * shards
    return [(start, 1 << bits) for start, bits in zip(pools.starts, pools.bits)]


def describe(table: SavedTable, stored_as: str, pools: Sequence[tuple[int, int]]) -> str:
    geometry = table.geometry
    zeros = any(shard.zeros_out_of_range for shard in table.shards)
    types = _VERSION, table.dtype.name, stored_as
    keys = geometry.declared_rows, geometry.shards, geometry.strategy, int(table.wide), int(zeros)
    lines = [(*types, *keys, len(table.row_shape), *table.row_shape)]
    for shard, pool in zip(table.shards, pools):
        rows = shard.rows[Level.BASE], shard.rows[Level.OWN], int(shard.base_rows_are_initial)
        lines.append(
            (*((0, 0, 0) if stored_as == LIVE else rows), *pool, int(shard.pool_is_trained))
        )
    fields = sorted(map(str, table.key_fields))
    return "".join(f"{line}\n" for line in [*(" ".join(map(str, each)) for each in lines), *fields])
