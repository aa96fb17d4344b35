"""Checks that a table far larger than memory trains, and what a migrated table takes."""

from __future__ import annotations

import argparse
import resource
import sys
import tempfile
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks import migrated_memory
from benchmarks.contenders import Swapped

_ROWS = 2_000_000_000
_STEPS, _BATCH_SIZE = 100, 1024
_LIMIT_BYTES = 1.2e9


def _input_fn() -> Any:
    ids = np.random.default_rng(0).integers(_ROWS, size=(_STEPS, _BATCH_SIZE))
    return tf.data.Dataset.from_tensor_slices(ids)


def _model_fn(features: Any, mode: str, params: dict[str, Any]) -> Any:
    table = tf.get_variable(
        "table", [_ROWS, params["dimension"]], partitioner=tf.min_max_variable_partitioner(4)
    )
    loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup(table, features) - 1)) / _BATCH_SIZE
    optimizer = tf.train.AdagradOptimizer(10.0)
    if params["l2"]:
        loss += 1e-6 * tf.nn.l2_loss(table)
        optimizer = tf.train.AdamOptimizer(0.01)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    # Left static, the table would take all the machine's memory before it failed.
    params["contender"].check(tf.get_default_graph())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def _check_huge_table(l2: bool) -> None:
    dimension = 16 if l2 else 64
    params = {"contender": Swapped(), "dimension": dimension, "l2": l2}
    losses = []
    with tempfile.TemporaryDirectory(prefix="tfra-compat-memory-") as model_dir:
        for _ in range(2):
            estimator = tf.estimator.Estimator(_model_fn, model_dir, params=params)
            losses.append(estimator.train(_input_fn).evaluate(_input_fn)["loss"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"\nA table declared {_ROWS:,} x {dimension} ({_ROWS * dimension * 4 / 1e9:.0f} GB if "
        f"static), trained on {_STEPS * _BATCH_SIZE:,} ids\n"
        f"  loss after training and saving  {losses[0]:.2f}\n"
        f"  loss after resuming             {losses[1]:.2f}\n"
        f"  peak resident memory            {peak / 1e9:.2f} GB"
    )
    # A run that started afresh would repeat the first loss.
    if not losses[1] < 0.95 * losses[0]:
        sys.exit("error: the second run did not go on from the first one's rows")
    if peak > _LIMIT_BYTES:
        sys.exit(f"error: that is more than {_LIMIT_BYTES / 1e9} GB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--l2", action="store_true", help="16 columns, an L2 penalty and Adam")
    l2 = parser.parse_args().l2
    _check_huge_table(l2)
    if not l2:
        migrated_memory.main()


if __name__ == "__main__":
    main()
