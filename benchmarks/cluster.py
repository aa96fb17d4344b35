"""Checks that the chief's and a worker's memory stay flat while the servers' table grows."""

from __future__ import annotations

import functools
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from estimator_demos.cluster_demo import local_cluster

_ROWS, _DIMENSION = 10_000_000_000, 16
_STEPS, _SAVE_EVERY, _BATCH_SIZE = 10_000, 2_000, 512
_COUNTS = {"ps": 2, "chief": 1, "worker": 1}
# The share of the servers' growth by which another task may grow.
_LIMIT = 0.05


def _run_task(model_dir: str) -> None:
    import tensorflow.compat.v1 as tf

    def model_fn(features: Any, mode: str) -> Any:
        partitioner = tf.fixed_size_partitioner(_COUNTS["ps"])
        table = tf.get_variable("table", [_ROWS, _DIMENSION], partitioner=partitioner)
        loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup(table, features) - 1))
        train_op = tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def input_fn() -> Any:
        return tf.random_uniform([_BATCH_SIZE], maxval=_ROWS, dtype=tf.int64)

    config = tf.estimator.RunConfig(
        model_dir, save_checkpoints_steps=_SAVE_EVERY, keep_checkpoint_max=1
    )
    estimator = tf.estimator.Estimator(model_fn, config=config)
    specs = tf.estimator.TrainSpec(input_fn, _STEPS), tf.estimator.EvalSpec(input_fn)
    tf.estimator.train_and_evaluate(estimator, *specs)
    # Its memory is read once more.
    signal.pause()


def _saved_step(model_dir: Path) -> int:
    state = model_dir / "checkpoint"
    return int(re.findall(r'-(\d+)"', state.read_text())[0]) if state.exists() else 0


def _has_saved_since(model_dir: Path, step: int) -> bool:
    return _saved_step(model_dir) > step


def _peak_bytes(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def _measure(folder: Path) -> dict[int, dict[str, int]]:
    """The peak memory of each task, by the step of the checkpoint just written."""
    model_dir, peaks, step = folder / "model", {}, 0
    command = [sys.executable, "-m", "tfra_compat", "run", "--strict", "-m", "benchmarks.cluster"]
    with local_cluster.running([*command, str(model_dir)], _COUNTS, folder) as cluster:
        while step < _STEPS:
            cluster.wait_until(functools.partial(_has_saved_since, model_dir, step))
            step = _saved_step(model_dir)
            peaks[step] = {name: _peak_bytes(task.pid) for name, task in cluster.tasks.items()}
    return peaks


def main() -> None:
    if "TF_CONFIG" in os.environ:
        return _run_task(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="tfra-compat-cluster-") as folder:
        peaks = _measure(Path(folder))
    (start, first), *_, (end, last) = peaks.items()
    print(f"\nPeak memory in MB, with {_BATCH_SIZE} new rows of {_DIMENSION} floats per step")
    print(f"{'step':>8}" + "".join(f"{name:>10}" for name in first))
    for step, by_task in peaks.items():
        print(f"{step:>8}" + "".join(f"{each / 1e6:>10.0f}" for each in by_task.values()))

    growth = {name: last[name] - first[name] for name in first}
    servers = sum(growth.pop(f"ps-{index}") for index in range(_COUNTS["ps"]))
    print(f"Bytes per row, with Adagrad's slot: {servers / ((end - start) * _BATCH_SIZE):.0f}")
    for name in growth:
        if growth[name] > _LIMIT * servers:
            sys.exit(f"error: {name} grew by more than {_LIMIT:.0%} of what the servers did")


if __name__ == "__main__":
    main()
