"""Makes the `tensorflow` module show TF1's names to the user's code, and its own to libraries.

Estimator, Keras and TensorBoard say `import tensorflow as tf` too, often late, and mean
TensorFlow 2. So the module stays the one object that it was, and answers by who is asking. That
also reaches code which imported it earlier, or is in the middle of importing it. Only this first
step is decided so: the `tf.train` that a user gets is plain `tf.compat.v1.train`.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any

import tensorflow
import tensorflow.compat.v1 as v1

from tfra_compat.tf1.names import askers, errors, listing, modules
from tfra_compat.tf1.names.finding import LOST

# Programs compare the version in order to choose between TF1's names and TF2's.
_VERSION = "1.15.5"


class Names:
    """What the user's code sees in `tensorflow`: `compat.v1`, and a few names on top."""

    def __init__(self) -> None:
        version = ModuleType("tensorflow.version")
        vars(version).update(_public(v1.version), VERSION=_VERSION)
        self.own: dict[str, Any] = {
            "__all__": [*_public(v1), "contrib"],
            "__version__": _VERSION,
            "VERSION": _VERSION,
            "version": version,
            "compat": tensorflow.compat,
        }

    def get(self, name: str) -> Any:
        """Or LOST."""
        if name in self.own:
            return self.own[name]
        if name == "contrib":
            return modules.stand_in("tensorflow.contrib")
        return getattr(v1, name, LOST)


def install(undo: ExitStack) -> Names:
    names = Names()
    stock: Any = type(tensorflow)

    class TensorFlow(stock):
        def __getattribute__(self, name: str) -> Any:
            if name == "__dict__" and _asked_by_user():
                return {**_public(v1), **names.own}
            if (name in names.own or not name.startswith("__")) and _asked_by_user():
                found = names.get(name)
                return _lost(name, sys._getframe(1)) if found is LOST else found
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            if not name.startswith("__") and _asked_by_user():
                names.own[name] = value
            else:
                super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            if name.startswith("__") or not _asked_by_user():
                super().__delattr__(name)
            elif name in names.own:
                del names.own[name]
            else:
                raise AttributeError(f"tensorflow.{name} cannot be deleted in TF1 mode")

        def __dir__(self) -> list[str]:
            if _asked_by_user():
                return list({*names.own["__all__"], *names.own})
            return list(vars(self))

    # Not through the ledger, which restores what was in the module's dictionary.
    tensorflow.__class__ = TensorFlow
    undo.callback(setattr, tensorflow, "__class__", stock)
    return names


def _lost(name: str, asker: FrameType) -> Any:
    if name not in listing.entries("tensorflow"):
        raise AttributeError(f"module 'tensorflow' has no attribute {name!r} in TF1 mode")
    if (found := modules.look_up("tensorflow", name)) is LOST:
        raise errors.for_attribute("tensorflow", name, asker)
    return found


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


def _asked_by_user() -> bool:
    """Whether the caller's caller is the user's code."""
    return askers.is_user(askers.module_of(sys._getframe(2)))
