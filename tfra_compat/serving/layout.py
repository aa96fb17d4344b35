"""What an exported table is made of. docs/serving.md is the specification."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from tfra_compat.checkpoints import Geometry

# Where `rows` keeps what a key with no row reads: the pool's one value, if it has only one.
NO_ROW = 0


class Array(NamedTuple):
    """A variable of the export, under the same name in the graph and in the checkpoint.

    It holds its values as bytes, of type quint8. No accelerator has a kernel for such a variable,
    so it stays in host memory even where a loader drops or ignores its device.
    """

    name: str
    dtype: Any
    shape: tuple[int, ...]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """As tf.bitcast expects it."""
        return self.shape if self.dtype.size == 1 else (*self.shape, self.dtype.size)

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * self.dtype.size)


class Index(NamedTuple):
    """From keys to positions in `rows`. With no `pilots`, `positions` is indexed by the key."""

    positions: Array
    pilots: Array | None = None
    keys: Array | None = None


class Pools(NamedTuple):
    """The distinct pools one after the other, and by saved shard where its own is."""

    samples: Array
    starts: tuple[int, ...]
    bits: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All shards of a table as one. A level that no key can reach is None."""

    geometry: Geometry
    dtype: Any
    rows: Array
    scales: Array | None
    own: Index | None
    legacy: Index | None
    pools: Pools | None

    def arrays(self) -> list[Array]:
        """Those that a lookup reads."""
        parts = [self.rows, self.scales, *(self.own or ()), *(self.legacy or ())]
        return [each for each in (*parts, self.pools and self.pools.samples) if each]
