"""Times the contenders on the same work, and prints medians and ratios.

Every trial is a fresh process. The contenders take turns, starting with another one each round,
so that a machine whose speed drifts favours none of them.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).resolve().parent.parent
_OURS = "tfra_compat"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, help="trials of each contender")
    parser.add_argument(
        "--tfra-python",
        default=str(_ROOT / ".venv-tfra/bin/python"),
        help="the interpreter of an environment that holds requirements-tfra.txt",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    pythons = dict.fromkeys(arguments.contenders, sys.executable)
    if "tfra" in pythons:
        found = shutil.which(arguments.tfra_python)
        if found is None:
            parser.error(f"no interpreter at {arguments.tfra_python!r}; `make bench` creates one")
        pythons["tfra"] = os.path.abspath(found)

    print(f"{_processor()}, {len(os.sched_getaffinity(0))} cores")
    for workload in arguments.workloads:
        print(f"\n{workload}: {WORKLOADS[workload].description}", flush=True)
        _print_summary(_measure(workload, pythons, arguments.rounds))


def _measure(workload: str, pythons: dict[str, str], rounds: int) -> dict[str, list[float]]:
    names = list(pythons)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_trial_milliseconds(pythons[name], workload, name))
            print(f"  round {number + 1}: {name} {times[name][-1]:.2f} ms", flush=True)
    return times


def _trial_milliseconds(python: str, workload: str, contender: str) -> float:
    command = [python, "-m", "benchmarks.trial", workload, contender]
    trial = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, errors="replace")
    if trial.returncode != 0:
        sys.exit(f"{trial.stderr}\n{contender} ended {workload} with code {trial.returncode}")
    return 1000 * float(trial.stdout.splitlines()[-1])


def _print_summary(times: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n  {'ms per step':<14}{'median':>9}{'fastest':>9}{'slowest':>9}")
    for name, values in times.items():
        line = f"  {name:<14}{medians[name]:>9.2f}{min(values):>9.2f}{max(values):>9.2f}"
        if name != _OURS and _OURS in medians:
            line += f"   {_OURS} is {medians[name] / medians[_OURS]:.2f}x as fast"
        print(line, flush=True)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


if __name__ == "__main__":
    main()
