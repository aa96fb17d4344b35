"""`tf.contrib.opt.LazyAdamOptimizer`."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

__all__ = ["LazyAdamOptimizer"]


class LazyAdamOptimizer(tf.train.AdamOptimizer):
    """Adam whose sparse update moves only the rows in the batch, and only their moments.

    It is made of gathers and scatters alone, so it serves static and swapped tables alike.
    """

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        return self._update_rows(grad.values, var, grad.indices)

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor
    ) -> tf.Operation:
        return self._update_rows(grad, var, indices)

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        """`rows` has no duplicates: the base class has summed their gradients."""
        rate, beta1, beta2, epsilon, beta1_power, beta2_power = (
            tf.cast(scalar, var.dtype.base_dtype)
            for scalar in (
                self._lr_t,
                self._beta1_t,
                self._beta2_t,
                self._epsilon_t,
                *self._get_beta_accumulators(),
            )
        )
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        new_m = beta1 * tf.gather(m, rows) + (1 - beta1) * grad
        new_v = beta2 * tf.gather(v, rows) + (1 - beta2) * tf.square(grad)
        corrected_rate = rate * tf.sqrt(1 - beta2_power) / (1 - beta1_power)
        step = corrected_rate * new_m / (tf.sqrt(new_v) + epsilon)
        # `.op`, because the result of a scatter stands for a read of the whole variable.
        return tf.group(
            tf.scatter_update(m, rows, new_m, self._use_locking).op,
            tf.scatter_update(v, rows, new_v, self._use_locking).op,
            tf.scatter_sub(var, rows, step, self._use_locking).op,
        )
