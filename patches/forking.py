"""Runs the user's code in a forked copy of the process, so that it leaves no trace in this one.

A `model_fn` may note its mode or its tensors anywhere: in attributes, globals or flags that a hook
or the input reads at every step. Only another address space undoes all of that.

The copy has just the thread that forked it. Building a graph needs no other, but code that waits
for one would wait for ever, so there is a time limit.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

from tfra_compat.native import LIBRARY

Result = TypeVar("Result")

_is_copy = False
_use_only_this_thread = ctypes.PyDLL(str(LIBRARY)).TfraCompatUseOnlyThisThread


class NoAnswer(Exception):
    """Says what became of the copy."""


def is_copy() -> bool:
    return _is_copy


def call(function: Callable[[], Result], seconds: float) -> Result:
    """What `function` returns, which must be picklable."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender, contextlib.ExitStack() as stack:
        try:
            # Python 3.12 warns of forking beside threads.
            with warnings.catch_warnings(record=True):
                child = os.fork()
        except OSError as error:
            raise NoAnswer(f"no process could be started: {error}") from None
        if child == 0:
            _answer(function, sender)
        stack.callback(_end, child)
        sender.close()
        if not receiver.poll(seconds):
            raise NoAnswer(f"it took more than {seconds:.0f} seconds")
        try:
            return receiver.recv()
        except EOFError:
            raise NoAnswer("its process ended") from None


def _answer(function: Callable[[], object], sender: Connection) -> NoReturn:
    global _is_copy
    try:
        _is_copy = True
        # A Session's larger ops would hand their work to threads that were not copied.
        _use_only_this_thread()
        # Collecting the program's garbage here could remove its temporary files.
        gc.freeze()
        logging.disable(logging.CRITICAL)
        with open(os.devnull, "w", encoding="utf-8") as nowhere:
            # The old streams may hold text that the program has yet to flush, and so are kept.
            streams = sys.stdout, sys.stderr  # noqa: F841
            sys.stdout = sys.stderr = nowhere
            for descriptor in (1, 2):
                os.dup2(nowhere.fileno(), descriptor)
            sender.send(function())
    finally:
        # The program's exit handlers are not for this process.
        os._exit(0)


def _end(child: int) -> None:
    # A program that ignores SIGCHLD has no child to wait for.
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
