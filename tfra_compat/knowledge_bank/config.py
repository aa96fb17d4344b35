"""What a bank holds, and how it learns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import numbers
from typing import Any

import numpy as np

_CHOICES = {
    "optimizer": ("sgd", "adagrad"),
    "sampler": ("uniform", "log_uniform"),
    "unique": (False, True),
    "similarity": ("dot", "cosine"),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of one bank.

    Attributes:
      dim: The number of float32 values in a row.
      initializer: What a key reads until it is written: a number, a row, or a TensorFlow
        initializer.
      optimizer: "sgd" or "adagrad".
      initial_accumulator: Where Adagrad's sum of squares starts.
      sampler: How negative keys are drawn: "uniform", or "log_uniform", which favours the keys
        that were written first.
      unique: Never draw a key twice for one example.
      similarity: What `top_k` ranks by: "dot" or "cosine".
    """

    dim: int
    initializer: Any = dataclasses.field(default=0.0, compare=False)
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    initial_accumulator: float = 0.1
    sampler: str = "uniform"
    unique: bool = True
    similarity: str = "dot"
    # Initializers do not compare by value, and this does, also between processes.
    _initial: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        check_count("dim", self.dim)
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in choices:
                raise ValueError(f"{field} must be one of {choices}, not {getattr(self, field)!r}.")
        for field in ("learning_rate", "initial_accumulator"):
            value = getattr(self, field)
            if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
                raise ValueError(f"{field} must be a positive number, not {value!r}.")
        if not callable(self.initializer):
            object.__setattr__(self, "initializer", _constant(self.initializer, self.dim))
        object.__setattr__(self, "_initial", _describe(self.initializer))


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be greater than zero, not {value}.")


def _constant(value: Any, dim: int) -> float | tuple[float, ...]:
    row = np.asarray(value)
    if row.dtype.kind not in "iuf" or row.shape not in ((), (dim,)):
        raise ValueError(
            f"initializer must be a number, {dim} numbers or an initializer, not {value!r}."
        )
    return tuple(map(float, row)) if row.ndim else float(row)


def _describe(initializer: Any) -> str:
    if not callable(initializer):
        return str(np.float32(initializer).tolist())
    if inspect.isclass(initializer):
        initializer = initializer()
    if isinstance(initializer, functools.partial):
        bound = [*initializer.args, *itertools.chain(*sorted(initializer.keywords.items()))]
        return f"{_describe(initializer.func)}{_plain(bound)}"
    name = getattr(initializer, "__qualname__", type(initializer).__name__)
    if name.endswith("<lambda>"):
        # Lambdas share their name, so what they call and the values in them must tell them apart.
        code, captured = initializer.__code__, inspect.getclosurevars(initializer).nonlocals
        values = [*code.co_consts, *(initializer.__defaults__ or ()), *captured.values()]
        return f"lambda{_plain([*code.co_names, *values])}"
    return f"{name}{initializer.get_config() if hasattr(initializer, 'get_config') else ''}"


def _plain(values: list[Any]) -> list[Any]:
    """Those that read the same in every process."""
    return [each for each in values if isinstance(each, (int, float, str))]
