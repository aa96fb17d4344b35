"""The one place that changes TensorFlow, and undoes it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Union

from tfra_compat import versions

_ABSENT = object()


def require_names(owner: Any, names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise versions.unsupported(f"it has no {owner.__name__}.{name}")


def require(owner: Any, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    """The function `owner.name`, if its parameters begin with `parameters`."""
    require_names(owner, [name])
    original = getattr(owner, name)
    found = list(inspect.signature(original).parameters) if callable(original) else None
    if found is None or found[: len(parameters)] != list(parameters):
        raise versions.unsupported(
            f"{owner.__name__}.{name} takes {found}, where {list(parameters)} is expected"
        )
    return original


@dataclasses.dataclass(frozen=True)
class Set:
    """Sets `owner.name`, which need not exist yet."""

    owner: Any
    name: str
    value: Any

    def apply(self, undo: ExitStack) -> None:
        old = vars(self.owner).get(self.name, _ABSENT)
        setattr(self.owner, self.name, self.value)
        if old is _ABSENT:
            undo.callback(delattr, self.owner, self.name)
        else:
            undo.callback(setattr, self.owner, self.name, old)


@dataclasses.dataclass(frozen=True)
class Wrap:
    """Replaces the function `owner.name` with `wrapper(original, *args, **kwargs)`.

    The original's parameters must begin with `parameters`: those that the wrapper relies on.
    """

    owner: Any
    name: str
    parameters: Sequence[str]
    wrapper: Callable[..., Any]

    def checked(self) -> Set:
        original = require(self.owner, self.name, self.parameters)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        return Set(self.owner, self.name, patched)


@dataclasses.dataclass(frozen=True)
class SetItem:
    """Sets `mapping[name]`, which need not exist yet."""

    mapping: MutableMapping[str, Any]
    name: str
    value: Any

    def apply(self, undo: ExitStack) -> None:
        if self.name in self.mapping:
            undo.callback(self.mapping.__setitem__, self.name, self.mapping[self.name])
        else:
            undo.callback(self.mapping.pop, self.name, None)
        self.mapping[self.name] = self.value


@dataclasses.dataclass(frozen=True)
class Finder:
    """Has imports ask `finder` first."""

    finder: Any
    name: str = "meta_path"

    def apply(self, undo: ExitStack) -> None:
        sys.meta_path.insert(0, self.finder)
        undo.callback(sys.meta_path.remove, self.finder)


@dataclasses.dataclass(frozen=True)
class OnImport:
    """Applies `patches(module)` to the module `name`: now, or when the program imports it."""

    name: str
    patches: Callable[[ModuleType], Iterable[Wrap]]

    def apply(self, undo: ExitStack) -> None:
        own = undo.enter_context(ExitStack())

        def patch(module: ModuleType) -> None:
            with _lock:
                for each in [wrap.checked() for wrap in self.patches(module)]:
                    each.apply(own)

        if self.name in sys.modules:
            patch(sys.modules[self.name])
        else:
            Finder(_AfterImport(self.name, patch)).apply(own)


@dataclasses.dataclass(frozen=True)
class _AfterImport:
    name: str
    then: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self.name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_patch(module: ModuleType) -> None:
                execute(module)
                self.then(module)

            spec.loader = copy.copy(spec.loader)
            spec.loader.exec_module = execute_then_patch  # type: ignore[method-assign]
        return spec


Patch = Union[Set, Wrap, SetItem, Finder, OnImport]

_lock = threading.RLock()
_groups: dict[str, tuple[list[str], ExitStack]] = {}


def apply(group: str, patches: Iterable[Patch]) -> None:
    """Applies all of `patches` or none. A group that is already active is left as it is."""
    with _lock, ExitStack() as on_failure:
        if group in _groups:
            return
        checked = [each.checked() if isinstance(each, Wrap) else each for each in patches]
        for patch in checked:
            patch.apply(on_failure)
        _groups[group] = [patch.name for patch in checked], on_failure.pop_all()


def undo(group: str) -> None:
    with _lock:
        if group in _groups:
            _groups.pop(group)[1].close()


def active() -> dict[str, list[str]]:
    """The patched names of each active group."""
    with _lock:
        return {group: list(names) for group, (names, _) in _groups.items()}
