"""The tensor that a static variable would hold in place of a saved table."""

from __future__ import annotations

import math
import os

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import keeping
from tfra_compat.checkpoints.pool import draw_rows
from tfra_compat.checkpoints.saved_table import Level, SavedShard, SavedTable

_DRAWN_BYTES = 2 << 20
_WAYS_OUT = (
    "`tfra-compat convert --to npz` gives every key and row, and `--to static --merge mean` "
    "folds them into the declared rows"
)


def read_whole(table: SavedTable) -> np.ndarray:
    """The partitions one after the other, as TensorFlow saves them. Refuses to lose a key."""
    if table.is_own_variable:
        partition = allocate(table, table.static_shape[0])
        fill_partition(table, table.shards[0], partition, merge=None)
        return partition
    if len(table.shards) < table.geometry.shards:
        raise table.error(
            tf.errors.InvalidArgumentError, "its other partitions were saved under other names"
        )
    whole = allocate(table, table.geometry.declared_rows)
    for number, shard in enumerate(table.shards):
        start, end = map(table.geometry.offset_of, (number, number + 1))
        fill_partition(table, shard, whole[start:end], merge=None)
    return whole


def allocate(table: SavedTable, rows: int) -> np.ndarray:
    """Aligned, so that a Session is fed it without a copy."""
    size = rows * table.row_bytes
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise table.error(
            tf.errors.ResourceExhaustedError,
            f"{rows:,} of its declared rows take {size / 1e9:,.0f} GB, which is more than this "
            "machine's memory. `tfra-compat convert --to npz` gives the rows that were written",
        )
    buffer = np.empty(size + 64, np.uint8)
    aligned = buffer[-buffer.ctypes.data % 64 :][:size]
    return aligned.view(table.dtype.as_numpy_dtype).reshape(rows, *table.row_shape)


def fill_partition(table: SavedTable, shard: SavedShard, out: np.ndarray, merge: str | None) -> int:
    """Writes the shard's static partition into `out`.

    Args:
      merge: For keys that share a hash bucket: "mean" averages their rows, and "drop" leaves the
        bucket the row that it had before they parted. Both drop ids beyond the declared rows.

    Returns:
      How many keys have no row of their own in the result.
    """
    geometry, number = table.geometry, shard.number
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
    return (_place_hashes if table.wide else _place_ids)(table, shard, out, merge)


def _place_ids(table: SavedTable, shard: SavedShard, out: np.ndarray, merge: str | None) -> int:
    dropped = 0
    for keys, rows in shard.chunks(Level.OWN):
        fits = table.geometry.declares(keys)
        if merge is None and not fits.all():
            raise table.error(
                tf.errors.FailedPreconditionError,
                f"it holds id {keys[~fits][0]}, outside its {table.shape[0]} declared rows, and a "
                "static variable has no place for that row. `tfra-compat convert --to npz` gives "
                "every key and row, and `--to static --merge drop` leaves such ids out",
            )
        out[table.geometry.positions(shard.number, keys[fits])] = rows[fits]
        dropped += np.count_nonzero(~fits)
    return dropped


def _place_hashes(table: SavedTable, shard: SavedShard, out: np.ndarray, merge: str | None) -> int:
    """A bucket with one key takes that key's row, which is what static training would give it."""
    number = shard.number
    counts = _keys_per_bucket(table, shard)
    shared = np.flatnonzero(counts > 1)
    parted = int(counts[shared].sum())
    if parted and merge is None:
        raise _refusal_to_merge(table)

    averaged = shared if merge == "mean" else shared[:0]
    sums = np.zeros((len(averaged), math.prod(table.row_shape)))
    for keys, rows in shard.chunks(Level.OWN):
        positions = table.geometry.positions(number, keys)
        alone = counts[positions] == 1
        out[positions[alone]] = rows[alone]
        if merge == "mean":
            addends = rows[~alone].astype(sums.dtype).reshape(-1, sums.shape[1])
            np.add.at(sums, averaged.searchsorted(positions[~alone]), addends)
    sums /= counts[averaged, None]
    out[averaged] = sums.reshape(-1, *table.row_shape)
    return parted


def _keys_per_bucket(table: SavedTable, shard: SavedShard) -> np.ndarray:
    number = shard.number
    counts = np.zeros(table.geometry.rows_in(number), np.uint32)
    for keys, _ in shard.chunks(Level.OWN):
        np.add.at(counts, table.geometry.positions(number, keys), 1)
    return counts


def _refusal_to_merge(table: SavedTable) -> Exception:
    per_shard = (_keys_per_bucket(table, shard) for shard in table.shards)
    shared = np.concatenate([counts[counts > 1] for counts in per_shard])
    return table.error(
        tf.errors.FailedPreconditionError,
        f"it was trained without hash buckets, and {shared.sum():,} keys that have rows of their "
        f"own would have to share {len(shared):,}. {_WAYS_OUT}"
        + keeping.advice([os.path.dirname(table.prefix)]),
    )
