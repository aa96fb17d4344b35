"""Gives the rows that any number of keys read in a saved table, in bounded memory.

Keys are taken two million at a time, and the table is read once for each such wave. It gives its
rows in its own order. They wait in a temporary file, which has a region for each block of keys.
"""

from __future__ import annotations

import enum
import functools
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.geometry import COPIES_OF_A_ROW, EXPLICIT_ROWS
from tfra_compat.checkpoints.pool import draw_rows, rows_for_ids
from tfra_compat.checkpoints.saved_table import Level, SavedShard, SavedTable

WAVE_KEYS = 1 << 21
_BLOCK_BYTES = 8 << 20


class Source(enum.IntEnum):
    """Where a row comes from. The values are those of `Level` in kernels/table/storage.h."""

    INITIAL = 0
    BASE = 1
    OWN = 2


def is_held_directly(table: SavedTable) -> bool:
    """Whether it is a table of TFRA's API or of the knowledge bank, which declares no rows."""
    if table.shape[0] != COPIES_OF_A_ROW or not table.shards[0].base_rows_are_initial:
        return table.shape[0] == EXPLICIT_ROWS
    return all((rows == rows[:1]).all() for _, rows in table.shards[0].chunks(Level.BASE))


class SavedRows:
    def __init__(self, table: SavedTable) -> None:
        if len(table.shards) < table.geometry.shards:
            cause = "its other partitions were saved under other names"
            raise table.error(tf.errors.InvalidArgumentError, cause)
        self._table, self._geometry = table, table.geometry
        self._dtype = table.dtype.as_numpy_dtype
        self._has_fresh_ids = not table.wide and not is_held_directly(table)
        self._block = max(_BLOCK_BYTES // (table.row_bytes + 8), 1)
        self._record = np.dtype([("place", np.int32), ("row", np.uint8, (table.row_bytes,))])
        self._distinct_pools: dict[bytes, np.ndarray] = {}
        self._pool = functools.cache(self._read_pool)

    def look_up(self, waves: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows of the keys in their order, a few megabytes at a time, and each one's Source."""
        for keys in waves:
            with tempfile.TemporaryFile(prefix="tfra-compat-rows-") as file:
                sources = np.zeros(len(keys), np.uint8)
                filled = np.zeros(-(-len(keys) // self._block), np.int64)
                self._collect(keys, file, sources, filled)
                for number, count in enumerate(filled):
                    start = number * self._block
                    file.seek(start * self._record.itemsize)
                    records = np.frombuffer(file.read(count * self._record.itemsize), self._record)
                    block = slice(start, start + self._block)
                    yield self._assemble(keys[block], sources[block], records, start)

    def initial_rows(self, keys: np.ndarray) -> np.ndarray:
        """What the keys read if they have neither a row of their own nor a base row."""
        table, numbers = self._table, self._geometry.shards_of(keys)
        modulus = table.shape[0]
        if self._has_fresh_ids:
            modulus = rows_for_ids(modulus, table.row_shape)
        rows = np.empty((len(keys), *table.row_shape), self._dtype)
        for number in np.unique(numbers):
            own = numbers == number
            rows[own] = draw_rows(self._pool(number), keys[own] % modulus, table.row_shape)
        return rows

    def _read_pool(self, number: int) -> np.ndarray:
        pool = self._table.shards[number].pool()
        return self._distinct_pools.setdefault(pool.tobytes(), pool)

    def _reads_zeros(self, keys: np.ndarray) -> np.ndarray:
        return ~self._geometry.declares(keys) & self._table.shards[0].zeros_out_of_range

    def _collect(
        self, keys: np.ndarray, file: IO[bytes], sources: np.ndarray, filled: np.ndarray
    ) -> None:
        is_open = ~self._reads_zeros(keys)
        for level in (Level.OWN, Level.BASE):
            if level is Level.BASE and self._has_fresh_ids:
                is_open &= self._geometry.declares(keys)
            wanted = keys if level is Level.OWN else keys % self._geometry.declared_rows
            places = np.flatnonzero(is_open)
            places = places[np.argsort(wanted[places])]
            wanted = wanted[places]
            for number in np.unique(self._geometry.shards_of(wanted)):
                shard: SavedShard = self._table.shards[number]
                base = Source.INITIAL if shard.base_rows_are_initial else Source.BASE
                for stored, rows in shard.chunks(level):
                    asked, found = _matches(wanted, places, stored)
                    if not is_open[asked].all() or not np.diff(asked).all():
                        raise self._table.error(tf.errors.DataLossError, "it holds a key twice")
                    is_open[asked] = False
                    sources[asked] = Source.OWN if level is Level.OWN else base
                    self._put(file, filled, asked, found, rows)

    def _put(
        self,
        file: IO[bytes],
        filled: np.ndarray,
        asked: np.ndarray,
        found: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        rows = rows.reshape(-1).view(np.uint8).reshape(-1, self._table.row_bytes)
        bounds = asked.searchsorted(np.arange(len(filled) + 1) * self._block)
        for number in np.flatnonzero(np.diff(bounds)):
            part = slice(bounds[number], bounds[number + 1])
            records = np.empty(part.stop - part.start, self._record)
            records["place"], records["row"] = asked[part], rows[found[part]]
            file.seek((number * self._block + filled[number]) * self._record.itemsize)
            file.write(records.tobytes())
            filled[number] += len(records)

    def _assemble(
        self, keys: np.ndarray, sources: np.ndarray, records: np.ndarray, start: int
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = np.empty((len(keys), *self._table.row_shape), self._dtype)
        as_bytes = rows.reshape(len(keys), -1).view(np.uint8)
        others = np.flatnonzero(sources != Source.OWN)
        rows[others] = self.initial_rows(keys[others])
        rows[self._reads_zeros(keys)] = 0
        drawn = as_bytes[others]
        as_bytes[records["place"] - start] = records["row"]
        # Such is a base row that has been forgotten.
        sources[others[(as_bytes[others] == drawn).all(axis=1)]] = Source.INITIAL
        return rows, sources


def _matches(
    wanted: np.ndarray, places: np.ndarray, stored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places that ask for a stored key, in order, and where in `stored` each one's key is.

    `wanted` is sorted, and may repeat keys.
    """
    order = np.argsort(stored)
    first = wanted.searchsorted(stored[order])
    hits = np.flatnonzero(wanted[np.minimum(first, len(wanted) - 1)] == stored[order])
    first, hits = first[hits], order[hits]
    counts = wanted.searchsorted(stored[hits], "right") - first
    asked = places[
        np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    ]
    by_place = np.argsort(asked)
    return asked[by_place], np.repeat(hits, counts)[by_place]
