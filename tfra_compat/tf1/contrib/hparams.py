"""`tf.contrib.training.HParams`."""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

__all__ = ["HParams"]

_ASSIGNMENT = re.compile(
    r"(?P<name>[a-zA-Z][\w.]*)\s*=\s*(?:(?P<one>[^,\[]*)|\[(?P<many>[^\]]*)\])(?:$|,\s*)"
)
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


class _Kind(NamedTuple):
    type: type
    is_list: bool


class HParams:
    """Hyperparameters as attributes. Each keeps the type of its first value."""

    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def is not None:
            raise NotImplementedError(
                "tfra_compat's HParams cannot honour hparam_def: TensorFlow 2 has no such proto. "
                "Use to_json and parse_json"
            )
        self._kinds: dict[str, _Kind] = {}
        self._model_structure = model_structure
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(f"the hyperparameter name {name!r} is taken")
        is_list = isinstance(value, (list, tuple))
        if is_list and not value:
            raise ValueError(f"the list {name!r} is empty, so its type is unknown")
        self._kinds[name] = _Kind(type(value[0] if is_list else value), is_list)
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        setattr(self, name, self._converted(name, value))

    def del_hparam(self, name: str) -> None:
        if name in self._kinds:
            delattr(self, name)
            del self._kinds[name]

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> HParams:
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def parse(self, values: str) -> HParams:
        """Overrides from text such as `rate=0.1,layers=[64,32],train=false`."""
        parsed: dict[str, Any] = {}
        position = 0
        while position < len(values):
            match = _ASSIGNMENT.match(values, position)
            if match is None:
                raise ValueError(f"expected name=value or name=[a,b] at {values[position:]!r}")
            position = match.end()
            name = match["name"]
            if name not in self._kinds:
                raise ValueError(f"unknown hyperparameter {name!r}; there are {list(self._kinds)}")
            if name in parsed:
                raise ValueError(f"the hyperparameter {name!r} is set twice in {values!r}")
            if match["many"] is None:
                parsed[name] = self._parsed(name, match["one"])
            else:
                items = re.findall("[^ ,]+", match["many"])
                parsed[name] = [self._parsed(name, item) for item in items]
        return self.override_from_dict(parsed)

    def parse_json(self, values_json: str) -> HParams:
        return self.override_from_dict(json.loads(values_json))

    def to_json(
        self,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._kinds}

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self._kinds:
            return default
        if default is not None:
            self._converted(key, default)  # A default of the wrong type is an error.
        return getattr(self, key)

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._kinds

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"

    def _parsed(self, name: str, text: str) -> Any:
        wanted = self._kinds[name].type
        try:
            if wanted is bool:
                return _BOOLEANS[text] if text in _BOOLEANS else bool(int(text))
            return wanted(text)
        except (TypeError, ValueError):
            raise ValueError(
                f"the hyperparameter {name!r} holds {wanted.__name__}, which {text!r} is not"
            ) from None

    def _converted(self, name: str, value: Any) -> Any:
        wanted, is_list = self._kinds[name]
        items = value if isinstance(value, list) else [value]
        if is_list != isinstance(value, list) or not all(_fits(item, wanted) for item in items):
            held = f"a list of {wanted.__name__}" if is_list else wanted.__name__
            raise ValueError(f"the hyperparameter {name!r} holds {held}, which {value!r} is not")
        items = [item if wanted in (type(item), type(None)) else wanted(item) for item in items]
        return items if is_list else items[0]


def _fits(value: Any, wanted: type) -> bool:
    """Whether `value` converts with no loss: an int to a float, but not the reverse."""
    if wanted is type(None):
        return True
    if issubclass(wanted, bool) != isinstance(value, bool):
        return False
    families: tuple[Any, ...] = ((str, bytes), numbers.Integral, numbers.Number)
    return all(isinstance(value, family) for family in families if issubclass(wanted, family))
