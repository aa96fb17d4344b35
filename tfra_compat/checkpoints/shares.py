"""How much each key counts in its bucket under `--merge weighted`.

A static row ends up near the keys that train it most. A slot that adds up squared gradients shows
how much each key has trained since it left its bucket. Without one, the distance that the key's row
has moved is the best guess. benchmarks/roll_back.py measures both.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfra_compat.checkpoints.static_form import Variable, allocate

# Rounding and penalties let a few elements of a real accumulator fall below their bucket's.
_MOST_SHRINKAGE = 0.05
# So that the keys of a bucket count alike if none has moved.
_LEAST_SHARE = 1e-100


class Shares(NamedTuple):
    # For each hash of the shard.
    values: np.ndarray
    # The name of the accumulator, if they come from one.
    slot: str | None


def of_shard(weights: Variable, slots: Iterable[Variable], number: int) -> Shares:
    for slot in slots:
        if number in slot.shards and (growth := _growth(slot, number)) is not None:
            return Shares(growth + _LEAST_SHARE, slot.table.name)
    moves = [np.linalg.norm(now - start, axis=1) for start, now in _histories(weights, number)]
    return Shares(np.concatenate([np.empty(0), *moves]) + _LEAST_SHARE, None)


def _growth(slot: Variable, number: int) -> np.ndarray | None:
    """None if the slot is no accumulator. Its values tell, since programs choose slots' names."""
    gains, lost = [np.empty(0)], 0.0
    for start, now in _histories(slot, number):
        if not (np.isfinite(now) & np.isfinite(start) & (now >= 0)).all():
            return None
        gains.append(np.maximum(now - start, 0).sum(1))
        lost += np.maximum(start - now, 0).sum()
    growth = np.concatenate(gains)
    return growth if lost < _MOST_SHRINKAGE * growth.sum() else None


def _histories(variable: Variable, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For some hashes at a time, the rows of their buckets and their own, as matrices."""
    table = variable.table
    buckets = allocate(table, table.geometry.rows_in(number))
    variable.fill(number, buckets)
    shape = (-1, table.row_bytes // table.dtype.size)
    for keys, rows in variable.hashes(number):
        start = buckets[table.geometry.positions(number, keys)]
        yield start.astype(np.float64).reshape(shape), rows.astype(np.float64).reshape(shape)
