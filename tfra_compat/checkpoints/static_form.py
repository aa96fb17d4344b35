"""The tensor that a static variable would hold in place of a saved table."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import keeping, ways_out
from tfra_compat.checkpoints.partitions import Partition
from tfra_compat.checkpoints.pool import draw_rows
from tfra_compat.checkpoints.saved_table import Level, SavedShard, SavedTable

_DRAWN_BYTES = 2 << 20


class Variable:
    """The weights or a slot of a table, as its declared rows and the hashes that start from them.

    Its methods take the number of a shard.
    """

    def __init__(self, table: SavedTable) -> None:
        self.table = table
        self.shards = {shard.number: shard for shard in table.shards}

    def partition(self, number: int) -> Partition:
        """As stock TensorFlow saves the shard."""
        table, geometry = self.table, self.table.geometry
        spans = [f"{geometry.offset_of(number)},{geometry.rows_in(number)}"]
        spec = " ".join([*map(str, table.shape), ":".join(spans + ["-"] * len(table.row_shape))])
        is_slice = geometry.shards > 1 and not table.is_own_variable
        return Partition(table.name, spec if is_slice else "", table.dtype)

    def fill(self, number: int, out: np.ndarray) -> np.ndarray:
        """Writes what the declared ids or the buckets read. Returns the ids that have no place."""
        table, geometry, shard = self.table, self.table.geometry, self.shards[number]
        pool, step = shard.pool(), max(_DRAWN_BYTES // (table.row_bytes + 8), 1)
        for start in range(0, 0 if shard.has_every_base_row else len(out), step):
            ids = geometry.base_rows(number, np.arange(start, min(start + step, len(out))))
            out[start : start + step] = draw_rows(pool, ids, table.row_shape)

        seen = np.zeros(len(out), bool)
        for keys, rows in shard.chunks(Level.BASE):
            positions = geometry.positions(number, keys)
            out[positions], seen[positions] = rows, True
        if np.count_nonzero(seen) != shard.rows[Level.BASE]:
            raise table.error(tf.errors.DataLossError, "it holds a base row twice")

        strays = [np.empty(0, np.int64)]
        for keys, rows in () if table.wide else shard.chunks(Level.OWN):
            fits = geometry.declares(keys)
            out[geometry.positions(number, keys[fits])] = rows[fits]
            strays.append(keys[~fits])
        return np.concatenate(strays)

    def hashes(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Keys and rows, in the same order for a table's weights and slots."""
        return self.shards[number].chunks(Level.OWN) if self.table.wide else iter(())

    def keys(self, number: int) -> Iterator[np.ndarray]:
        """Of the hashes."""
        return (keys for keys, _ in self.hashes(number))


def read_whole(table: SavedTable) -> np.ndarray:
    """The partitions one after the other, as TensorFlow saves them. Refuses to lose a key."""
    variable = Variable(table)
    if table.is_own_variable:
        partition = allocate(table, table.static_shape[0])
        fold(variable, table.shards[0].number, partition)
        return partition
    if len(table.shards) < table.geometry.shards:
        raise table.error(
            tf.errors.InvalidArgumentError, "its other partitions were saved under other names"
        )
    whole = allocate(table, table.geometry.declared_rows)
    for number in variable.shards:
        start, end = map(table.geometry.offset_of, (number, number + 1))
        fold(variable, number, whole[start:end])
    return whole


def allocate(table: SavedTable, rows: int) -> np.ndarray:
    """Aligned, so that a Session is fed it without a copy."""
    size = rows * table.row_bytes
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise table.error(
            tf.errors.ResourceExhaustedError,
            f"{rows:,} of its declared rows take {size / 1e9:,.0f} GB, which is more than this "
            f"machine's memory. {ways_out.for_size(table.prefix)}",
        )
    buffer = np.empty(size + 64, np.uint8)
    aligned = buffer[-buffer.ctypes.data % 64 :][:size]
    return aligned.view(table.dtype.as_numpy_dtype).reshape(rows, *table.row_shape)


def fill_partition(table: SavedTable, shard: SavedShard, out: np.ndarray) -> None:
    """Writes the shard's static partition into `out`. Refuses to lose a key."""
    fold(Variable(table), shard.number, out)


def fold(
    variable: Variable,
    number: int,
    out: np.ndarray,
    merge: str | None = None,
    shares: np.ndarray | None = None,
) -> int:
    """Writes a static partition into `out`.

    A bucket with one key takes that key's row, which is what static training would give it.

    Args:
      merge: Lets keys be lost. Under "drop", a bucket with several keeps the row that it had before
        they parted. Under any other rule it gets the mean of their rows.
      shares: For each of the variable's hashes, its weight in that mean. By default all are equal.

    Returns:
      How many keys have no row of their own in the result.
    """
    table, strays = variable.table, variable.fill(number, out)
    if len(strays) and merge is None:
        raise table.error(
            tf.errors.FailedPreconditionError,
            f"it holds id {strays[0]}, outside its {table.shape[0]} declared rows, and a static "
            f"variable has no place for that row. {ways_out.for_ids(table.prefix)}",
        )
    if not table.wide:
        return len(strays)

    counts = _keys_per_bucket(variable, number)
    shared = np.flatnonzero(counts > 1)
    if len(shared) and merge is None:
        raise _refusal_to_merge(variable)
    averaged = shared[:0] if merge == "drop" else shared
    sums, totals = np.zeros((len(averaged), math.prod(table.row_shape))), np.zeros(len(averaged))
    done = 0
    for keys, rows in variable.hashes(number):
        positions = table.geometry.positions(number, keys)
        alone = counts[positions] == 1
        out[positions[alone]] = rows[alone]
        if len(averaged):
            own = np.ones(len(keys)) if shares is None else shares[done : done + len(keys)]
            buckets = averaged.searchsorted(positions[~alone])
            addends = rows[~alone].astype(sums.dtype).reshape(-1, sums.shape[1])
            np.add.at(sums, buckets, addends * own[~alone, None])
            np.add.at(totals, buckets, own[~alone])
        done += len(keys)
    sums /= totals[:, None]
    out[averaged] = sums.reshape(-1, *table.row_shape)
    return len(strays) + int(counts[shared].sum())


def _keys_per_bucket(variable: Variable, number: int) -> np.ndarray:
    geometry = variable.table.geometry
    counts = np.zeros(geometry.rows_in(number), np.uint32)
    for keys in variable.keys(number):
        np.add.at(counts, geometry.positions(number, keys), 1)
    return counts


def _refusal_to_merge(variable: Variable) -> Exception:
    table = variable.table
    per_shard = (_keys_per_bucket(variable, number) for number in variable.shards)
    shared = np.concatenate([counts[counts > 1] for counts in per_shard])
    return table.error(
        tf.errors.FailedPreconditionError,
        f"it was trained without hash buckets, and {shared.sum():,} keys that have rows of their "
        f"own would have to share {len(shared):,}. {ways_out.for_hashes(table.prefix)}"
        + keeping.advice([os.path.dirname(table.prefix)]),
    )
