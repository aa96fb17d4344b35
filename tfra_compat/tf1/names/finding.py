"""Finds the object that has the meaning which a name had in TensorFlow 1.15."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import tensorflow
import tensorflow.compat.v1 as v1

from tfra_compat.tf1.names import errors, listing, moved

LOST: Any = object()

# In 1.15 these held the very classes of `tf.keras`, `tf.layers` and `tf.nn.rnn_cell`. Today they
# hold a second, old copy of Keras, with a learning phase and a Layer class of its own. A model
# that mixes the two copies runs, but never updates the other copy's batch norm.
_SECOND_KERAS = re.compile(r"tensorflow\.python\.(keras|layers|ops\.rnn_cell(_impl)?)(\.|$)")
_KERAS = "tensorflow.python.keras"


class Gone(ModuleType):
    """The base class of what stands in for a module that TensorFlow no longer has."""


def holds_second_keras(module: str) -> bool:
    return bool(_SECOND_KERAS.match(module))


@functools.cache
def find(module: str, name: str) -> Any:
    """1.15's `module.name`, wherever it is today, or LOST. A module is given as its `Named`."""
    entry = listing.entries(module).get(name)
    if entry is None:
        return _module(f"{module}.{name}") if listing.has(module, name) else LOST
    if entry.is_module:
        return _module(f"{entry.home}.{entry.name}")
    if (entry.home, entry.name) == (module, name):
        return _first(_candidates(module, name, entry.paths))
    in_place = _attribute(entry.home, entry.name)
    if in_place is not LOST and not holds_second_keras(entry.home):
        return in_place
    return _first([find(entry.home, entry.name), in_place])


class Named(str):
    """The name of a module that is gone, of which something is left."""


@functools.cache
def is_partly_left(module: str) -> bool:
    """Whether a module that is gone would have anything to offer."""
    return any(
        find(module, name) is not LOST
        for name, entry in listing.entries(module).items()
        # Nearly every file imports modules and decorators for its own use.
        if not entry.is_module and (entry.home == module or ".python.util." not in entry.home)
    ) or any(_module(child) is not LOST for child in listing.children(module))


@functools.cache
def provided(module: str) -> dict[str, Any]:
    """What contrib/tree.py puts in a module of tf.contrib. A dictionary is a module in it."""
    if not errors.is_contrib(module):
        return {}
    # Late, because it imports tf-slim and Estimator.
    found = importlib.import_module("tfra_compat.tf1.contrib.tree").contrib()
    for part in module.split(".")[2:]:
        found = found.get(part) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def _candidates(module: str, name: str, paths: list[str]) -> Iterator[Any]:
    yield from map(_public, paths)
    if name in moved.CHANGED:
        return
    for home, new_name in moved.places(module, name):
        if home.startswith(_KERAS):
            yield _in_keras(home, new_name)
        yield _attribute(home, new_name)
    if module.startswith(_KERAS):
        yield _in_keras(module, name)


def _public(path: str) -> Any:
    if path.startswith("contrib."):
        module, _, name = f"tensorflow.{path}".rpartition(".")
        return provided(module).get(name, LOST)
    found = tensorflow if path.startswith("compat.v2.") else v1
    for part in path.split("."):
        found = getattr(found, part, LOST)
    return found


def _in_keras(module: str, name: str) -> Any:
    """From the same file of the Keras that `tf.keras` is, if it is made there."""
    package = v1.keras.layers.InputSpec.__module__.removesuffix(".engine.input_spec")
    home = package + module.removeprefix(_KERAS)
    found = _attribute(home, name)
    return found if not callable(found) or getattr(found, "__module__", home) == home else LOST


def _module(name: str) -> Any:
    if found := _import(name):
        return found
    return Named(name) if provided(name) or is_partly_left(name) else LOST


def _attribute(module: str, name: str) -> Any:
    found = _import(module)
    try:
        return getattr(found, name) if found else LOST
    except (AttributeError, ImportError):
        # Some modules import a name when it is asked for, from a Keras that is not there.
        return LOST


def _import(name: str) -> ModuleType | None:
    """The installed module of that name."""
    if errors.is_contrib(name):
        return None
    try:
        found = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None
    return None if isinstance(found, Gone) else found


def _first(candidates: Iterable[Any]) -> Any:
    return next((each for each in candidates if each is not LOST), LOST)
