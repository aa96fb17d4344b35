"""Runs the legacy program in a process of its own, and reads its figures from outside."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tfra_compat.building import releases, user_environment
from tfra_compat.building.errors import BuildError

TABLES = ("user_embeddings", "movie_embeddings")
_SCRIPT = Path(__file__).parent.with_name("movielens.py")
_PROGRESS_EVERY = 3000
_RUN = ["-m", "tfra_compat", "run"]


class TrainingError(Exception):
    """The program failed, or did not run as the demo says it does."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    global_step: int
    auc: float
    peak_bytes: int
    steps_per_second: float | None  # The median of those that Estimator logged, if it logged any.


@dataclasses.dataclass(frozen=True)
class Job:
    train_data: Path
    eval_data: Path
    buckets: int
    steps: int

    def flags(self, model_dir: Path) -> list[str]:
        return [
            f"--train_data={self.train_data}",
            f"--eval_data={self.eval_data}",
            f"--model_dir={model_dir}",
            f"--buckets={self.buckets}",
            f"--train_steps={self.steps}",
        ]

    def run(self, model_dir: Path, swap: bool) -> Outcome:
        report = model_dir / "report.json"
        launcher = [*_RUN, f"--report={report}"] if swap else _static_launcher()
        command = [sys.executable, *launcher, str(_SCRIPT), *self.flags(model_dir)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            assert process.stdout is not None
            log = _follow(process.stdout)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        metrics = re.search(r'^\{"auc".*', log, re.MULTILINE)
        if process.returncode != 0 or metrics is None:
            raise TrainingError(f"{_SCRIPT.name} ended with code {process.returncode}:\n{log}")
        if swap:
            _confirm_swap(report)
        figures = json.loads(metrics[0])
        speeds = [float(speed) for speed in re.findall(r"\] global_step/sec: (\S+)", log)]
        return Outcome(
            global_step=figures["global_step"],
            auc=figures["auc"],
            peak_bytes=usage.ru_maxrss * 1024,
            steps_per_second=statistics.median(speeds) if speeds else None,
        )


@functools.cache
def _static_launcher() -> list[str]:
    """A TensorFlow without Estimator cannot run the program by itself."""
    try:
        # Another process asks. Here TensorFlow would log, and add to each child's peak memory.
        release = releases.release_of(user_environment.tensorflow().version)
    except BuildError as error:
        raise TrainingError(str(error)) from None
    return [] if release <= releases.LAST_WITH_ESTIMATOR else [*_RUN, "--exclude=."]


def _follow(lines: Iterable[str]) -> str:
    """Shows progress as Estimator logs it, and returns the whole log."""
    log = []
    for line in lines:
        log.append(line)
        progress = re.search(r"\] loss = (\S+), step = (\d+)", line)
        if progress and int(progress[2]) % _PROGRESS_EVERY <= 1:
            print(f"  step {int(progress[2]):>6,}  loss {float(progress[1]):.3f}", flush=True)
    return "".join(log)


def _confirm_swap(report: Path) -> None:
    records = json.loads(report.read_text(encoding="utf-8"))["tables"]
    for name in TABLES:
        own = [record for record in records if record["name"] == name]
        if not own or not all(record["dynamic"] and record["collision_free"] for record in own):
            raise TrainingError(f"{name} was not swapped for a collision-free table: {records}")
        print(f"  swapped {name}: {own[0]['reason']}")
