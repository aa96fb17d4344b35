"""Makes `import tensorflow.a.b` give the module that the user's `tf.a.b` gives."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType

from tfra_compat.tf1.names.finding import Gone
from tfra_compat.tf1.namespace import Names

# TensorFlow and Keras import through these themselves.
_LEFT_ALONE = ("compat", "lite")


def install(names: Names, undo: ExitStack) -> None:
    importer = _Importer(names)
    undo.callback(sys.modules.update, importer.evict())
    undo.callback(importer.evict)
    sys.meta_path.insert(0, importer)
    undo.callback(sys.meta_path.remove, importer)


class _Importer:
    def __init__(self, names: Names) -> None:
        self._names = names

    def evict(self) -> dict[str, ModuleType]:
        """Takes the names that this importer serves out of `sys.modules`."""
        return {name: sys.modules.pop(name) for name in list(sys.modules) if self._resolve(name)}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if self._resolve(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        # Python would overwrite the `__spec__` of a module that `create_module` returned.
        module = self._resolve(placeholder.__name__)
        assert module is not None
        sys.modules[placeholder.__name__] = module

    def _resolve(self, name: str) -> ModuleType | None:
        package, *path = name.split(".")
        if package != "tensorflow" or not path or path[0] in _LEFT_ALONE or path[0][0] == "_":
            return None
        found = self._names.get(path[0])
        for part in path[1:]:
            # names/modules.py serves the deep paths of tf.contrib.
            found = vars(found).get(part) if isinstance(found, Gone) else getattr(found, part, None)
        return found if isinstance(found, ModuleType) else None
