"""Measures the AUC that each `--merge` rule keeps when a collision-free model is rolled back.

A model of generated clicks trains on stock TensorFlow. Then a third of its users and items are
replaced, and it trains on for a short or a long time: once on stock, and once swapped. Each rule
converts the swapped checkpoint, and stock TensorFlow evaluates the result on fresh clicks.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from benchmarks.contenders import CollisionFree, Static
from tfra_compat.checkpoints import Checkpoint, to_static

_OPTIMIZERS = {
    "Adagrad": lambda: tf.train.AdagradOptimizer(0.1),
    "Adam": lambda: tf.train.AdamOptimizer(0.01),
    "FTRL": lambda: tf.train.FtrlOptimizer(0.1),
    "SGD": lambda: tf.train.GradientDescentOptimizer(0.004),
}
# How many values there are at a time, and their buckets.
_FEATURES = {"user": (10_000, 2_000), "item": (3_000, 1_000)}
_BATCH, _HELD_OUT = 512, 100_000
_STEPS_BEFORE, _SHORT, _LONG = 400, 100, 800
_STEPS_AFTER = 50
_RULES = ("weighted", "mean", "drop")


class Clicks:
    """Each value has a bias and four factors. Popularity follows Zipf's law."""

    def __init__(self, seed: int) -> None:
        self._random = random = np.random.default_rng(seed)
        sizes = [count for count, _ in _FEATURES.values()]
        self._traits = [random.normal(0, 0.7, (2 * count, 5)) for count in sizes]
        self._active = [np.arange(count) for count in sizes]
        self._shares = [np.cumsum(1 / (np.arange(count) + 10)) for count in sizes]

    def replace_a_third(self) -> None:
        for active in self._active:
            active[self._random.random(len(active)) < 1 / 3] += len(active)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """A user and an item in each row, and whether there was a click."""
        ids = [
            active[shares.searchsorted(self._random.random(count) * shares[-1])]
            for active, shares in zip(self._active, self._shares)
        ]
        user, item = (traits[each] for traits, each in zip(self._traits, ids))
        logits = user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return np.stack(ids, 1), (self._random.logistic(size=count) < logits).astype(np.float32)


class Model:
    def __init__(self, contender: Static, optimizer: str, seed: int) -> None:
        with tf.Graph().as_default() as graph:
            tf.set_random_seed(seed)
            self._ids = tf.placeholder(tf.int64, [None, 2])
            self._labels = tf.placeholder(tf.float32, [None])
            texts = tf.unstack(tf.as_string(self._ids), axis=1)
            user, item = (
                contender.embed(name, (rows, 8), tf.strings.to_hash_bucket_fast(text, rows))
                for (name, (_, rows)), text in zip(_FEATURES.items(), texts)
            )
            hidden = tf.tanh(tf.concat([user, item], 1) @ tf.get_variable("hidden", [16, 16]))
            self._logits = tf.reduce_sum(hidden * tf.get_variable("output", [16]), 1)
            self._logits += tf.reduce_sum(user * item, 1)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(
                labels=self._labels, logits=self._logits
            )
            self._step = _OPTIMIZERS[optimizer]().minimize(tf.reduce_sum(losses))
            self._saver, initialize = (
                tf.train.Saver(max_to_keep=0),
                tf.global_variables_initializer(),
            )
        contender.check(graph)
        # The model is too small to repay threads.
        config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
        self._session = tf.Session(graph=graph, config=config)
        self._session.run(initialize)

    def train(self, ids: np.ndarray, labels: np.ndarray) -> Model:
        for start in range(0, len(ids), _BATCH):
            batch = slice(start, start + _BATCH)
            self._session.run(self._step, {self._ids: ids[batch], self._labels: labels[batch]})
        return self

    def auc(self, ids: np.ndarray, labels: np.ndarray) -> float:
        ranks = self._session.run(self._logits, {self._ids: ids}).argsort().argsort()
        clicks = int(labels.sum())
        return float((ranks[labels > 0].mean() - (clicks - 1) / 2) / (len(labels) - clicks))

    def save(self, folder: str) -> str:
        os.mkdir(folder)
        with self._session.graph.as_default():
            return self._saver.save(self._session, f"{folder}/model", write_meta_graph=False)

    def restore(self, prefix: str) -> Model:
        with self._session.graph.as_default():
            self._saver.restore(self._session, prefix)
        return self


@contextlib.contextmanager
def _swapped() -> Iterator[Static]:
    try:
        yield CollisionFree()
    finally:
        tfra_compat.uninstall()


def measure(optimizer: str, seed: int, folder: str) -> Iterator[tuple[int, str, float, float]]:
    """Yields the steps since the swap, a model, its AUC, and that after more steps on stock."""
    clicks, stock = Clicks(seed), Model(Static(), optimizer, seed)
    with _swapped() as contender:
        swapped = Model(contender, optimizer, seed)
    start = static = stock.train(*clicks.draw(_STEPS_BEFORE * _BATCH)).save(f"{folder}/start")
    swapped.restore(start)
    clicks.replace_a_third()
    held_out, later = clicks.draw(_HELD_OUT), clicks.draw(_STEPS_AFTER * _BATCH)
    for done, steps in ((0, _SHORT), (_SHORT, _LONG)):
        batches = clicks.draw((steps - done) * _BATCH)
        static = stock.restore(static).train(*batches).save(f"{folder}/static-{steps}")
        dynamic = Checkpoint(swapped.train(*batches).save(f"{folder}/dynamic-{steps}"))
        prefixes = {"never swapped": static, "before the swap": start}
        for rule in _RULES:
            target = f"{folder}/{rule}-{steps}"
            os.mkdir(target)
            to_static.convert(dynamic, target, rule, lambda *_: None)
            prefixes[f"--merge {rule}"] = tf.train.latest_checkpoint(target)
        yield steps, "swapped", swapped.auc(*held_out), float("nan")
        for name, prefix in prefixes.items():
            now = stock.restore(prefix).auc(*held_out)
            yield steps, name, now, stock.train(*later).auc(*held_out)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roll_back", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--optimizer", choices=_OPTIMIZERS, action="append")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("a spread needs at least 2 seeds")
    print("AUC, and its distance from the never-swapped model's with the standard deviation over")
    print(f"{arguments.seeds} seeds: at once, and after {_STEPS_AFTER} more steps on stock")
    for optimizer in arguments.optimizer or _OPTIMIZERS:
        found = collections.defaultdict(list)
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                for steps, name, *aucs in measure(optimizer, seed, folder):
                    found[steps, name].append(aucs)
        for (steps, name), rows in found.items():
            gaps = np.subtract(rows, found[steps, "never swapped"])
            means, spreads = gaps.mean(0), gaps.std(0, ddof=1)
            cells = [f"{m:+.4f} ± {s:.4f}" for m, s in zip(means, spreads) if not np.isnan(m)]
            auc = statistics.mean(row[0] for row in rows)
            print(f"{optimizer:8}{steps:4} steps  {name:17}{auc:.4f}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
