"""One head made of several, for models with several objectives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned import head as v1_heads

from tfra_compat.tf1.contrib.heads import training


def multi_head(heads: Sequence[Any], head_weights: Sequence[float] | None = None) -> Any:
    """Its loss is the weighted sum of those of `heads`. Labels are keyed by their names."""
    return _MultiHead(heads, head_weights)


class _MultiHead(v1_heads._Head):
    def __init__(self, heads: Sequence[Any], weights: Sequence[float] | None) -> None:
        # It checks the arguments, splits logits and merges signatures for heads of either kind.
        self._v2 = tf.estimator.MultiHead(heads, weights)
        self._heads = {head.name: head for head in heads}
        if len(self._heads) != len(heads):
            raise ValueError(f"heads need distinct names; got {[head.name for head in heads]}")
        self._weights = dict(zip(self._heads, weights or [1.0] * len(heads)))

    @property
    def name(self) -> str:
        return self._v2.name

    @property
    def logits_dimension(self) -> int:
        return self._v2.logits_dimension

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = self._v2._check_logits_and_labels(logits, labels)
        parts = {
            name: head.create_loss(features, mode, logits[name], labels[name])
            for name, head in self._heads.items()
        }
        return v1_heads.LossSpec(
            training_loss=self._sum({name: part.training_loss for name, part in parts.items()}),
            unreduced_loss=self._scale({name: part.unreduced_loss for name, part in parts.items()}),
            weights=self._scale({name: part.weights for name, part in parts.items()}),
            processed_labels={name: part.processed_labels for name, part in parts.items()},
        )

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Callable[..., Any] | None = None,
    ) -> tf.estimator.EstimatorSpec:
        logits = self._v2._check_logits_and_labels(logits, labels)
        specs = {
            name: head.create_estimator_spec(
                features,
                mode,
                logits[name],
                labels[name] if labels else None,
                train_op_fn=lambda _: tf.no_op(),
            )
            for name, head in self._heads.items()
        }
        predictions = {
            (name, key): value
            for name, spec in specs.items()
            for key, value in spec.predictions.items()
        }
        if mode == tf.estimator.ModeKeys.PREDICT:
            outputs = self._v2._merge_predict_export_outputs(list(specs.values()))
            return tf.estimator.EstimatorSpec(mode, predictions, export_outputs=outputs)

        loss = self._sum({name: spec.loss for name, spec in specs.items()})
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = {}
            for name, spec in specs.items():
                metrics[f"loss/{name}"] = tf.metrics.mean(spec.loss)
                metrics.update(spec.eval_metric_ops)
            return tf.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)

        # As in TensorFlow 1.15, and unlike a single head, this does not run UPDATE_OPS.
        train_op = training.train_op(loss, optimizer, train_op_fn)
        with tf.name_scope(""):
            tf.summary.scalar("loss", loss)
        return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op)

    def _scale(self, values: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        return {name: tf.multiply(value, self._weights[name]) for name, value in values.items()}

    def _sum(self, losses: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.add_n(list(self._scale(losses).values()))
