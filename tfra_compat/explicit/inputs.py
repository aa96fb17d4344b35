"""Checks what a table is declared with, and what it is given."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

KEY_TYPES = (tf.int64, tf.int32, tf.string)
VALUE_TYPES = (
    *(tf.float32, tf.float64, tf.float16, tf.bfloat16),
    *(tf.int8, tf.int32, tf.int64, tf.bool, tf.string),
)


def check_declaration(name: str, dim: int, key_dtype: tf.DType, dtype: tf.DType) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A table needs a name, not {name!r}.")
    if operator.index(dim) < 1:
        raise ValueError(f"The rows of table '{name}' need a dimension above 0, not {dim}.")
    for role, given, known in (("keys", key_dtype, KEY_TYPES), ("values", dtype, VALUE_TYPES)):
        if given not in known:
            names = ", ".join(each.name for each in known)
            raise TypeError(f"The {role} of table '{name}' can be {names}, but not {given.name}.")


def check_fit(value: Any, dtype: tf.DType, role: str, name: str) -> None:
    """TensorFlow cuts Python's and NumPy's numbers to an integer type without a word."""
    if not dtype.is_integer or any(map(tf.is_tensor, tf.nest.flatten(value))):
        return
    given = np.asarray(value)
    if given.dtype.kind in "iuf" and given.dtype != dtype.as_numpy_dtype:
        # There and back, since an unsigned hash is as good a key with a sign.
        with np.errstate(invalid="ignore"):
            lost = given[given.astype(dtype.as_numpy_dtype).astype(given.dtype) != given]
        if lost.size:
            raise ValueError(
                f"The {role} of table '{name}' are {dtype.name}, and {lost[0]} is not."
            )


def tensor_of(value: Any, dtype: tf.DType, role: str, name: str) -> tf.Tensor:
    check_fit(value, dtype, role, name)
    try:
        return tf.convert_to_tensor(value, dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"The {role} of table '{name}' must be a tensor of {dtype.name}. {error}"
        ) from None


def doubles(scalars: Sequence[Any]) -> tf.Tensor:
    if not any(map(tf.is_tensor, scalars)):
        return tf.constant(np.array(scalars, np.float64))
    return tf.stack(
        [tf.cast(each, tf.float64) if tf.is_tensor(each) else np.float64(each) for each in scalars]
    )
