"""Plots the AUC of the MovieLens demo's model against the rows that each policy keeps of movies."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from benchmarks.contenders import Swapped
from estimator_demos import movielens
from estimator_demos.movielens_demo import ratings

_TABLE = "movie_embeddings"
_LIMITS = (250, 500, 1000, 2000, 4000)
_SERIES: dict[str, list[dict[str, Any]]] = {
    'max_rows, evict="lru"': [{"max_rows": rows} for rows in _LIMITS],
    'max_rows, evict="lfu"': [{"max_rows": rows, "evict": "lfu"} for rows in _LIMITS],
    "admit_after": [{"admit_after": steps} for steps in (400, 250, 140, 60, 20)],
    "expire_after_steps": [{"expire_after_steps": steps} for steps in (2, 5, 10, 30, 100)],
}


class Point(NamedTuple):
    rows: int
    auc: float


def measure(train: np.ndarray, held_out: np.ndarray, steps: int, policy: dict[str, Any]) -> Point:
    """The arrays hold a user, a movie and stars in each row."""
    contender = Swapped(tables={_TABLE: tfra_compat.TableOptions(**policy)})
    with tf.Graph().as_default() as graph, tf.variable_scope("", reuse=tf.AUTO_REUSE):
        tf.set_random_seed(1)
        tf.train.create_global_step()
        batch = tf.placeholder(tf.string, [None, 3])
        features = {"user": batch[:, 0], "movie": batch[:, 1]}
        labels = tf.cast(tf.strings.to_number(batch[:, 2]) >= 4, tf.float32)
        step = movielens.model_fn(features, labels, tf.estimator.ModeKeys.TRAIN).train_op
        evaluation = movielens.model_fn(features, labels, tf.estimator.ModeKeys.EVAL)
        _, auc = evaluation.eval_metric_ops["auc"]
        with tf.variable_scope("", reuse=True):
            size = tfra_compat.table(tf.get_variable(_TABLE)).size()
        initialize = [tf.global_variables_initializer(), tf.local_variables_initializer()]
    contender.check(graph)
    random = np.random.default_rng(0)
    # The model is too small to repay threads.
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    with tf.Session(graph=graph, config=config) as session:
        session.run(initialize)
        for picked in random.integers(len(train), size=(steps, movielens.FLAGS.batch_size)):
            session.run(step, {batch: train[picked]})
        point = Point(int(session.run(size)), float(session.run(auc, {batch: held_out})))
    print(f"{point.rows:>7,} rows  AUC {point.auc:.3f}  {policy or 'no policy'}", flush=True)
    return point


def plot(series: dict[str, list[Point]], unbounded: Point, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (label, points), marker in zip(series.items(), "os^D"):
        axes.plot(*zip(*points), marker=marker, label=label)
    axes.plot(*unbounded, "k*", markersize=12, label="no policy")
    axes.set(xscale="log", xlabel="movies with a row of their own", ylabel="AUC, held-out ratings")
    ticks = [*_LIMITS, unbounded.rows]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    # So that the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.policy_auc", description=__doc__)
    parser.add_argument("output", type=Path, help="an .svg file")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--ratings", type=Path, help="a MovieLens ratings.csv to use instead")
    arguments = parser.parse_args()
    if arguments.output.suffix != ".svg" or not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output} is not an .svg file in a folder that exists")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        with tempfile.TemporaryDirectory() as folder:
            paths = ratings.split(ratings.load(arguments.ratings), Path(folder))
            train, held_out = (
                np.loadtxt(path, object, delimiter=",", skiprows=1, ndmin=2) for path in paths
            )
    except ratings.RatingsError as error:
        sys.exit(f"error: {error}")
    print(ratings.CREDIT)
    movielens.FLAGS.mark_as_parsed()
    unbounded = measure(train, held_out, arguments.steps, {})
    series = {
        label: [measure(train, held_out, arguments.steps, policy) for policy in policies]
        for label, policies in _SERIES.items()
    }
    plot(series, unbounded, arguments.output)


if __name__ == "__main__":
    main()
