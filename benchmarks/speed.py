"""Times the contenders on the same work, and prints medians and ratios.

Every trial is a fresh process. The contenders take turns, starting with another one each round,
so that a machine whose speed drifts favours none of them.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
from estimator_demos.cluster_demo import local_cluster

_ROOT = Path(__file__).resolve().parent.parent
_OURS = "tfra_compat"

Figures = dict[str, float]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: all that fit")
    parser.add_argument("--threads", type=int, default=0, help="default: one for each core")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each contender")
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
        trials: dict[str, list[Figures]] = {name: [] for name in names}
        for number in range(arguments.rounds):
            first = number % len(names)
            for name in [*names[first:], *names[:first]]:
                trials[name].append(_trial(pythons[name], workload, name, arguments.threads))
                print(f"  round {number + 1}: {name} {trials[name][-1]['step']:.2f} ms", flush=True)
        _print_summary(trials)


def _trial(python: str, workload: str, contender: str, threads: int) -> Figures:
    command = [python, "-m", "benchmarks.trial", workload, contender, f"--threads={threads}"]
    counts = {"ps": WORKLOADS[workload].servers, "worker": 1}
    with tempfile.TemporaryDirectory() as folder:
        try:
            with local_cluster.running(command, counts, Path(folder)) as cluster:
                cluster.wait_until(lambda: cluster.tasks["worker-0"].poll() is not None)
                lines = cluster.log("worker-0").splitlines()
        except local_cluster.TaskError as error:
            sys.exit(f"{contender} failed on {workload}: {error}")
    seconds = json.loads(next(line for line in lines if line.startswith('{"step"')))
    return {name: 1000 * value for name, value in seconds.items()}


def _print_summary(trials: dict[str, list[Figures]]) -> None:
    medians = {
        name: {key: statistics.median(each[key] for each in figures) for key in figures[0]}
        for name, figures in trials.items()
    }
    keys = next(iter(medians.values()))
    print(f"\n  {'medians, in ms':<20}" + "".join(f"{key:>13}" for key in keys))
    for name, figures in medians.items():
        print(f"  {name:<20}" + "".join(f"{value:>13.2f}" for value in figures.values()))
    ours = [name for name in medians if name.startswith(_OURS)]
    for name, other in itertools.product(ours, (each for each in medians if each not in ours)):
        ratio = medians[other]["step"] / medians[name]["step"]
        print(f"  {name} steps {ratio:.2f}x as fast as {other}", flush=True)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


if __name__ == "__main__":
    main()
