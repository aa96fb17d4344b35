"""`tf.contrib.feature_column`: the sequence columns, and the layer that takes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column, feature_column_v2
from tensorflow.python.feature_column.sequence_feature_column import (
    SequenceNumericColumn,
    sequence_categorical_column_with_hash_bucket,
    sequence_categorical_column_with_identity,
    sequence_categorical_column_with_vocabulary_file,
    sequence_categorical_column_with_vocabulary_list,
)

__all__ = [
    "sequence_categorical_column_with_hash_bucket",
    "sequence_categorical_column_with_identity",
    "sequence_categorical_column_with_vocabulary_file",
    "sequence_categorical_column_with_vocabulary_list",
    "sequence_input_layer",
    "sequence_numeric_column",
]


def sequence_input_layer(
    features: Mapping[str, Any],
    feature_columns: Any,
    weight_collections: list[str] | None = None,
    trainable: bool = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The columns side by side in the order of their names, and the length of each sequence."""
    columns = feature_column._normalize_feature_columns(feature_columns)
    for column in columns:
        if not isinstance(column, feature_column._SequenceDenseColumn):
            raise ValueError(
                f"{column.name} is not a dense sequence column; wrap a sequence_categorical_column "
                "in embedding_column or indicator_column"
            )
    inputs = feature_column._LazyBuilder(features)
    blocks, lengths = [], []
    with tf.variable_scope(None, "sequence_input_layer", list(features.values())):
        for column in sorted(columns, key=lambda each: each.name):
            with tf.variable_scope(None, column._var_scope_name):
                block, length = column._get_sequence_dense_tensor(
                    inputs, weight_collections=weight_collections, trainable=trainable
                )
                size, width = tf.shape(block), column._variable_shape.num_elements()
                blocks.append(tf.reshape(block, [size[0], size[1], width]))
                lengths.append(length)
        message = "the columns of a sequence_input_layer have sequences of different lengths"
        checks = [tf.assert_equal(lengths[0], other, message=message) for other in lengths[1:]]
        with tf.control_dependencies(checks):
            length = tf.identity(lengths[0])
        return tf.concat(blocks, -1), length


def sequence_numeric_column(
    key: str,
    shape: Any = (1,),
    default_value: float = 0.0,
    dtype: tf.DType = tf.float32,
    normalizer_fn: Callable[[Any], Any] | None = None,
) -> Any:
    return _Numeric(
        *tf.feature_column.sequence_numeric_column(key, shape, default_value, dtype, normalizer_fn)
    )


class _Numeric(SequenceNumericColumn, feature_column._SequenceDenseColumn):
    """TensorFlow's column, with the methods that TF1's layers and parsers call."""

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return self.parse_example_spec

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return self.variable_shape

    def _transform_feature(self, inputs: Any) -> Any:
        return self.transform_feature(self._cache(inputs), None)

    def _get_sequence_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> Any:
        return self.get_sequence_dense_tensor(self._cache(inputs), None)

    def _cache(self, inputs: Any) -> Any:
        return feature_column_v2.FeatureTransformationCache({self.key: inputs.get(self.key)})
