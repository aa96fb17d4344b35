"""Checks the state of a policy, as kernels/checkpoint/saved_policy.cc does when it restores it."""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.bundle import Bundle
from tfra_compat.checkpoints.format import FormatError

_FIELDS, _HAS_USAGE, _OLDER_CHUNKS, _GLOBAL_STEP = 9, 0, 6, 8


def check_state(bundle: Bundle, shard_prefix: str) -> bool:
    """Reads the clocks and the waiting keys, if any. Returns whether the rows have a usage."""
    name = shard_prefix + "policy"
    if name not in bundle.shapes:
        return False
    fields = bundle.read(name, tf.int64, (_FIELDS,))
    _check_range(name, fields[:_GLOBAL_STEP])
    for generation in (0, 1):
        for chunk in range(fields[_OLDER_CHUNKS + generation]):
            name = f"{shard_prefix}waiting/{generation}/{chunk:05d}"
            bundle.read(name, tf.int64, (*bundle.shapes.get(name, ())[:1], 2))
    return bool(fields[_HAS_USAGE])


def check_usage(bundle: Bundle, chunk_prefix: str) -> None:
    name = chunk_prefix + "usage"
    rows = bundle.shapes.get(chunk_prefix + "keys", ())
    _check_range(name, bundle.read(name, tf.int64, (*rows, 3)))


def _check_range(name: str, values: np.ndarray) -> None:
    if ((values < 0) | (values >= 1 << 62)).any():
        raise FormatError(f"{name} holds a number that is out of range")
