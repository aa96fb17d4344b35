"""Runs source written for TensorFlow 1.x as it is. See docs/tf1.md.

This is independent of `tfra_compat.install`: it swaps no table.
"""

from __future__ import annotations

import contextlib
import importlib
import threading

__all__ = ["install", "uninstall"]

_lock = threading.RLock()
_undo: contextlib.ExitStack | None = None


def install() -> None:
    """Gives the user's code TensorFlow 1.x's names, and the process its behaviour.

    Call it before any graph is built. It imports TensorFlow. A second call does nothing.
    """
    global _undo
    # First and outside the lock: under the launcher, this import calls `install` itself.
    importlib.import_module("tensorflow")
    from tfra_compat.patches import removed

    with _lock, removed.brought_back(), contextlib.ExitStack() as stack:
        if _undo is not None:
            return
        from tfra_compat.tf1 import behaviour, file_systems, imports, namespace, numpy_names
        from tfra_compat.tf1.names import modules

        file_systems.install(stack)
        behaviour.install(stack)
        numpy_names.install(stack)
        modules.install(stack)
        imports.install(namespace.install(stack), stack)
        _undo = stack.pop_all()


def uninstall() -> None:
    """Undoes `install`. Names that the program has already imported stay as they are."""
    global _undo
    with _lock:
        if _undo is not None:
            _undo.close()
            _undo = None
