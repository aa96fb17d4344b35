"""How a head turns its loss into a training op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf


def train_op(loss: tf.Tensor, optimizer: Any, train_op_fn: Callable[..., Any] | None) -> Any:
    if (optimizer is None) == (train_op_fn is None):
        raise ValueError("to train, a head needs exactly one of optimizer and train_op_fn")
    if train_op_fn is not None:
        return train_op_fn(loss)
    return optimizer.minimize(loss, global_step=tf.train.get_global_step())
