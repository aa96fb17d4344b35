"""Times a script that adds an op before each run, on stock TensorFlow and under the swap.

Both Sessions are open at once and take turns, so that a machine whose speed drifts favours neither.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat

_FIELDS, _ROWS, _DIMENSION, _BATCH_SIZE = 26, 1000, 16, 256


def _script(has_tables: bool, is_swapped: bool) -> Callable[[], float]:
    """Gives a function that adds an op and runs it, and returns the seconds that this took."""
    with tf.Graph().as_default() as graph:
        ids = tf.placeholder(tf.int64, [_BATCH_SIZE, _FIELDS])
        fields = [
            tf.nn.embedding_lookup(tf.get_variable(f"table_{i}", [_ROWS, _DIMENSION]), each)
            if has_tables
            else tf.layers.dense(tf.cast(each[:, None], tf.float32), _DIMENSION)
            for i, each in enumerate(tf.unstack(ids, axis=1))
        ]
        logits = tf.layers.dense(tf.layers.dense(tf.concat(fields, 1), 64, tf.nn.relu), 2)
        tf.train.AdagradOptimizer(0.05).minimize(tf.nn.l2_loss(logits))
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        swapped = sum(each.dynamic for each in tfra_compat.explain())
    if swapped != _FIELDS * (has_tables and is_swapped):
        raise RuntimeError(f"{swapped} tables were swapped")
    feeds = {ids: np.random.default_rng(0).integers(_ROWS, size=ids.shape)}

    def add_and_run() -> float:
        start = time.perf_counter()
        with graph.as_default():
            session.run(tf.argmax(logits, 1), feeds)
        return time.perf_counter() - start

    return add_and_run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growing_graph", description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    runs = parser.parse_args().runs
    for has_tables in (True, False):
        tfra_compat.uninstall()
        stock = _script(has_tables, is_swapped=False)
        tfra_compat.install()
        swapped = _script(has_tables, is_swapped=True)
        pairs = []
        for _ in range(runs):
            tfra_compat.uninstall()
            first = stock()
            tfra_compat.install()
            pairs.append((first, swapped()))
        low, ratio, high = statistics.quantiles(ours / theirs for theirs, ours in pairs)
        theirs, ours = (1000 * statistics.median(each) for each in zip(*pairs))
        print(
            f"{'with' if has_tables else 'without'} tables: stock {theirs:.1f} ms, swapped "
            f"{ours:.1f} ms, {ratio:.2f} times as long (quartiles {low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    main()
