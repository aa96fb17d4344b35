"""A head for examples that each have any number of labels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned import head as v1_heads
from tensorflow_estimator.python.estimator.canned.metric_keys import MetricKeys

from tfra_compat.tf1.contrib.heads import training
from tfra_compat.tf1.contrib.heads.canned import MEAN


def multi_label_head(
    n_classes: int,
    weight_column: Any = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = MEAN,
    loss_fn: Callable[..., Any] | None = None,
    classes_for_class_based_metrics: Sequence[int | str] | None = None,
    name: str | None = None,
) -> Any:
    """An example's loss is the sigmoid cross-entropy, averaged over the classes."""
    if loss_reduction not in set(tf.losses.Reduction.all()) - {tf.losses.Reduction.NONE}:
        raise ValueError(f"loss_reduction={loss_reduction!r} does not reduce a loss to a scalar")
    v2_head = tf.estimator.MultiLabelHead(
        n_classes,
        weight_column,
        thresholds,
        label_vocabulary,
        loss_fn=loss_fn,
        classes_for_class_based_metrics=classes_for_class_based_metrics,
        name=name,
    )
    return _MultiLabelHead(v2_head, loss_reduction)


class _MultiLabelHead(v1_heads._Head):
    """Takes labels and per-example losses from the TF2 head, and does the rest the TF1 way."""

    def __init__(self, v2_head: Any, loss_reduction: str) -> None:
        self._v2 = v2_head
        self._loss_reduction = loss_reduction

    @property
    def name(self) -> str | None:
        return self._v2.name

    @property
    def logits_dimension(self) -> int:
        return self._v2.logits_dimension

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = tf.convert_to_tensor(logits)
        labels = self._v2._processed_labels(logits, labels)
        losses, weights = self._v2._unweighted_loss_and_weights(logits, labels, features)
        loss = tf.losses.compute_weighted_loss(losses, weights, reduction=self._loss_reduction)
        return v1_heads.LossSpec(loss, losses, weights, labels)

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Callable[..., Any] | None = None,
        regularization_losses: Sequence[tf.Tensor] | None = None,
    ) -> tf.estimator.EstimatorSpec:
        predictions = self._v2.predictions(logits, ["logits", "probabilities"])
        if mode == tf.estimator.ModeKeys.PREDICT:
            outputs = self._v2.create_estimator_spec(features, mode, logits).export_outputs
            outputs["predict"] = tf.estimator.export.PredictOutput(predictions)
            return tf.estimator.EstimatorSpec(mode, predictions, export_outputs=outputs)

        parts = self.create_loss(features, mode, logits, labels)
        penalty = tf.add_n(regularization_losses) if regularization_losses else None
        loss = parts.training_loss if penalty is None else parts.training_loss + penalty
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = self._metrics(parts, predictions["probabilities"], penalty)
            return tf.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)

        train_op = v1_heads._append_update_ops(training.train_op(loss, optimizer, train_op_fn))
        self._summarize(parts, loss, penalty)
        return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op)

    def _summarize(self, parts: Any, loss: tf.Tensor, penalty: tf.Tensor | None) -> None:
        scalars = {MetricKeys.LOSS: loss}
        if self._loss_reduction == tf.losses.Reduction.SUM:
            total_weight = tf.reduce_sum(parts.weights * tf.ones_like(parts.unreduced_loss))
            scalars[MetricKeys.LOSS_MEAN] = parts.training_loss / total_weight
        if penalty is not None:
            scalars[MetricKeys.LOSS_REGULARIZATION] = penalty
        with tf.name_scope(""):
            for key, value in scalars.items():
                tf.summary.scalar(self._v2._summary_key(key), value)

    def _metrics(self, parts: Any, scores: tf.Tensor, penalty: tf.Tensor | None) -> dict[str, Any]:
        labels, weights = parts.processed_labels, parts.weights
        metrics = {
            MetricKeys.LOSS_MEAN: tf.metrics.mean(parts.unreduced_loss, weights),
            MetricKeys.AUC: tf.metrics.auc(labels, scores, weights),
            MetricKeys.AUC_PR: tf.metrics.auc(labels, scores, weights, curve="PR"),
        }
        if penalty is not None:
            metrics[MetricKeys.LOSS_REGULARIZATION] = tf.metrics.mean(penalty)
        for threshold in self._v2._thresholds:
            for key, metric in [
                (MetricKeys.ACCURACY_AT_THRESHOLD, v1_heads._accuracy_at_threshold),
                (MetricKeys.PRECISION_AT_THRESHOLD, v1_heads._precision_at_threshold),
                (MetricKeys.RECALL_AT_THRESHOLD, v1_heads._recall_at_threshold),
            ]:
                metrics[key % threshold] = metric(labels, scores, weights, threshold)
        metrics = {self._v2._summary_key(key): value for key, value in metrics.items()}

        for position, index in enumerate(self._v2._classes_for_class_based_metrics or ()):
            truth, score = labels[..., index : index + 1], scores[..., index : index + 1]
            metrics[self._v2._prob_keys[position]] = v1_heads._predictions_mean(score, weights)
            metrics[self._v2._auc_keys[position]] = v1_heads._auc(truth, score, weights)
            metrics[self._v2._auc_pr_keys[position]] = v1_heads._auc(truth, score, weights, "PR")
        return metrics
