"""A process that does what may crash or hang, and prints its answers as JSON."""

from __future__ import annotations

import collections
import json
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import Any

ANSWER = "Answer for the doctor: "

_ANNOUNCEMENT = "tfra_compat: "
_LAST_LINES = 5
_SECONDS_TO_END = 10


class NoAnswer(Exception):
    """Says what became of the process, and what it printed last."""


class Child:
    def __init__(self, command: list[str], variables: dict[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            command,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        # Only this thread waits without a limit: a process stuck in a driver survives a kill.
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.join(_SECONDS_TO_END)
        self._process.kill()

    def answer(self, seconds: float | None) -> Any:
        output: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            while (line := self._next_line(deadline)) is not None:
                if line.startswith(ANSWER):
                    return json.loads(line.removeprefix(ANSWER))
                if line.startswith(_ANNOUNCEMENT):
                    print(line, end="", file=sys.stderr, flush=True)
                elif line.strip():
                    output.append(line.rstrip())
            fate = _fate(self._process.returncode)
        except queue.Empty:
            self._process.kill()
            fate = f"hung for {seconds:g} seconds"
        raise NoAnswer("\n".join([f"the process {fate} in this check", *output]))

    def _next_line(self, deadline: float | None) -> str | None:
        left = None if deadline is None else deadline - time.monotonic()
        if left is not None and left <= 0:
            raise queue.Empty
        return self._lines.get(timeout=left)

    def _listen(self) -> None:
        with self._process:
            for line in self._process.stdout or ():
                self._lines.put(line)
        self._lines.put(None)


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
