"""Functions of `tensor_shape` that TensorFlow 2 dropped."""

from __future__ import annotations

import tensorflow.compat.v1 as tf


def scalar() -> tf.TensorShape:
    return tf.TensorShape([])


def vector(length: int | None) -> tf.TensorShape:
    return tf.TensorShape([length])


def matrix(rows: int | None, cols: int | None) -> tf.TensorShape:
    return tf.TensorShape([rows, cols])
