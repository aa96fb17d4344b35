"""The record by which an exported table is read as a saved one.

docs/contributing/export-format.md specifies it.
No lookup needs it. kernels/checkpoint/exported_table.cc is its reader.
"""

from __future__ import annotations

from tfra_compat.checkpoints import Level, SavedTable
from tfra_compat.serving.layout import Pools

_VERSION = 1
# In place of the rows' type, if they stay in Redis.
LIVE = "redis"


def describe(table: SavedTable, stored_as: str, pools: Pools | None) -> str:
    geometry = table.geometry
    zeros = any(shard.zeros_out_of_range for shard in table.shards)
    types = _VERSION, table.dtype.name, stored_as
    keys = geometry.declared_rows, geometry.shards, geometry.strategy, int(table.wide), int(zeros)
    lines = [(*types, *keys, len(table.row_shape), *table.row_shape)]
    for number, shard in enumerate(table.shards):
        held = shard.rows[Level.BASE], shard.rows[Level.OWN], int(shard.base_rows_are_initial)
        rows = (0, 0, 0) if stored_as == LIVE else held
        pool = (pools.starts[number], 1 << pools.bits[number]) if pools else (0, 0)
        lines.append((*rows, *pool, int(shard.pool_is_trained)))
    fields = sorted(map(str, table.key_fields))
    return "".join(f"{line}\n" for line in [*(" ".join(map(str, each)) for each in lines), *fields])
