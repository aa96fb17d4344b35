"""What the ranks of a Horovod job exchange."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v2 as tf


def module(needed_by: str) -> Any:
    try:
        return importlib.import_module("horovod.tensorflow")
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs Horovod, which does not import: {error}. "
            "Install tfra-compat[horovod]"
        ) from error


def with_several_ranks() -> Any:
    """Horovod, if this process is one of several ranks that it has started. Otherwise None."""
    hvd = sys.modules.get("horovod.tensorflow")
    return hvd if hvd and hvd.is_initialized() and hvd.size() > 1 else None


def sum_over_ranks(gradient: Any) -> Any:
    hvd = module("synchronous=True")
    if hvd.size() == 1:
        return gradient
    return hvd.allreduce(tf.convert_to_tensor(gradient), op=hvd.Sum)


def ask_owners(
    keys: tf.Tensor, owners: tf.Tensor, look_up: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """The rows of a vector of keys, each from the `look_up` of the rank that owns it."""
    hvd = module("HvdAllToAllEmbedding")
    # Horovod pairs ops by name. The slash leaves the layer's scope, which may differ by rank.
    with tf.name_scope("all_to_all/"):
        owners = tf.cast(owners, tf.int32)
        # Fails for an owner that is no rank.
        by_rank = tf.dynamic_partition(tf.range(tf.size(keys)), owners, hvd.size())
        order = tf.concat(by_rank, 0)
        counts = tf.stack([tf.size(positions) for positions in by_rank])
        asked, asked_counts = hvd.alltoall(tf.gather(keys, order), splits=counts)
        rows, _ = hvd.alltoall(look_up(asked), splits=asked_counts)
        return tf.scatter_nd(order[:, None], rows, tf.shape(rows))
