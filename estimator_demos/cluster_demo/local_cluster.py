"""Starts one command as every task of a cluster on this machine, and stops them all again."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_LOG_LINES = 25


class TaskError(Exception):
    pass


class LocalCluster:
    """Tasks have names such as "ps-0", and each writes `<name>.log` in the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tasks: dict[str, subprocess.Popen[bytes]] = {}

    def log(self, name: str) -> str:
        return self._log_path(name).read_text(errors="replace")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Raises TaskError if a task fails first."""
        while True:
            holds = condition()
            for name, task in self.tasks.items():
                if task.poll():
                    end = "\n".join(self.log(name).splitlines()[-_LOG_LINES:])
                    raise TaskError(f"{name} ended with code {task.returncode}:\n{end}")
            if holds:
                return
            time.sleep(0.1)

    def start(self, name: str, command: Sequence[str], tf_config: object) -> None:
        with self._log_path(name).open("wb") as log:
            self.tasks[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TF_CONFIG": json.dumps(tf_config)},
                preexec_fn=_end_with_parent,
            )

    def _log_path(self, name: str) -> Path:
        return self._folder / f"{name}.log"


@contextlib.contextmanager
def running(
    command: Sequence[str], counts: Mapping[str, int], folder: Path
) -> Iterator[LocalCluster]:
    """`counts` has the number of tasks of each job."""
    # An evaluator only reads checkpoints, so it has no address.
    addresses = _free_addresses({job: n for job, n in counts.items() if job != "evaluator" and n})
    cluster = LocalCluster(folder)
    try:
        for job, count in counts.items():
            for index in range(count):
                tf_config = {"cluster": addresses, "task": {"type": job, "index": index}}
                cluster.start(f"{job}-{index}", command, tf_config)
        yield cluster
    finally:
        # A parameter server never ends by itself.
        for task in cluster.tasks.values():
            task.kill()
        for task in cluster.tasks.values():
            task.wait()


def _free_addresses(counts: Mapping[str, int]) -> dict[str, list[str]]:
    with contextlib.ExitStack() as held:

        def take() -> str:
            listener = held.enter_context(socket.socket())
            listener.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{listener.getsockname()[1]}"

        return {job: [take() for _ in range(count)] for job, count in counts.items()}


def _end_with_parent() -> None:
    """Covers a parent that is killed and cannot clean up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
