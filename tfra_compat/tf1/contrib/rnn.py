"""The dense layer of contrib's `core_rnn_cell`, with which programs write cells of their own."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf


class _Linear:
    """Makes `kernel` and `bias` in the current scope, for inputs that are joined side by side."""

    def __init__(
        self,
        args: Any,
        output_size: int,
        build_bias: bool,
        bias_initializer: Any = None,
        kernel_initializer: Any = None,
    ) -> None:
        inputs = [] if args is None else tf.nest.flatten(args)
        shapes = [each.shape for each in inputs]
        if not shapes or any(shape.rank != 2 or shape.as_list()[1] is None for shape in shapes):
            raise ValueError(f"_Linear needs matrices of known width, and got the shapes {shapes}")
        width, dtype = sum(shape.as_list()[1] for shape in shapes), inputs[0].dtype
        self._biases = None
        with tf.variable_scope(tf.get_variable_scope()) as scope:
            self._weights = tf.get_variable(
                "kernel", [width, output_size], dtype, kernel_initializer
            )
            if build_bias:
                scope.set_partitioner(None)
                start = tf.zeros_initializer() if bias_initializer is None else bias_initializer
                self._biases = tf.get_variable("bias", [output_size], dtype, start)

    def __call__(self, args: Any) -> tf.Tensor:
        product = tf.matmul(tf.concat(tf.nest.flatten(args), 1), self._weights)
        return product if self._biases is None else tf.nn.bias_add(product, self._biases)


def _linear(
    args: Any,
    output_size: int,
    bias: bool,
    bias_initializer: Any = None,
    kernel_initializer: Any = None,
) -> tf.Tensor:
    return _Linear(args, output_size, bias, bias_initializer, kernel_initializer)(args)
