"""The one place that assigns to TensorFlow's attributes, and undoes it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_ABSENT = object()


class PatchError(RuntimeError):
    """TensorFlow's internals are not the ones that a patch was written for."""


def require(owner: Any, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    """The function `owner.name`, if its parameters begin with `parameters`."""
    original = getattr(owner, name, None)
    target = f"{owner.__name__}.{name}"
    if not callable(original):
        raise PatchError(f"this TensorFlow has no {target}; nothing was patched")
    found = list(inspect.signature(original).parameters)
    if found[: len(parameters)] != list(parameters):
        raise PatchError(
            f"{target} takes {found}, where tfra_compat expects {list(parameters)}; "
            "nothing was patched"
        )
    return original


@dataclasses.dataclass(frozen=True)
class Wrap:
    """Replaces the function `owner.name` with `wrapper(original, *args, **kwargs)`.

    The original's parameters must begin with `parameters`: those that the wrapper relies on.
    """

    owner: Any
    name: str
    parameters: Sequence[str]
    wrapper: Callable[..., Any]

    def replacement(self) -> Any:
        original = require(self.owner, self.name, self.parameters)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        return patched


@dataclasses.dataclass(frozen=True)
class Set:
    """Sets `owner.name`, which need not exist yet."""

    owner: Any
    name: str
    value: Any

    def replacement(self) -> Any:
        return self.value


_lock = threading.RLock()
_undo_by_group: dict[str, list[tuple[Any, str, Any]]] = {}


def apply(group: str, patches: Iterable[Wrap | Set]) -> None:
    """Applies all of `patches` or none. A group that is already active is left as it is."""
    with _lock:
        if group in _undo_by_group:
            return
        checked = [(patch.owner, patch.name, patch.replacement()) for patch in patches]
        previous = _undo_by_group[group] = []
        try:
            for owner, name, value in checked:
                old = vars(owner).get(name, _ABSENT)
                setattr(owner, name, value)
                previous.append((owner, name, old))
        except BaseException:
            undo(group)
            raise


def undo(group: str) -> None:
    with _lock:
        for owner, name, old in reversed(_undo_by_group.pop(group, [])):
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)


def active() -> dict[str, list[str]]:
    """The patched names of each active group."""
    with _lock:
        return {
            group: [f"{owner.__name__}.{name}" for owner, name, _ in entries]
            for group, entries in _undo_by_group.items()
        }
