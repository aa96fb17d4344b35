"""The functions of `tf.contrib.estimator` that extend an optimizer or an Estimator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.tf1.contrib.wrapper import OptimizerWrapper

__all__ = ["clip_gradients_by_norm", "forward_features"]


def clip_gradients_by_norm(optimizer: tf.train.Optimizer, clip_norm: Any) -> tf.train.Optimizer:
    """An optimizer that first scales all gradients so that their joint norm is within the limit."""
    return _Clipping(optimizer, clip_norm)


class _Clipping(OptimizerWrapper):
    def __init__(self, optimizer: tf.train.Optimizer, limit: Any) -> None:
        super().__init__(optimizer, f"ClipByNorm{optimizer.get_name()}")
        self._limit = limit

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        grads, variables = zip(*grads_and_vars)
        clipped, _ = tf.clip_by_global_norm(grads, self._limit)
        return self._optimizer.apply_gradients(list(zip(clipped, variables)), global_step, name)


def forward_features(
    estimator: tf.estimator.Estimator,
    keys: str | Sequence[str] | None = None,
    sparse_default_values: Mapping[str, Any] | None = None,
) -> tf.estimator.Estimator:
    """An Estimator whose predictions also hold these features, or all of them."""
    chosen = [keys] if isinstance(keys, str) else keys

    def dense(features: Mapping[str, Any], key: str) -> tf.Tensor:
        if key not in features:
            raise ValueError(f"cannot forward {key!r}: the features are {sorted(features)}")
        value = tf.convert_to_tensor_or_sparse_tensor(features[key])
        if not isinstance(value, tf.SparseTensor):
            return value
        if not sparse_default_values or key not in sparse_default_values:
            raise ValueError(f"{key!r} is sparse, so it needs an entry in sparse_default_values")
        return tf.sparse.to_dense(value, sparse_default_values[key])

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> tf.estimator.EstimatorSpec:
        spec = estimator.model_fn(features, labels, mode, config)
        if spec.predictions is None:
            return spec
        if not isinstance(spec.predictions, dict):
            raise ValueError("forward_features needs predictions that are a dictionary")
        added = {key: dense(features, key) for key in (features if chosen is None else chosen)}
        if taken := sorted(added.keys() & spec.predictions.keys()):
            raise ValueError(f"cannot forward {taken}: the predictions have those names")
        for signature in ("predict", "serving_default"):
            output = (spec.export_outputs or {}).get(signature)
            if isinstance(output, tf.estimator.export.PredictOutput):
                output.outputs.update(added)
        return spec._replace(predictions={**spec.predictions, **added})

    return tf.estimator.Estimator(model_fn, estimator.model_dir, estimator.config)
