"""What is timed. To add a workload, write its model and its batches and list it in WORKLOADS.

Models import TensorFlow when they are built, so that the driver can read this file without it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]
# embed(table name, (rows, dimension), ids) makes a table in the contender's way, and looks it up.
Embed = Callable[[str, tuple[int, int], Any], Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`loss(embed, inputs)` builds the model on one placeholder for each key of a batch."""

    description: str
    batches: Callable[[np.random.Generator], list[Batch]]
    loss: Callable[[Embed, dict[str, Any]], Any]


_BIG_SHAPE = (10_000_000, 32)


def _big_batches(random: np.random.Generator) -> list[Batch]:
    return [{"ids": random.integers(_BIG_SHAPE[0], size=65_536)} for _ in range(30)]


def _big_loss(embed: Embed, inputs: dict[str, Any]) -> Any:
    import tensorflow.compat.v1 as tf

    return tf.reduce_sum(tf.square(embed("table", _BIG_SHAPE, inputs["ids"])))


_CTR_SHAPE = (1_000_000, 16)
_CTR_TABLES = 26
_CTR_BATCH_SIZE = 1024


def _ctr_batches(random: np.random.Generator) -> list[Batch]:
    rows = _CTR_SHAPE[0]
    # Popular ids are not neighbours in real data, so they must not share cache lines here.
    row_of_rank = random.permutation(rows)
    batches = row_of_rank[random.zipf(1.1, size=(100, _CTR_TABLES, _CTR_BATCH_SIZE)) % rows]
    # The label follows from an id, so that a trial can tell whether the tables learn.
    return [{"ids": ids, "labels": (ids[0, :, None] % 2).astype(np.float32)} for ids in batches]


def _ctr_loss(embed: Embed, inputs: dict[str, Any]) -> Any:
    import tensorflow.compat.v1 as tf

    fields = enumerate(tf.unstack(inputs["ids"]))
    features = tf.concat([embed(f"table_{i}", _CTR_SHAPE, ids) for i, ids in fields], axis=1)
    hidden = tf.layers.dense(features, 64, tf.nn.relu)
    return tf.losses.sigmoid_cross_entropy(inputs["labels"], tf.layers.dense(hidden, 1))


WORKLOADS = {
    "big": Workload(
        "one table of 10M x 32, batches of 65,536 uniform ids", _big_batches, _big_loss
    ),
    "ctr": Workload(
        "26 tables of 1M x 16, batches of 1,024 Zipf ids, one hidden layer of 64",
        _ctr_batches,
        _ctr_loss,
    ),
}
