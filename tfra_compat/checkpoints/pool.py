"""The initial value of any row. The NumPy twin of kernels/table/pool.h."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

MULTIPLIERS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9)
_SMALL_ELEMENTS = 1 << 16
_FRESH_ROWS = 2_038_074_743


def is_small(declared_rows: int, row_shape: Sequence[int]) -> bool:
    return declared_rows * math.prod(row_shape) <= _SMALL_ELEMENTS


def rows_for_ids(declared_rows: int, row_shape: Sequence[int]) -> int:
    """An id draws the row `id mod` this number, as in Geometry::PoolRow."""
    return _FRESH_ROWS if is_small(declared_rows, row_shape) else declared_rows


def draw_rows(pool: np.ndarray, base_rows: np.ndarray, row_shape: Sequence[int]) -> np.ndarray:
    """The rows that a pool of 2^b samples gives to a vector of base rows."""
    shape = (len(base_rows), *row_shape)
    bits = pool.size.bit_length() - 1
    if bits == 0:
        return np.full(shape, pool[0], pool.dtype)
    walk = np.asarray(base_rows, np.int64)
    # The products wrap around, which leaves their low bits right.
    for multiplier in MULTIPLIERS:
        walk = ((walk + 1) * multiplier) & ((1 << (2 * bits - 1)) - 1)
        walk ^= walk >> bits
    stride = (walk >> bits) * 2 + 1
    samples = walk[:, None] + stride[:, None] * np.arange(math.prod(row_shape))
    return pool[samples & (pool.size - 1)].reshape(shape)
