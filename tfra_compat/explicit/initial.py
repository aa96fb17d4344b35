"""Turns an initializer into the few constants from which a table draws every unseen row.

They are part of the handle, so a table needs no initializer op, and no late worker can reset it.
"""

from __future__ import annotations

import inspect
import itertools
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.geometry import COPIES_OF_A_ROW, EXPLICIT_ROWS
from tfra_compat.explicit.inputs import check_fit

POOL_SIZE = 1 << 14
MAX_SHARDS = COPIES_OF_A_ROW

_unnamed_tables = itertools.count()


class Initial(NamedTuple):
    """The attributes of TfraCompatShardHandle that say what unseen keys read."""

    values: list[bytes]
    is_row: bool

    @property
    def declared_rows(self) -> int:
        return COPIES_OF_A_ROW if self.is_row else EXPLICIT_ROWS


def initial_of(initializer: Any, name: str, dim: int, dtype: tf.DType, is_unnamed: bool) -> Initial:
    if initializer is None:
        initializer = b"" if dtype == tf.string else np.zeros((), dtype.as_numpy_dtype)
    if inspect.isclass(initializer):
        initializer = initializer()
    if type(initializer).__name__ == "Constant" and hasattr(initializer, "value"):
        # Asked for many rows, it would raise, or fill all but the first with its last value.
        initializer = initializer.value
    if callable(initializer):
        rows = _sample(initializer, name, dim, dtype, is_unnamed)
    else:
        rows = _constant(initializer, name, dtype)
        check_fit(rows, dtype, "values", name)
        if rows.size not in (1, dim) or rows.size != np.prod(rows.shape[-1:]):
            raise ValueError(
                f"The initial value of table '{name}' must be a scalar or one row of {dim} values, "
                f"not of shape {list(rows.shape)}."
            )
        rows = np.broadcast_to(rows.reshape(-1), (1, dim))
    if dtype == tf.string:
        if (rows != rows[0]).any():
            raise ValueError(f"Table '{name}' holds strings, so its initial row must be constant.")
        return Initial([tf.compat.as_bytes(text) for text in rows[0]], is_row=False)
    rows = rows.astype(dtype.as_numpy_dtype)
    if (rows == rows.flat[0]).all():
        return Initial([rows[0, :1].tobytes()], is_row=False)
    if (rows == rows[0]).all():
        return Initial([rows[0].tobytes()], is_row=True)
    if _columns_differ(rows):
        raise ValueError(
            f"The initializer of table '{name}' treats the places in a row differently, but all "
            "random values of a table come from one distribution. Use a table for each part."
        )
    return Initial([rows.reshape(-1)[:POOL_SIZE].tobytes()], is_row=False)


def _columns_differ(rows: np.ndarray) -> bool:
    """In their middle or their spread. Chance gives True less than once in 10^9 tables."""
    values = rows.astype(np.float64)
    # Hoeffding's bound on the mean of ranks, which holds for any distribution.
    limit = np.sqrt(15 / len(rows))
    for each in (values, np.abs(values - np.median(values))):
        in_order = np.sort(each, axis=None)
        ranks = sum(np.searchsorted(in_order, each, side) for side in ("left", "right"))
        if np.abs(np.mean(ranks, axis=0) / (2 * each.size) - 0.5).max() > limit:
            return True
    return False


def _constant(value: Any, name: str, dtype: tf.DType) -> np.ndarray:
    if tf.is_tensor(value):
        value = value.numpy() if hasattr(value, "numpy") else tf.get_static_value(value)
        if value is None:
            raise ValueError(
                f"The initial value of table '{name}' must be a constant or an initializer, "
                "not a tensor that has to be computed."
            )
    return np.array(value, object if dtype == tf.string else None)


def _sample(initializer: Any, name: str, dim: int, dtype: tf.DType, is_unnamed: bool) -> np.ndarray:
    """Rows of the initializer, the same in every process that has the same graph seed."""
    with tf.init_scope():
        user_seed = tf.random.get_seed(0)[0] or 0
        source = f"{user_seed} {name}"
        if is_unnamed and tf.executing_eagerly():
            # The next op seed, which tf.random.set_seed starts again. Without one, the next number.
            source += f" {tf.random.get_seed(None)[1] or next(_unnamed_tables)}"
    seed = zlib.crc32(source.encode()) % (2**31 - 2) + 1
    shape = [max(-(-POOL_SIZE // dim), 2), dim]
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        initializer = _seeded(initializer, seed)
        takes_dtype = "dtype" in inspect.signature(initializer).parameters
        rows = initializer(shape, dtype=dtype) if takes_dtype else initializer(shape)
        with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            rows = np.asarray(session.run(rows) if tf.is_tensor(rows) else rows)
    if list(rows.shape) != shape:
        raise ValueError(
            f"The initializer of table '{name}' gave shape {list(rows.shape)}, not {shape}."
        )
    return rows


def _seeded(initializer: Any, seed: int) -> Any:
    """Keras initializers draw a seed of their own, which differs between workers."""
    try:
        config = initializer.get_config()
    except (AttributeError, NotImplementedError):
        return initializer
    if config.get("seed", 0) is not None or not hasattr(initializer, "_random_generator"):
        return initializer
    return type(initializer).from_config({**config, "seed": seed})
