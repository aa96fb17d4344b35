"""Shrinks rows to `export_dtype`."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

_INT8_LIMIT = 127


def quantize(rows: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows as `dtype`, and for int8 the float32 that each is to be multiplied by.

    Raises:
      OverflowError: A value would be lost, not just rounded.
    """
    with np.errstate(over="ignore"):
        if dtype != tf.int8:
            narrow = rows.astype(dtype.as_numpy_dtype, copy=False)
            if narrow is not rows:
                _refuse(rows[np.isinf(narrow) & np.isfinite(rows)], dtype)
            return narrow, None
        values = rows.astype(np.float32)
    _refuse(rows[~np.isfinite(values)], dtype)
    largest = np.abs(values).max(axis=tuple(range(1, rows.ndim)), keepdims=True)
    scales = largest / np.float32(_INT8_LIMIT)
    steps = np.divide(values, scales, out=np.zeros_like(values), where=scales > 0)
    return np.rint(steps).clip(-_INT8_LIMIT, _INT8_LIMIT).astype(np.int8), scales


def _refuse(values: np.ndarray, dtype: Any) -> None:
    if values.size:
        raise OverflowError(
            f"it holds {values[0]}, which export_dtype='{dtype.name}' cannot represent"
        )
