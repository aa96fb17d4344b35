"""Memory and time to grow, save and restore a table under Adagrad, beside stock's on as many rows.

Then the time to save and restore a table that was migrated from stock's checkpoint.
Every measurement has a process of its own, so that one's freed memory cannot serve the next.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Static, Swapped

_DIMENSION = 16
_BATCH_SIZE = 50_000
_ROUNDS, _MIGRATED_ROUNDS = 3, 7
# As multiples of the payload.
_GROWTH_LIMIT, _EXTRA_LIMIT = 1.35, 0.15
# As a multiple of stock's time.
_MIGRATED_LIMIT = 1.1


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@contextlib.contextmanager
def _measured(results: dict[str, list[float]], name: str) -> Iterator[None]:
    """Notes the seconds, and by how much the peak exceeded the larger of the start and the end."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _resident("VmRSS"), time.perf_counter()
    cpu_start = time.process_time()
    yield
    results.setdefault(f"{name} CPU seconds", []).append(time.process_time() - cpu_start)
    results.setdefault(f"{name} seconds", []).append(time.perf_counter() - start)
    results.setdefault(f"{name} extra", []).append(
        _resident("VmHWM") - max(before, _resident("VmRSS"))
    )


def _trial(contender_name: str, task: str, rows: int, folder: str) -> dict[str, list[float]]:
    import tensorflow.compat.v1 as tf

    static = contender_name == "static"
    contender = Static() if static else Swapped(incremental_saves=task == "incremental")

    def batch(first: int) -> np.ndarray:
        ids = np.arange(first, min(first + _BATCH_SIZE, rows))
        return ids if static or task == "resume" else ids * 0x1E3779B97F4A7C15 % (1 << 62)

    results: dict[str, list[float]] = {}
    with tf.Graph().as_default() as graph, tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None])
        loss = tf.reduce_sum(tf.square(contender.embed("table", (rows, _DIMENSION), ids)))
        train = tf.train.AdagradOptimizer(0.05).minimize(loss)
        saver = tf.train.Saver(max_to_keep=1, save_relative_paths=True)
        contender.check(graph)
        session.run(tf.constant(0))
        idle = _resident("VmRSS")

        def save(step: int) -> str:
            return saver.save(session, f"{folder}/model", step, write_meta_graph=False)

        if task == "resume":
            with tf.Session() as first:
                first.run(tf.constant(0))
                with _measured(results, "first restore"):
                    saver.restore(first, tf.train.latest_checkpoint(folder))
            with _measured(results, "restore"):
                saver.restore(session, tf.train.latest_checkpoint(folder))
            session.run(train, {ids: batch(0)})
            os.mkdir(f"{folder}/next")
            with _measured(results, "save"):
                saver.save(session, f"{folder}/next/model", write_meta_graph=False)
        elif task == "restore":
            with _measured(results, "restore"):
                saver.restore(session, tf.train.latest_checkpoint(folder))
            results["restored"] = [_resident("VmRSS") - idle]
        else:
            session.run(tf.global_variables_initializer())
            for first in range(0, rows, _BATCH_SIZE):
                session.run(train, {ids: batch(first)})
            results["growth"] = [_resident("VmHWM") - idle]
            for step in range(_ROUNDS + (task == "incremental")):
                session.run(train, {ids: batch(0)[: rows // 100]})
                with _measured(results, "save"):
                    files = Path(folder).glob(Path(save(step)).name + ".*")
                results["bytes"] = [sum(file.stat().st_size for file in files)]
        results["loss"] = [float(session.run(loss, {ids: batch(0)}))]
    return results


def _in_process(contender: str, task: str, rows: int, folder: str) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, "--rows", str(rows), "--trial"]
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run(
        [*command, contender, task, folder], env=environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        sys.exit(f"error: the {task} of {contender} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _measure(contender: str, rows: int, parent: str | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="tfra-compat-checkpoints-", dir=parent) as folder:
        saved = _in_process(contender, "save", rows, folder)
        restores = [_in_process(contender, "restore", rows, folder) for _ in range(_ROUNDS)]
    if any(each["loss"] != saved["loss"] for each in restores):
        sys.exit(f"error: {contender} did not restore the rows that it saved")
    payload = rows * _DIMENSION * 4 * 2
    return {
        "peak while growing": saved["growth"][0] / payload,
        "saving adds": max(saved["save extra"]) / payload,
        "restoring adds": max(each["restore extra"][0] for each in restores) / payload,
        "size once restored": restores[0]["restored"][0] / payload,
        "size on disk": saved["bytes"][0] / payload,
        "seconds to save": statistics.median(saved["save seconds"]),
        "seconds to restore": statistics.median(each["restore seconds"][0] for each in restores),
    }


def _compare_grown(arguments: argparse.Namespace) -> None:
    rows = arguments.rows
    payload = rows * _DIMENSION * 4 * 2
    print(f"\n{rows:,} rows of {_DIMENSION} in one shard, under Adagrad: {payload / 1e6:,.0f} MB")
    print("of floats. Sizes are multiples of that.", flush=True)
    names = ["tfra_compat"] if arguments.no_static else ["static", "tfra_compat"]
    *_, ours = columns = [_measure(name, rows, arguments.folder) for name in names]
    print(" " * 22 + "".join(f"{name:>13}" for name in names))
    for figure in ours:
        print(f"  {figure:20}" + "".join(f"{column[figure]:13.2f}" for column in columns))
    with tempfile.TemporaryDirectory(prefix="tfra-compat-", dir=arguments.folder) as folder:
        changed = _in_process("tfra_compat", "incremental", rows, folder)
    size, seconds = changed["bytes"][0] / 1e6, statistics.median(changed["save seconds"][1:])
    count = min(rows // 100, _BATCH_SIZE)
    print(f"An incremental save after {count:,} rows changed: {size:.1f} MB in {seconds:.2f} s")
    if ours["peak while growing"] > _GROWTH_LIMIT:
        sys.exit(f"error: growing took more than {_GROWTH_LIMIT} times the payload")
    if max(ours["saving adds"], ours["restoring adds"]) > _EXTRA_LIMIT:
        sys.exit(f"error: saving or restoring added more than {_EXTRA_LIMIT} times the payload")


def _measure_migrated(rows: int, parent: str | None) -> dict[str, dict[str, float]]:
    """Each contender resumes from its own checkpoint, takes a step and saves. They take turns.

    Each restores into two new Sessions, and the second gets the memory that the first gave up. A
    virtual machine may hand idle huge pages back to its host, and the first then times the host.
    """
    trials: dict[str, list[dict[str, Any]]] = {"static": [], "tfra_compat": []}
    with tempfile.TemporaryDirectory(prefix="tfra-compat-checkpoints-", dir=parent) as root:
        folders = {name: f"{root}/{name}" for name in trials}
        os.mkdir(f"{root}/start")
        _in_process("static", "save", rows, f"{root}/start")
        for name, folder in folders.items():
            _in_process(name, "resume", rows, f"{root}/start")
            os.rename(f"{root}/start/next", folder)
        shutil.rmtree(f"{root}/start")
        for _ in range(_MIGRATED_ROUNDS):
            for name, folder in folders.items():
                # So that no contender waits for the other's files to reach the disk.
                os.sync()
                trials[name].append(_in_process(name, "resume", rows, folder))
                shutil.rmtree(f"{folder}/next")
    if not np.allclose(trials["static"][0]["loss"], trials["tfra_compat"][0]["loss"], atol=0):
        sys.exit("error: the migrated table does not hold what stock's variable holds")
    steps = ("save", "restore", "first restore")
    figures = [f"{step} {unit}" for unit in ("seconds", "CPU seconds") for step in steps]
    return {
        figure: {name: statistics.median(x[figure][0] for x in trials[name]) for name in trials}
        for figure in figures
    }


def _compare_migrated(rows: int, parent: str | None) -> None:
    print(f"\nA migrated table of {rows:,} rows: medians of {_MIGRATED_ROUNDS}.", flush=True)
    print(f"{'static':>41}{'tfra_compat':>13}{'ratio':>8}")
    ratios = {}
    for figure, times in _measure_migrated(rows, parent).items():
        static, ours = times.values()
        ratios[figure] = ours / static
        print(f"  {figure:26}{static:13.2f}{ours:13.2f}{ratios[figure]:8.2f}")
    if max(ratios["save seconds"], ratios["restore seconds"]) > _MIGRATED_LIMIT:
        sys.exit(f"error: it took more than {_MIGRATED_LIMIT} times as long as stock TensorFlow")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--folder", help="where to save; by default the temporary directory")
    parser.add_argument("--no-static", action="store_true", help="it needs twice the memory")
    parser.add_argument("--only-migrated", action="store_true", help="skip the grown table")
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    rows = arguments.rows
    if arguments.trial:
        contender, task, folder = arguments.trial
        print(json.dumps(_trial(contender, task, rows, folder)))
        return
    if not arguments.only_migrated:
        _compare_grown(arguments)
    if not arguments.no_static:
        _compare_migrated(rows, arguments.folder)


if __name__ == "__main__":
    main()
