"""Gives a TensorFlow after 2.15 its Estimator and Keras 2 back, as `tfra_compat.versions` says.

These patches outlast `uninstall`. A program that goes on with static tables still needs its
Estimator, and Python cannot take back the modules that were imported under them.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from tfra_compat import versions
from tfra_compat.patches import ledger
from tfra_compat.versions import keras_2, removed

_GROUP = "removed"


@contextlib.contextmanager
def brought_back() -> Iterator[None]:
    """Applies the patches for good, unless the block fails."""
    with contextlib.ExitStack() as on_failure, versions.relying_on_internals():
        if not versions.has_estimator() and _GROUP not in ledger.active():
            removed.require_packages()
            ledger.apply(_GROUP, _patches())
            on_failure.callback(ledger.undo, _GROUP)
        yield
        on_failure.pop_all()


def _patches() -> list[ledger.Patch]:
    return [
        *(ledger.Set(*each) for each in removed.attributes()),
        *(ledger.SetItem(*each) for each in removed.entries()),
        *(ledger.SetItem(os.environ, *each) for each in keras_2.ENVIRONMENT.items()),
        ledger.Finder(_Finder()),
        ledger.OnImport(removed.TPU_ESTIMATOR, _keep_off_the_tpu),
    ]


def _keep_off_the_tpu(module: ModuleType) -> list[ledger.Wrap]:
    return [ledger.Wrap(module.TPUEstimator, "__init__", ["self"], removed.only_off_the_tpu)]


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for old, new in removed.MODULES.items():
            if name == old or name.startswith(f"{old}."):
                moved = new + name.removeprefix(old)
                if name == old or importlib.util.find_spec(moved):
                    return ModuleSpec(name, _Alias(moved))  # type: ignore[arg-type]
        return None


class _Alias:
    def __init__(self, name: str) -> None:
        self._name = name

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        # Python would overwrite the `__spec__` of a module that `create_module` returned.
        sys.modules[placeholder.__name__] = importlib.import_module(self._name)
