"""What a checkpoint holds, found by reading all of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import partitions
from tfra_compat.checkpoints.saved_table import TEXT_PARTS, Checkpoint, Level, SavedTable

# Takes how many steps are done, how many there are, and the variable that is next.
Progress = Callable[[int, int, str], None]


@dataclasses.dataclass(frozen=True)
class TableSummary:
    """The fields are those of `tfra-compat inspect --json`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    key_mode: str
    shards: int
    strategy: str
    rows: int
    bucket_rows: int
    bytes: int
    slots: list[str]
    bases: list[str]
    form: str


def summarize(checkpoint: Checkpoint, progress: Progress) -> list[TableSummary]:
    """One entry per table. Raises a `tf.errors` exception unless every checksum matches."""
    variables = [checkpoint.table(name) for name in checkpoint.table_names]
    sizes = {}
    for done, variable in enumerate(variables):
        progress(done, len(variables) + 1, variable.name)
        sizes[variable.name] = _read_through(variable)
    progress(len(variables), len(variables) + 1, "static variables")
    for _ in partitions.read_static(checkpoint):
        pass
    return [
        _summary(table, [each.name for each in variables if each.keys_from == table.name], sizes)
        for table in variables
        if table.keys_from == table.name
    ]


def _read_through(variable: SavedTable) -> int:
    size = sum(texts.nbytes for part in TEXT_PARTS for texts in variable.read_texts(part))
    holds_keys = variable.keys_from == variable.name
    for shard in variable.shards:
        size += shard.pool().nbytes
        base = [np.empty(0, np.int64)]
        for level in Level:
            for keys, rows in shard.chunks(level, check_policy=True):
                size += rows.nbytes + (keys.nbytes if holds_keys else 0)
                if holds_keys and level is Level.BASE:
                    base.append(keys)
        if not np.diff(np.sort(np.concatenate(base))).all():
            raise variable.error(tf.errors.DataLossError, "it holds a base row twice")
    return size


def _summary(table: SavedTable, variables: list[str], sizes: dict[str, int]) -> TableSummary:
    own = sum(shard.rows[Level.OWN] for shard in table.shards)
    base = sum(shard.rows[Level.BASE] for shard in table.shards if not shard.base_rows_are_initial)
    key_mode = "strings" if "key_bytes" in table.texts else "hashes" if table.wide else "ids"
    forms = {"stock" if shard.is_stock else "keyed" for shard in table.shards}
    return TableSummary(
        name=table.name,
        dtype="string" if "value_bytes" in table.texts else table.dtype.name,
        shape=table.shape,
        key_mode=key_mode,
        shards=table.geometry.shards,
        strategy=table.geometry.strategy,
        rows=own if table.wide else own + base,
        bucket_rows=base if table.wide else 0,
        bytes=sum(sizes[name] for name in variables),
        slots=[name for name in variables if name != table.name],
        bases=[shard.base for shard in table.shards if shard.base],
        form=forms.pop() if len(forms) == 1 else "mixed",
    )
