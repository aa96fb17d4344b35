"""`tf.contrib.opt.NadamOptimizer`."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

__all__ = ["NadamOptimizer"]


class NadamOptimizer(tf.train.AdamOptimizer):
    """Adam with Nesterov momentum. A sparse step decays all moments, but moves only its rows."""

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        return tf.raw_ops.ApplyAdam(var=var, m=m, v=v, **self._dense_arguments(grad)).op

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        m, v = self.get_slot(var, "m").handle, self.get_slot(var, "v").handle
        return tf.raw_ops.ResourceApplyAdam(var=var.handle, m=m, v=v, **self._dense_arguments(grad))

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        return self._resource_apply_sparse(grad.values, var, grad.indices)

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor
    ) -> tf.Operation:
        scalars = self._scalars(grad.dtype)
        beta1, beta2 = scalars["beta1"], scalars["beta2"]
        fresh = grad * (1 - beta1)
        m = self._blend(self.get_slot(var, "m"), beta1, indices, fresh)
        v = self._blend(self.get_slot(var, "v"), beta2, indices, grad * grad * (1 - beta2))
        rate = scalars["lr"] * tf.sqrt(1 - scalars["beta2_power"]) / (1 - scalars["beta1_power"])
        step = rate * (fresh + beta1 * m) / (tf.sqrt(v) + scalars["epsilon"])
        return tf.scatter_sub(var, indices, step, self._use_locking).op

    def _blend(
        self, moment: tf.Variable, decay: tf.Tensor, rows: tf.Tensor, addend: tf.Tensor
    ) -> tf.Tensor:
        """Decays the whole moment, adds to some rows, and gives those rows."""
        with tf.control_dependencies(
            [tf.assign(moment, moment * decay, use_locking=self._use_locking).op]
        ):
            blended = tf.gather(moment, rows) + addend
        with tf.control_dependencies(
            [tf.scatter_update(moment, rows, blended, self._use_locking).op]
        ):
            return tf.identity(blended)

    def _dense_arguments(self, grad: tf.Tensor) -> dict[str, Any]:
        flags = {"use_locking": self._use_locking, "use_nesterov": True}
        return {"grad": grad, **self._scalars(grad.dtype), **flags}

    def _scalars(self, dtype: tf.DType) -> dict[str, tf.Tensor]:
        names = "lr", "beta1", "beta2", "epsilon", "beta1_power", "beta2_power"
        values = self._lr_t, self._beta1_t, self._beta2_t, self._epsilon_t
        return {
            name: tf.cast(value, dtype.base_dtype)
            for name, value in zip(names, (*values, *self._get_beta_accumulators()))
        }
