"""Python imports this at start-up under `tfra-compat run`. It waits for TensorFlow's import.

Scripts set variables such as CUDA_VISIBLE_DEVICES first, so TensorFlow must not be imported for
them. Every Python that the script starts runs this file, even one of another environment, so it
depends on the standard library alone.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# These import TensorFlow and the swap imports them, so it has to wait until they are whole.
# Estimator is not among them: on a current TensorFlow, it can be imported only after the swap.
_WATCHED = {"tensorflow", "keras", "tf_keras", "tf_slim", "tfra_compat"}


class _AfterTensorFlow:
    """An import finder that calls `action` when the import that brought in TensorFlow ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._importing_threads: set[int] = set()
        self._done = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        nested = threading.get_ident() in self._importing_threads
        if self._done or nested or name.partition(".")[0] not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
                return spec
        return None

    def _execute(self, loader: Any, module: ModuleType) -> None:
        self._importing_threads.add(threading.get_ident())
        try:
            loader.exec_module(module)
        except Exception:
            # A script may shrug off a failed `import tf_slim`, which leaves TensorFlow imported.
            if module.__name__ != "tensorflow":
                self._act_if_ready()
            raise
        else:
            self._act_if_ready()
        finally:
            self._importing_threads.discard(threading.get_ident())

    def _act_if_ready(self) -> None:
        if not self._done and "tensorflow" in sys.modules:
            self._action()
            self._done = True


class _Loader:
    """Stands in for `loader` until the module is executed."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def _swap(settings: str) -> None:
    if importlib.util.find_spec("tfra_compat") is None:
        print(
            f"tfra-compat: {sys.executable} has no tfra_compat, so its tables stay static",
            file=sys.stderr,
        )
        return
    from tfra_compat.cli.settings import Settings

    Settings.from_json(settings).apply()


def _run_shadowed_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    settings = os.environ.get("TFRA_COMPAT_RUN")
    if settings:
        sys.meta_path.insert(0, _AfterTensorFlow(lambda: _swap(settings)))
    _run_shadowed_sitecustomize()


if __name__ == "sitecustomize":
    _start()
