"""Replaces this process with a Python that swaps embeddings once it imports TensorFlow.

The interpreter itself runs the script, so `__main__`, tracebacks, signals and exit codes need no
imitation. The request travels in the environment, so Python processes that the script starts are
swapped too: a spawned worker would otherwise train static tables without a word.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tfra_compat.cli.settings import Settings

_BOOTSTRAP_FOLDER = str(Path(__file__).resolve().with_name("bootstrap"))
SETTINGS_VARIABLE = "TFRA_COMPAT_RUN"  # Read by bootstrap/sitecustomize.py.
_FLAGS_THAT_SKIP_BOOTSTRAP = ("-E", "-I", "-S")


def become_python(arguments: Sequence[str], settings: Settings) -> NoReturn:
    os.execve(sys.executable, *python(arguments, settings))


def python(arguments: Sequence[str], settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment of that Python."""
    inherited = os.environ.get("PYTHONPATH")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [_BOOTSTRAP_FOLDER, inherited])),
        SETTINGS_VARIABLE: settings.to_json(),
    }
    return [sys.executable, *_interpreter_flags(), *arguments], environment


def _interpreter_flags() -> list[str]:
    """The flags in `python -u -X dev -m tfra_compat`, found as multiprocessing finds them."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    return [flag for flag in flags if flag not in _FLAGS_THAT_SKIP_BOOTSTRAP]
