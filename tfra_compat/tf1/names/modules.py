"""Has TensorFlow's modules answer to 1.15's names, and stands in for the modules that are gone.

A module gets a `__getattr__`, not the names themselves. So nothing is looked up at the start,
TensorFlow's own code sees no change, and `tfra_compat.install`, which sets some of the same
names, can be undone before or after this.
"""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensorflow.python.training import saver
from tensorflow.python.training.saving import saveable_object_util

from tfra_compat.patches import ledger
from tfra_compat.tf1.names import askers, errors, finding, listing
from tfra_compat.tf1.names.finding import LOST

_GROUP = "tf1"
_PRIVATE = re.compile(r"tensorflow\.python(\.|$)")
# The generated modules behind `tf.compat.v1`, up to their path in it.
_PUBLIC = re.compile(r"(tensorflow(\._api\.v2)?\.compat\.v1|[\w.]+\.api\._v1)(?=\.)")


def install(undo: ExitStack) -> None:
    finder = _Finder(undo.enter_context(ExitStack()))
    ledger.apply(
        _GROUP,
        [
            ledger.Finder(finder),
            # Programs still call what 1.12 had here.
            ledger.Set(
                saver.BaseSaverBuilder,
                "OpListToDict",
                staticmethod(saveable_object_util.op_list_to_dict),
            ),
        ],
    )
    undo.callback(ledger.undo, _GROUP)
    undo.callback(_forget_stand_ins)
    for name in list(sys.modules):
        finder.teach(name)


def look_up(module: str, name: str) -> Any:
    """1.15's `module.name`, or LOST."""
    found = finding.find(module, name)
    return stand_in(str(found)) if isinstance(found, finding.Named) else found


@functools.cache
def stand_in(name: str) -> ModuleType:
    module = _StandIn(name)
    vars(module).update(__path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    for key, value in finding.provided(name).items():
        # Upper-case dictionaries are constants, such as OPTIMIZER_CLS_NAMES.
        is_module = isinstance(value, dict) and not key.isupper()
        vars(module)[key] = stand_in(f"{name}.{key}") if is_module else value
    return module


class _StandIn(finding.Gone):
    def __getattr__(self, name: str) -> Any:
        module = self.__name__
        if name == "__all__":
            return _for_star(module, vars(self))
        if (found := look_up(module, name)) is not LOST:
            return found
        if errors.is_contrib(module) or listing.has(module, name):
            raise errors.for_attribute(module, name, askers.asker())
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the file arg_scope.py must not hide the function of that name in its package.
        if not askers.is_import_machinery(askers.asker()):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        files = [child.rpartition(".")[2] for child in listing.children(self.__name__)]
        return _for_star(self.__name__, vars(self), files)


def _for_star(module: str, present: Iterable[str], more: Iterable[str] = ()) -> list[str]:
    old = [name for name in (*listing.entries(module), *more) if not name.startswith("_")]
    names = {name for name in present if not name.startswith("_")}
    return sorted(names | {name for name in {*old} - names if look_up(module, name) is not LOST})


def _forget_stand_ins() -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is _StandIn:
            del sys.modules[name]
            parent, _, last = name.rpartition(".")
            if type(owner := sys.modules.get(parent)) not in (_StandIn, type(None)):
                vars(owner).pop(last, None)


def _name_in_1_15(name: str) -> str | None:
    if public := _PUBLIC.match(name):
        return "tensorflow" + name[public.end() :]
    return name if _PRIVATE.match(name) else None


def _fall_back(module: ModuleType, old_name: str) -> ledger.Set:
    previous = vars(module).get("__getattr__")

    def get(name: str) -> Any:
        asker = askers.asker()
        is_ours = askers.wants_old_names(asker)
        if is_ours and name == "__all__":
            return _for_star(old_name, vars(module))
        is_ours = is_ours and not name.startswith("__") and listing.has(old_name, name)
        if is_ours and (found := look_up(old_name, name)) is not LOST:
            return found
        try:
            if previous is not None:
                return previous(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        except AttributeError:
            if is_ours:
                raise errors.for_attribute(old_name, name, asker) from None
            raise

    return ledger.Set(module, "__getattr__", get)


def _preferring_tf_keras(module: ModuleType, old_name: str) -> type:
    """A class for a module of the second Keras, which gives the user's code the first one's."""
    stock: Any = type(module)
    contents = dict(vars(module))

    class Module(stock):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            # Not what the program has put there itself.
            if name.startswith("__") or contents.get(name, LOST) is not value:
                return value
            asker = askers.asker()
            if askers.is_import_machinery(asker) or not askers.is_user(askers.module_of(asker)):
                return value
            found = look_up(old_name, name)
            return value if found is LOST else found

    return Module


class _Finder:
    """Teaches each module when it is imported, and gives TF1 source the modules that are gone."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def teach(self, name: str) -> None:
        old_name, module = _name_in_1_15(name), sys.modules.get(name)
        if old_name is None or module is None:
            return
        # A public module is wrapped, and the wrapper asks it for what it lacks.
        module = vars(module).get("_tfmw_wrapped_module", module)
        _fall_back(module, old_name).apply(self._undo)
        if finding.holds_second_keras(old_name):
            self._undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = _preferring_tf_keras(module, old_name)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _name_in_1_15(name):
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            specs = (
                each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec")
            )
            if spec := next(filter(None, specs), None):
                return self._teaching(spec)
        return self._standing_in(name) if name.startswith("tensorflow.") else None

    def _standing_in(self, name: str) -> ModuleSpec | None:
        """imports.py has been asked first, and serves the public modules that are left."""
        asker = askers.asker(behind_imports=True)
        # A library that tries an old path wants to learn which TensorFlow this is.
        is_ours = errors.is_contrib(name) or (
            askers.wants_old_names(asker)
            and name.split(".")[1] not in ("compat", "lite")
            and name in listing.modules()
        )
        if not is_ours:
            return None
        if finding.is_partly_left(name):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if askers.module_of(asker) == "importlib.util":
            # The program only asks whether the module exists.
            return None
        parent, _, last = name.rpartition(".")
        raise ModuleNotFoundError(errors.message(parent, last), name=name)

    def _teaching(self, spec: ModuleSpec) -> ModuleSpec:
        if spec.loader:
            execute = spec.loader.exec_module

            def execute_then_teach(module: ModuleType) -> None:
                execute(module)
                self.teach(spec.name)

            spec.loader = copy.copy(spec.loader)
            spec.loader.exec_module = execute_then_teach  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = stand_in(placeholder.__name__)
