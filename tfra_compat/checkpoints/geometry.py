"""Which shard holds a key. The NumPy twin of kernels/table/geometry.h."""

from __future__ import annotations

import dataclasses

import numpy as np

# What a table that a program holds directly declares, unless all its keys start from one row.
# It is a prime below the 2^27 rows that its pool can tell apart.
EXPLICIT_ROWS = (1 << 27) - 39
# A table whose keys all start from one row stores that row this often.
COPIES_OF_A_ROW = 1021


@dataclasses.dataclass(frozen=True)
class Geometry:
    declared_rows: int
    shards: int
    strategy: str  # "mod" or "div"

    @property
    def stride(self) -> int:
        """How far apart a partition's ids are. Equal strides put ids at equal positions."""
        return self.shards if self.strategy == "mod" and self.shards < self.declared_rows else 1

    def rows_in(self, shard: int) -> int:
        return self.offset_of(shard + 1) - self.offset_of(shard)

    def offset_of(self, shard: int) -> int:
        """Where the shard begins in the tensor that a static variable saves."""
        short_rows, long_shards = divmod(self.declared_rows, self.shards)
        return shard * short_rows + min(shard, long_shards)

    def base_rows(self, shard: int, positions: np.ndarray) -> np.ndarray:
        """The ids at these positions of the shard's static partition."""
        if self.strategy == "mod":
            return positions * self.shards + shard
        return positions + self.offset_of(shard)

    def shards_of(self, keys: np.ndarray) -> np.ndarray:
        rows = keys % self.declared_rows
        if self.strategy == "mod":
            return rows % self.shards
        short_rows, long_shards = divmod(self.declared_rows, self.shards)
        return np.maximum(rows // (short_rows + 1), (rows - long_shards) // short_rows)

    def positions(self, shard: int, keys: np.ndarray) -> np.ndarray:
        """Where the base rows of the shard's keys are in its static partition."""
        rows = keys % self.declared_rows
        return rows // self.shards if self.strategy == "mod" else rows - self.offset_of(shard)

    def declares(self, keys: np.ndarray) -> np.ndarray:
        return (keys >= 0) & (keys < self.declared_rows)
