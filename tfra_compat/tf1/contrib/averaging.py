"""`tf.contrib.opt.MovingAverageOptimizer`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import variables
from tensorflow.python.training.saving import saveable_object_util

from tfra_compat.tf1.contrib.wrapper import OptimizerWrapper

__all__ = ["MovingAverageOptimizer"]


class MovingAverageOptimizer(OptimizerWrapper):
    """Trains with `opt`, and keeps a moving average of each variable that it trains."""

    def __init__(
        self,
        opt: tf.train.Optimizer,
        average_decay: Any = 0.9999,
        num_updates: Any = None,
        sequential_update: bool = True,
    ) -> None:
        super().__init__(opt, "MovingAverage")
        self._ema = tf.train.ExponentialMovingAverage(average_decay, num_updates)
        self._is_sequential = sequential_update
        self._partners: dict[str, str] = {}

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        trained = [variable for grad, variable in pairs if grad is not None]
        step = self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        with tf.control_dependencies([step] if self._is_sequential else []):
            averaging = self._ema.apply(trained)
        averages = {each.op.name: self._ema.average(each).op.name for each in trained}
        self._partners = {**averages, **{average: own for own, average in averages.items()}}
        return tf.group(step, averaging, name="train_with_avg")

    def swapping_saver(
        self, var_list: Any = None, name: str = "swapping_saver", **kwargs: Any
    ) -> tf.train.Saver:
        """A Saver that stores each average under its variable's name, and the other way round."""
        if not self._partners:
            raise RuntimeError("call minimize or apply_gradients before swapping_saver")
        if not isinstance(var_list, dict):
            listed = tf.global_variables() if var_list is None else var_list
            var_list = saveable_object_util.op_list_to_dict(listed)
        # A partition goes by its own name, and anything else by its key.
        parts = {key: list(each) for key, each in var_list.items() if _is_partitioned(each)}
        by_name = {**var_list, **{part.op.name: part for each in parts.values() for part in each}}

        def partner(own: str) -> Any:
            other = self._partners.get(own, own)
            if other not in by_name:
                raise ValueError(f"var_list has {own}, so it needs {other} too, to swap them")
            return by_name[other]

        swapped = {
            key: [partner(part.op.name) for part in parts[key]] if key in parts else partner(key)
            for key in var_list
        }
        return tf.train.Saver(swapped, name=name, **kwargs)


def _is_partitioned(value: Any) -> bool:
    return isinstance(value, (list, variables.PartitionedVariable))
