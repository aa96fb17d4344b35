"""Work that each process of a run does as it ends."""

from __future__ import annotations

import atexit
import multiprocessing.util
from collections.abc import Callable


def at_exit(function: Callable[[], None]) -> None:
    """It may be called twice."""

    def when_worker_ends(_: object = None) -> None:
        multiprocessing.util.Finalize(None, function, exitpriority=0)

    atexit.register(function)
    # A forked multiprocessing worker skips atexit, and drops the finalizers that it inherits.
    multiprocessing.util.register_after_fork(function, when_worker_ends)
    if multiprocessing.parent_process() is not None:
        when_worker_ends()
