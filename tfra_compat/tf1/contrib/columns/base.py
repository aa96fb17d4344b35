"""What all contrib columns share."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column as core


class Inputs(core._LazyBuilder):
    """`get(name)` gives a feature, with rank 2 or more. `get(column)` transforms it, once."""


class IdsAndWeights(NamedTuple):
    id_tensor: tf.SparseTensor
    weight_tensor: tf.SparseTensor | None


class Column(core._FeatureColumn):
    @property
    @abc.abstractmethod
    def sort_key(self) -> tuple[Any, ...]:
        """The column's place in a layer, and so its rows in the next layer's kernel.

        TensorFlow 1.15 on Python 3 sorted by the columns' text: by kind, then field by field,
        with numbers compared as strings. Old checkpoints depend on that order.
        """

    @property
    def config(self) -> dict[str, Any]:
        """The spec for `tf.parse_example`."""
        return self._parse_example_spec

    def restore(self, variable: Any) -> None:
        """Makes `variable` start from the column's checkpoint, if it names one."""
        path = getattr(self, "ckpt_to_load_from", None)
        if path is not None:
            parts = partitions(variable)
            target = parts if len(parts) > 1 else parts[0]
            tf.train.init_from_checkpoint(path, {self.tensor_name_in_ckpt: target})


class IdColumn(Column, core._CategoricalColumn):
    """A column of sparse ids below `length`. A linear model merges their rows by `combiner`."""

    @property
    def length(self) -> int:
        return self._num_buckets

    def _get_sparse_tensors(
        self, inputs: Inputs, weight_collections: Any = None, trainable: Any = None
    ) -> IdsAndWeights:
        return IdsAndWeights(inputs.get(self), None)


class DenseColumn(Column, core._DenseColumn):
    """A column that a neural network can take."""

    def _get_dense_tensor(
        self, inputs: Inputs, weight_collections: Any = None, trainable: Any = None
    ) -> tf.Tensor:
        return inputs.get(self)


def partitions(variable: Any) -> list[tf.Variable]:
    return [variable] if isinstance(variable, tf.Variable) else list(variable)


def as_matrix(tensor: Any) -> Any:
    """Merges all dimensions after the first, of a dense or a sparse tensor."""
    if tensor.shape.rank == 2:
        return tensor
    if isinstance(tensor, tf.SparseTensor):
        shape = tensor.dense_shape
        return tf.sparse.reshape(tensor, tf.stack([shape[0], tf.reduce_prod(shape[1:])]))
    width = tensor.shape[1:].num_elements()
    return tf.reshape(tensor, [tf.shape(tensor)[0], -1 if width is None else width])
