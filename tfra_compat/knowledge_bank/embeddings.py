"""Reading and writing rows, and the gradient that trains them."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.explicit import as_written
from tfra_compat.knowledge_bank import operations
from tfra_compat.knowledge_bank.bank import Bank, open_bank
from tfra_compat.knowledge_bank.config import Config
from tfra_compat.knowledge_bank.inputs import rows_of, tensor_of

_ANCHOR = ("tfra_compat", "knowledge bank anchor")


@as_written
def dynamic_embedding_lookup(
    keys: Any,
    config: Config,
    var_name: str,
    service_address: str = "",
    skip_gradient_update: bool = False,
    timeout_ms: int = -1,
) -> tf.Tensor:
    """The rows of string keys of rank 1 or 2. The key "" is padding, and reads zeros.

    The bank trains the rows itself whenever their gradient is computed, unless
    `skip_gradient_update` is set.
    """
    bank = open_bank(config, var_name, service_address, timeout_ms)
    keys = tensor_of("keys", keys, tf.string, (1, 2))
    return _read(bank, keys) if skip_gradient_update else read_and_train(bank, keys)


@as_written
def dynamic_embedding_update(
    keys: Any,
    values: Any,
    config: Config,
    var_name: str,
    service_address: str = "",
    timeout_ms: int = -1,
) -> tf.Tensor:
    """Sets rows, and returns them as stored.

    `values` has shape `keys.shape + [dim]`. The keys may also end in an axis of size 1, and a
    single key may come with a single row. The key "" is ignored, and of equal keys the last counts.
    """
    bank = open_bank(config, var_name, service_address, timeout_ms)
    keys = tensor_of("keys", keys, tf.string, (0, 1, 2, 3))
    values = tf.stop_gradient(rows_of("values", values, config.dim, (1, 2, 3)))
    given = f"keys of shape {keys.shape} and values of shape {values.shape}"
    if keys.shape.rank is None or values.shape.rank is None:
        raise ValueError(f"An update needs known ranks, but has {given}. Use tf.ensure_shape.")
    if keys.shape.rank == values.shape.rank == 1:
        values = values[None]
    elif keys.shape.rank == values.shape.rank and keys.shape[-1:].is_compatible_with([1]):
        keys = tf.squeeze(keys, -1)
    if not keys.shape.is_compatible_with(values.shape[:-1]):
        raise ValueError(f"An update needs one row for each key, but has {given}.")
    (rows,) = bank.run(operations.write, keys, values)
    rows.set_shape(keys.shape.concatenate([config.dim]))
    return rows


class DynamicEmbeddingNeighborCache:
    """The state of graph neighbours, in the bank named `key_feature_name`."""

    def __init__(
        self, key_feature_name: str, config: Config, service_address: str = "", timeout_ms: int = -1
    ) -> None:
        open_bank(config, key_feature_name, service_address, timeout_ms)
        self._bank = (config, key_feature_name, service_address)
        self._timeout_ms = timeout_ms

    def lookup(self, neighbor_ids: Any) -> tf.Tensor:
        """The cached state. No gradient reaches it."""
        return dynamic_embedding_lookup(neighbor_ids, *self._bank, True, self._timeout_ms)

    def update(self, neighbor_ids: Any, neighbor_state: Any) -> tf.Tensor:
        return dynamic_embedding_update(neighbor_ids, neighbor_state, *self._bank, self._timeout_ms)


def read_and_train(bank: Bank, keys: tf.Tensor) -> tf.Tensor:
    rows = _read(bank, keys)

    @tf.custom_gradient
    def watched(anchor: tf.Tensor) -> Any:
        def apply(gradient: Any) -> tf.Tensor:
            # In a graph, a gradient need not depend on the rows, and so could overtake the read.
            # The gradient of a loop or a branch is a function, which Identity brings them into.
            with tf.control_dependencies([] if tf.executing_eagerly() else [tf.identity(rows)]):
                (zero,) = bank.run(operations.learn, keys, tf.convert_to_tensor(gradient))
            return tf.reshape(zero, [])

        return tf.identity(rows), apply

    return watched(tf.convert_to_tensor(_anchor()))


def _read(bank: Bank, keys: tf.Tensor) -> tf.Tensor:
    (rows,) = bank.run(operations.read, keys)
    rows.set_shape(keys.shape.concatenate([bank.config.dim]))
    return tf.stop_gradient(rows)


def _anchor() -> tf.Variable:
    """TensorFlow computes a gradient only on its way to a variable. This one always gets zero."""
    with tf.init_scope(), tf.name_scope(None):
        if tf.executing_eagerly():
            return _eager_anchor()
        anchors = tf.get_collection_ref(_ANCHOR)
        if not anchors:
            anchors.append(_new_anchor())
        return anchors[0]


def _new_anchor() -> tf.Variable:
    return tf.Variable(0.0, name="knowledge_bank_anchor", use_resource=True)


_eager_anchor = functools.cache(_new_anchor)
