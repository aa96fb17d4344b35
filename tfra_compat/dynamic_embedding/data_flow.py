"""TensorFlow's ops, under the names of TFRA's GPU kernels for them."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

__all__ = ["dynamic_partition", "dynamic_stitch"]

dynamic_partition = tf.dynamic_partition


def dynamic_stitch(indices: Any, data: Any, use_fast: bool = True, name: str | None = None) -> Any:
    """`use_fast` makes no difference: of equal indices, the last always counts."""
    return tf.dynamic_stitch(indices, data, name)
