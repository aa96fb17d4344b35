"""Streams the keys and rows of every table into one file that `numpy.load` reads."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator

import numpy as np

from tfra_compat.checkpoints import npz_file
from tfra_compat.checkpoints.npz_file import add_array
from tfra_compat.checkpoints.saved_table import (
    TEXT_PARTS,
    Checkpoint,
    Level,
    SavedShard,
    SavedTable,
)
from tfra_compat.checkpoints.summary import Progress

_Sources = list[tuple[SavedShard, Level]]
# The count and the age of a row that no policy governs.
_UNKNOWN = -1
_BLOCK = 1 << 18


def convert(checkpoint: Checkpoint, path: str, progress: Progress) -> None:
    """Writes `path` whole or not at all. Raises if it exists."""
    with npz_file.writing(path) as archive:
        for done, name in enumerate(checkpoint.table_names):
            progress(done, len(checkpoint.table_names), name)
            _add_table(archive, checkpoint.table(name))


def _add_table(archive: zipfile.ZipFile, table: SavedTable) -> None:
    own = [(shard, Level.OWN) for shard in table.shards]
    base = [(shard, Level.BASE) for shard in table.shards if not shard.base_rows_are_initial]
    # Under widened hashes the base rows are where keys start from, and not keys themselves.
    groups = {"": own, "bucket_": base} if table.wide else {"": base + own}
    dtype = npz_file.type_for(table.dtype)
    for prefix, sources in groups.items():
        count = sum(shard.rows[level] for shard, level in sources)
        keys = (keys for shard, level in sources for keys, _ in shard.chunks(level))
        rows = (rows for shard, level in sources for _, rows in shard.chunks(level))
        add_array(archive, f"{table.name}/{prefix}keys", np.int64, [count], keys)
        add_array(archive, f"{table.name}/{prefix}rows", dtype, [count, *table.row_shape], rows)
    for part, dtype in TEXT_PARTS.items():
        if part in table.texts:
            count = sum(table.texts[part].values())
            add_array(archive, f"{table.name}/{part}", dtype, [count], table.read_texts(part))
    _add_policy(archive, table, groups[""])


def _add_policy(archive: zipfile.ZipFile, table: SavedTable, sources: _Sources) -> None:
    ranked = [shard for shard in table.shards if shard.has_usage()]
    count = sum(shard.rows[level] for shard, level in sources)
    if ranked:
        add_array(archive, f"{table.name}/ages", np.int64, [count], _usage(sources, ranked, 1))
    # Only evict="lfu" counts. Under the other policies every count is 1.
    if any((counts != 1).any() for shard in ranked for counts, _ in shard.usage()):
        add_array(archive, f"{table.name}/counts", np.int64, [count], _usage(sources, ranked, 0))
    if waiting := sum(len(shard.waiting()) for shard in table.shards):
        for column, name in enumerate(["waiting_keys", "waiting_counts"]):
            parts = (shard.waiting()[:, column] for shard in table.shards)
            add_array(archive, f"{table.name}/{name}", np.int64, [waiting], parts)


def _usage(sources: _Sources, ranked: list[SavedShard], column: int) -> Iterator[np.ndarray]:
    for shard, level in sources:
        if level is Level.OWN and shard in ranked:
            yield from (each[column] for each in shard.usage())
            continue
        for done in range(0, shard.rows[level], _BLOCK):
            yield np.full(min(_BLOCK, shard.rows[level] - done), _UNKNOWN)
