"""Keeps `tfra-compat forget` and the jobs that save into a folder apart.

A job has the rows in memory, and its next save would bring them back. The lock is on the folder
itself, so it leaves no file, and it ends with its process. It does not reach other machines.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator


class Holds:
    """The folders of one Session."""

    def __init__(self) -> None:
        self._open: dict[str, int] = {}
        self._owner = os.getpid()
        weakref.finalize(self, _release, self._open, set(), self._owner)

    def add(self, folder: str) -> None:
        # It never waits: a job may have been started under `flock` on its own folder.
        with contextlib.suppress(BlockingIOError):
            if folder not in self._open and (held := _locked(folder, fcntl.LOCK_SH)) is not None:
                self._open[folder] = held

    def release(self, but: set[str] | None = None) -> None:
        _release(self._open, but or set(), self._owner)


@contextlib.contextmanager
def exclusively(folder: str) -> Iterator[None]:
    """Raises BlockingIOError if the folder is held."""
    descriptor = _locked(folder, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _locked(folder: str, operation: int) -> int | None:
    """None where there are no locks, as on an object store."""
    path = folder.removeprefix("file://") or "."
    if "://" in path:
        return None
    with contextlib.ExitStack() as on_failure:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            return None
        on_failure.pop_all()
        return descriptor


def _release(held: dict[str, int], but: set[str], owner: int) -> None:
    for folder in set(held) - but:
        descriptor = held.pop(folder)
        # A forked child shares the lock. It must neither keep it, nor end it.
        if os.getpid() == owner:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
