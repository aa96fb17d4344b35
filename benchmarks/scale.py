"""Grows one table to 100M rows, and prints the step time and the bytes per row on the way."""

from __future__ import annotations

import argparse
import resource
import statistics
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from benchmarks.contenders import Swapped

_DIMENSION, _BATCH_SIZE, _TIMED_STEPS = 4, 65_536, 30
# Odd, so that consecutive numbers give distinct, scattered keys.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


def _keys(numbers: np.ndarray) -> np.ndarray:
    return (numbers.astype(np.uint64) * _SCATTER).astype(np.int64) & (2**63 - 1)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**6, 10**7, 10**8])
    contender, random = Swapped(), np.random.default_rng(0)
    with tf.Graph().as_default() as graph, tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None])
        loss = tf.nn.l2_loss(contender.embed("table", (10**6, _DIMENSION), ids))
        train = tf.train.AdagradOptimizer(0.05).minimize(loss)
        size = tfra_compat.table(tf.trainable_variables()[0]).size()
        contender.check(graph)
        session.run(tf.global_variables_initializer())

        def milliseconds(numbers: np.ndarray) -> float:
            feed, start = {ids: _keys(numbers)}, time.perf_counter()
            session.run(train, feed)
            return 1000 * (time.perf_counter() - start)

        milliseconds(np.zeros(_BATCH_SIZE, np.int64))
        idle, rows = _resident_bytes(), 0
        print(f"\nDimension {_DIMENSION} under Adagrad ({8 * _DIMENSION} bytes of floats a row)")
        print(
            f"  {'rows':>12}{'ms per step':>13}{'growing':>10}{'its slowest':>13}{'bytes/row':>11}"
        )
        for target in sorted(parser.parse_args().rows):
            starts = range(rows, target, _BATCH_SIZE)
            growing = [milliseconds(np.arange(at, min(at + _BATCH_SIZE, target))) for at in starts]
            rows = session.run(size)
            steps = [
                milliseconds(random.integers(rows, size=_BATCH_SIZE)) for _ in range(_TIMED_STEPS)
            ]
            print(
                f"  {rows:>12,}{statistics.median(steps):>13.1f}{statistics.mean(growing):>10.1f}"
                f"{max(growing):>13.1f}{(_resident_bytes() - idle) / rows:>11.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
