"""Names and headers of a table in a checkpoint. The twin of kernels/checkpoint/format.h."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence

from tfra_compat.checkpoints.geometry import Geometry

VERSION = 1
MARKER = "/.TFRA_COMPAT/"
BASES_FOLDER = "tfra_compat_bases"
TEXT_PARTS = {
    "key_lengths": "int64",
    "key_bytes": "uint8",
    "value_lengths": "int64",
    "value_bytes": "uint8",
}
# What a table that a program holds directly declares, unless all its keys start from one row.
# It is a prime below the 2^27 rows that its pool can tell apart.
EXPLICIT_ROWS = (1 << 27) - 39
_CHUNK_BYTES = 2 << 20


class FormatError(Exception):
    """The file breaks the format. The caller adds the names of the file and the table."""


class NewerFormatError(FormatError):
    pass


class Level(enum.Enum):
    """A key reads its own row, or else its legacy row, or else the pool."""

    LEGACY = "legacy"
    OWN = "own"


def shard_prefix(name: str, shard: int) -> str:
    return f"{name}{MARKER}{shard:05d}/"


def rows_per_chunk(row_bytes: int) -> int:
    return max(_CHUNK_BYTES // (row_bytes + 8), 1)


@dataclasses.dataclass(frozen=True)
class Header:
    """One shard of one variable.

    Attributes:
      wide: The keys are widened hashes, and the legacy rows are their former buckets.
      legacy_is_initial: The legacy rows only hold the initial value of a small table.
      has_base: This is an incremental save.
      rows: How many each level has, with those that the base supplies.
      chunks: How many each level has in this file.
    """

    geometry: Geometry
    shard: int
    wide: bool
    legacy_is_initial: bool
    has_base: bool
    rows: Mapping[Level, int]
    chunks: Mapping[Level, int]
    row_shape: tuple[int, ...]

    @property
    def contract(self) -> tuple[Geometry, bool, tuple[int, ...]]:
        """What all shards of a table agree on."""
        return self.geometry, self.wide, self.row_shape

    @property
    def has_every_legacy_row(self) -> bool:
        return self.rows[Level.LEGACY] == self.geometry.rows_in(self.shard)

    @classmethod
    def decode(cls, fields: Sequence[int]) -> Header:
        if fields and fields[0] > VERSION:
            raise NewerFormatError(
                f"it has format version {fields[0]}, and this release reads up to version "
                f"{VERSION}. Upgrade tfra_compat"
            )

        def get(index: int, least: int, most: int) -> int:
            if index >= len(fields) or not least <= fields[index] <= most:
                raise FormatError(f"field {index} of its header is missing or out of range")
            return fields[index]

        get(0, 1, VERSION)
        declared_rows = get(1, 1, 1 << 47)
        shards = get(2, 1, min(declared_rows, 1 << 16))
        shard = get(3, 0, shards - 1)
        geometry = Geometry(declared_rows, shards, ("mod", "div")[get(4, 0, 1)])
        wide, initial, has_base = (bool(get(index, 0, 1)) for index in (5, 6, 7))
        legacy = get(8, geometry.rows_in(shard) if initial else 0, geometry.rows_in(shard))
        own = get(10, 0, (1 << 32) - 1)
        rows = {Level.LEGACY: legacy, Level.OWN: own}
        chunks = {Level.LEGACY: get(9, 0, legacy), Level.OWN: get(11, 0, own)}
        row_shape = tuple(fields[12:])
        if min(row_shape, default=1) < 1 or math.prod(row_shape) >= 1 << 32:
            raise FormatError("it has an impossible shape")
        return cls(geometry, shard, wide, initial, has_base, rows, chunks, row_shape)


def is_own_variable(name: str, weights: str, shard: int) -> bool:
    """Whether `name` is a slot of one partition of `weights`, and a whole variable in stock."""
    return not name.startswith(f"{weights}/") and f"/{weights}/part_{shard}/" in name


def slot_names_in(other: int, name: str, weights: str, shard: int) -> set[str]:
    """The other names that the slot `name` of partition `shard` may have in partition `other`."""
    scope = weights + "/"
    own, others = (f"{scope}part_{each}/" for each in (shard, other))
    return {
        scope + others[-length:] + name[len(scope) + length :]
        for length in range(2, len(own) + 1)
        if name.startswith(scope + own[-length:])
    } - {name}
