"""What an exported table is made of. docs/contributing/export-format.md is the specification."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Geometry

# Where `rows` keeps what a key with no row reads: the pool's one value, if it has only one.
NO_ROW = 0
WORD_BYTES = 4


class Variable(NamedTuple):
    """One that the export declares itself, and what the checkpoint calls it."""

    name: str
    dtype: Any
    shape: tuple[int, ...]
    saved_name: str
    shape_and_slice: str = ""
    is_trainable: bool = False


class Array(NamedTuple):
    """A part of a table, whose variable holds the bits of its values in int32 words.

    No accelerator has a kernel for an int32 variable, so it stays in host memory even where a
    loader drops or ignores its device.
    """

    name: str
    dtype: Any
    shape: tuple[int, ...]
    saved_name: str

    @property
    def variable(self) -> Variable:
        return Variable(self.name, tf.int32, self.stored_shape, self.saved_name)

    @property
    def row_words(self) -> int:
        return math.ceil(math.prod(self.shape[1:]) * self.dtype.size / WORD_BYTES)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """As tf.bitcast expects it. A row of narrow values is flat, and padded to whole words."""
        if self.dtype.size < WORD_BYTES:
            return self.shape[0], self.row_words
        return self.shape if self.dtype.size == WORD_BYTES else (*self.shape, 2)


class Index(NamedTuple):
    """A perfect hash for each part of the keys, one after the other. See perfect_hash.py."""

    pilots: Array
    # By slot, a key and the position of its row.
    entries: Array
    # By part, how many pilots and how many entries it has.
    buckets: tuple[int, ...]
    slots: tuple[int, ...]


class Run(NamedTuple):
    """Every declared row, in the order of the saved partitions."""

    first_position: int


class Pools(NamedTuple):
    """The distinct pools one after the other, and by saved shard where its own is."""

    samples: Array
    starts: tuple[int, ...]
    bits: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All shards of a table as one. A level that no key can reach is None.

    Attributes:
      fresh_ids: A key outside the declared rows has no base row, and draws from the pool.
      zeros_out_of_range: In training, such a key read zeros instead.
      rows: None if the table's own variables hold the declared rows, and there are no others.
      constant: With neither `rows` nor `pools`, the value of every row that is not held.
      record: What lets the arrays be read as a saved table.
      tripwire: A variable whose gradient fails, so that no training passes over the arrays.
    """

    geometry: Geometry
    dtype: Any
    row_shape: tuple[int, ...]
    fresh_ids: bool
    zeros_out_of_range: bool
    rows: Array | None = None
    scales: Array | None = None
    own: Index | Run | None = None
    base: Index | Run | None = None
    pools: Pools | None = None
    constant: Any = 0
    record: Array | None = None
    tripwire: Variable | None = None

    def for_declared_ids(self) -> Layout:
        """Takes fewer ops, and gives any other key some row."""
        pools = None if isinstance(self.base, Run) else self.pools
        return dataclasses.replace(self, pools=pools, fresh_ids=False)

    def arrays(self) -> list[Array]:
        """Those that a lookup reads."""
        indexes = [each for each in (self.own, self.base) if isinstance(each, Index)]
        arrays = [self.rows, self.scales, self.pools.samples if self.pools else None]
        arrays += [array for index in indexes for array in (index.pilots, index.entries)]
        return [array for array in arrays if array]

    def variables(self) -> list[Variable]:
        """Also those that no lookup reads, which a tool that saves the export again must keep."""
        arrays = [*self.arrays(), self.record] if self.record else []
        return [*(each.variable for each in arrays), *filter(None, [self.tripwire])]
