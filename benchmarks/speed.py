"""Times the contenders on the same work, and prints medians and ratios.

Each round starts a fresh process for each contender. These then take turns at a few steps, so that
a noisy machine slows all of them alike. A turn counts by its mean, so that an occasional slow step
is not hidden. A figure is the median of all turns, and has their middle half in brackets.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import os
import platform
import shutil
import socket
import statistics
import sys
import tempfile
from collections.abc import Generator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
from estimator_demos.cluster_demo import local_cluster

_ROOT = Path(__file__).resolve().parent.parent
_OURS = "tfra_compat"

# By the name of a figure, its samples in milliseconds.
Samples = dict[str, list[float]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: all that fit")
    parser.add_argument("--threads", type=int, default=0, help="default: one for each core")
    parser.add_argument("--rounds", type=int, default=3, help="processes of each contender")
    parser.add_argument(
        "--tfra-python",
        default=str(_ROOT / ".venv-tfra/bin/python"),
        help="the interpreter of an environment that holds requirements-tfra.txt",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    entries = {
        name: arguments.contenders or WORKLOADS[name].contenders for name in arguments.workloads
    }
    pythons = dict.fromkeys(CONTENDERS, sys.executable)
    if any("tfra" in names for names in entries.values()):
        found = shutil.which(arguments.tfra_python)
        if found is None:
            parser.error(f"no interpreter at {arguments.tfra_python!r}; `make bench` creates one")
        pythons["tfra"] = os.path.abspath(found)

    os.chdir(_ROOT)
    print(f"{_processor()}, {len(os.sched_getaffinity(0))} cores")
    for workload, names in entries.items():
        print(f"\n{workload}: {WORKLOADS[workload].description}", flush=True)
        rounds = []
        for number in range(arguments.rounds):
            first = number % len(names)
            order = {name: pythons[name] for name in [*names[first:], *names[:first]]}
            rounds.append(_round(workload, order, arguments.threads))
            steps = (f"{name} {statistics.median(rounds[-1][name]['step']):.2f}" for name in names)
            print(f"  round {number + 1}: {', '.join(steps)} ms", flush=True)
        _print_summary(names, rounds)


def _round(workload: str, pythons: Mapping[str, str], threads: int) -> dict[str, Samples]:
    turns: dict[str, dict[str, list[list[float]]]] = {}
    with contextlib.ExitStack() as stack:
        trials = {}
        for name, python in pythons.items():
            trial = _trial(python, workload, name, threads)
            trials[name] = stack.enter_context(contextlib.closing(trial))
            turns[name] = collections.defaultdict(list)
        for each_once in itertools.zip_longest(*trials.values()):
            for name, turn in zip(trials, each_once):
                if turn:
                    turns[name][turn[0]].append([1000 * seconds for seconds in turn[1]])
    return {
        name: {
            "step": list(map(statistics.mean, each["step"])),
            "first pass": [statistics.mean(itertools.chain(*each["first pass"]))],
            "its slowest": [max(itertools.chain(*each["first pass"]))],
            "start-up": each["start-up"][0],
        }
        for name, each in turns.items()
    }


def _trial(
    python: str, workload: str, contender: str, threads: int
) -> Generator[tuple[str, list[float]], None, None]:
    """Each item is one turn of `trial.py`, which is idle between them."""
    counts = {"ps": WORKLOADS[workload].servers, "worker": 1}
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/turns")
        listener.listen()
        command = [python, "-m", "benchmarks.trial", workload, contender, address]
        try:
            with local_cluster.running(
                [*command, f"--threads={threads}"], counts, Path(folder)
            ) as cluster:
                cluster.wait_until(lambda: bool(wait([listener], 0)))
                with Connection(listener.accept()[0].detach()) as worker:
                    while turn := _next_turn(cluster, worker):
                        yield turn
                        worker.send(None)
        except local_cluster.TaskError as error:
            sys.exit(f"{contender} failed on {workload}: {error}")


def _next_turn(cluster: local_cluster.LocalCluster, worker: Connection) -> Any:
    """None after the last. Raises TaskError if a task fails first."""
    cluster.wait_until(lambda: worker.poll(1))
    try:
        return worker.recv()
    except EOFError:
        cluster.wait_until(lambda: cluster.tasks["worker-0"].poll() is not None)
        raise


def _print_summary(names: Sequence[str], rounds: list[dict[str, Samples]]) -> None:
    figures = rounds[0][names[0]]
    print(f"\n  {'ms':<20}" + "".join(f"{figure:>30}" for figure in figures))
    for name in names:
        samples = ([x for each in rounds for x in each[name][figure]] for figure in figures)
        print(f"  {name:<20}" + "".join(f"{_with_spread(each):>30}" for each in samples))
    ours = [name for name in names if name.startswith(_OURS)]
    for name, other in itertools.product(ours, (each for each in names if each not in ours)):
        pairs = (pair for each in rounds for pair in zip(each[other]["step"], each[name]["step"]))
        ratios = _with_spread([theirs / own for theirs, own in pairs])
        print(f"  {name} steps {ratios} times as fast as {other}", flush=True)


def _with_spread(samples: Sequence[float]) -> str:
    low, median, high = np.percentile(samples, [25, 50, 75])
    digits = 2 if median < 100 else 0
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


if __name__ == "__main__":
    main()
