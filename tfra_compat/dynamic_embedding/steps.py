"""A step of an optimizer, as ops on a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v2 as tf

from tfra_compat.explicit import Table


class Step(NamedTuple):
    """A rule of kernels/table/rules.h, and what it takes.

    An optimizer that has no rule there lets one update its slots, and gives `descent`. That takes
    the summed gradients and the new slots, and returns what to subtract from the rows. Every write
    is still in place, so workers lose no update.
    """

    rule: str
    scalars: Sequence[Any]
    slots: dict[str, float]  # Initial values, in the rule's order.
    flag: bool = False
    descent: Callable[..., tf.Tensor] | None = None
    # After the rule, the last slot is raised to the size of the gradient.
    tracks_peak: bool = False


def arithmetic_type(dtype: tf.DType) -> tf.DType:
    """The table's arithmetic on 16-bit rows is in float32, where 0.999 is not 1."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def run(step: Step, table: Table, slots: Sequence[str], keys: Any, gradients: Any) -> Any:
    if step.descent is None:
        return table.apply(step.rule, keys, gradients, step.scalars, slots, step.flag)
    keys, positions = tf.unique(keys)
    gradients = tf.math.unsorted_segment_sum(gradients, positions, tf.size(keys))
    done = table.apply(step.rule, keys, gradients, step.scalars, slots, step.flag)
    if step.tracks_peak:
        with tf.control_dependencies([done]):
            done = table.apply("max", keys, tf.abs(gradients), column=slots[-1])
    with tf.control_dependencies([done]):
        inputs = [gradients, *(table.find(keys, slot) for slot in slots)]
    descent = step.descent(*(tf.cast(each, arithmetic_type(table.dtype)) for each in inputs))
    return table.apply("sub", keys, tf.cast(descent, table.dtype))
