"""The base of an optimizer that adds something to another one."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf


class OptimizerWrapper(tf.train.Optimizer):
    def __init__(self, optimizer: tf.train.Optimizer, name: str) -> None:
        super().__init__(use_locking=False, name=name)
        self._optimizer = optimizer

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()
