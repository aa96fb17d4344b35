"""The heads of `tf.contrib.estimator`, on Estimator's TF1 heads.

`tf.estimator.BinaryClassHead` and its kin will not do: they refuse `tf.train` optimizers, skip
the UPDATE_OPS collection and compute some metrics differently.
"""

from tfra_compat.tf1.contrib.heads.canned import (
    binary_classification_head,
    logistic_regression_head,
    multi_class_head,
    poisson_regression_head,
    regression_head,
)
from tfra_compat.tf1.contrib.heads.multi import multi_head
from tfra_compat.tf1.contrib.heads.multi_label import multi_label_head

__all__ = [
    "binary_classification_head",
    "logistic_regression_head",
    "multi_class_head",
    "multi_head",
    "multi_label_head",
    "poisson_regression_head",
    "regression_head",
]
