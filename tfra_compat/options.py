"""What the user can ask for, checked once and resolved per table.

An option is a field of `TableOptions` or of `Options`, which gives its default and its check. The
keys of the config file and the flags of `tfra-compat run` follow from these fields.
"""

from __future__ import annotations

import dataclasses
import numbers
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Union

from tfra_compat import storage_location
from tfra_compat.storage_location import StorageLocation

Patterns = Union[str, "re.Pattern[str]", Iterable[Union[str, "re.Pattern[str]"]], None]

EXPORT_DTYPES = ("float16", "bfloat16", "int8")
COLLISION_FREE = "collision_free"
_KEYWORDS_ONLY = {"kw_only": True} if sys.version_info >= (3, 10) else {}
_REGULARIZE_MODES = ("all", "touched")
_NOT_IN_REDIS = ("admit_after", "export_dtype")
_NOT_ON_GPU = ("admit_after", "expire_after_steps")


def _shown(value: object) -> str:
    return storage_location.hide_urls(repr(value))


def _option(default: object, check: Callable[[str, Any], Any], **metadata: object) -> Any:
    """`check(name, value)` returns the value to keep. With `help`, the option is also a flag."""
    return dataclasses.field(default=default, metadata={"check": check, **metadata})


def _checked(field: dataclasses.Field, value: object) -> Any:
    is_unset = value is None and field.default is None
    return None if is_unset else field.metadata["check"](field.name, value)


def _flag(default: bool | None, **metadata: object) -> Any:
    def check(name: str, value: object) -> bool:
        if not isinstance(value, bool):
            allowed = "True, False or None" if default is None else "True or False"
            raise TypeError(f"{name} must be {allowed}, not {value!r}")
        return value

    return _option(default, check, **metadata)


def _choice(default: str | None, choices: tuple[str, ...], **metadata: object) -> Any:
    def check(name: str, value: object) -> str:
        if not (isinstance(value, str) and value in choices):
            *others, last = map(repr, choices)
            raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
        return value

    return _option(default, check, choices=choices, **metadata)


def _strictness(name: str, value: object) -> bool | str:
    if isinstance(value, bool) or (isinstance(value, str) and value == COLLISION_FREE):
        return value
    raise TypeError(f"{name} must be True or False, or {COLLISION_FREE!r}, not {value!r}")


def _count(largest: int) -> Any:
    """`largest` is what the table's counter can hold."""

    def check(name: str, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if not 1 <= int(value) <= largest:
            raise ValueError(
                f"{name} must be from 1 to {largest:,}, not {value}. Leave it out to turn it off"
            )
        return int(value)

    return _option(None, check)


def _periods(name: str, value: Any) -> tuple[int, ...]:
    listed: list[Any] = list(value) if isinstance(value, (list, tuple, set, frozenset)) else [None]
    if any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in listed):
        raise TypeError(f"{name} must be a list of integers, such as [24], not {value!r}")
    if min(listed, default=1) < 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}")
    return tuple(sorted(set(map(int, listed))))


def _compile(option: str, pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern, (str, re.Pattern)):
        raise TypeError(f"{option} takes regular expressions on variable names, not {pattern!r}")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{option}: {pattern!r} is not a regular expression: {error}") from None


def _compile_all(option: str, patterns: Patterns) -> tuple[re.Pattern[str], ...]:
    if patterns is None:
        return ()
    if isinstance(patterns, (str, bytes)) or not isinstance(patterns, Iterable):
        return (_compile(option, patterns),)
    return tuple(_compile(option, pattern) for pattern in patterns)


def _compile_tables(option: str, tables: object) -> tuple[tuple[re.Pattern[str], Any], ...]:
    if tables is None:
        return ()
    if not isinstance(tables, Mapping):
        raise TypeError(f"tables must map regexes to TableOptions, not be {_shown(tables)}")
    for pattern, options in tables.items():
        if not isinstance(options, TableOptions):
            raise TypeError(f"tables[{pattern!r}] must be a TableOptions, not {_shown(options)}")
    return tuple((_compile(option, pattern), options) for pattern, options in tables.items())


@dataclasses.dataclass(frozen=True, **_KEYWORDS_ONLY)
class TableOptions:
    """Options for the tables that one regex selects. `None` defers to `install`'s value.

    Args:
      keep_buckets: True keeps every hash bucket. False removes them from string hashes, hashed
        crosses and `ids % n`, also inside tf.data.
      periods: The `n` of each `ids % n` that stays under `keep_buckets=False`, such as `[24]` for
        the hour of the day.
      lazy_adam: True makes Adam move only the rows in the batch.
      regularize: "all" applies a whole-table L1 or L2 penalty to every row, as stock TensorFlow
        does. "touched" applies it to the rows in the batch, which is faster.
      negative_ids: True makes a negative id an ordinary key, whatever `out_of_range` says.
      out_of_range: What an id outside the declared rows does. "key" gives it a row of its own,
        unless it is negative, which is an error. "error" fails the step. "zeros" reads zeros and
        drops its updates. None does as the restored table did, and otherwise takes "zeros" where
        stock TensorFlow would look rows up on a GPU, and "key" elsewhere.
      storage: Where the rows are kept: "memory", "gpu", or a Redis URL such as
        "redis://host:port/db". A password in it is never shown or stored.
      gpu_memory_bytes: With storage="gpu", the rows and slots past this many bytes go to host
        memory. By default all tables on a GPU share half of its memory.
      admit_after: A key gets its own row at this many training steps that update it.
      expire_after_steps: A row that is not updated for this many global steps is removed.
      max_rows: The most rows that training may add, over all partitions.
      evict: Which rows make room under `max_rows`: "lru", those updated least recently, or
        "lfu", those updated least often.
      export_dtype: "float16", "bfloat16" or "int8" shrinks the rows in a SavedModel. None keeps
        them exact.
      asynchronous: In a Horovod job, True lets each rank apply its own gradients to a table on
        parameter servers, while the other weights stay all-reduced.
      reshard: "mod" or "div" restores each id's own row from a checkpoint that was trained with
        that strategy. "never" keeps rows at their positions, as stock TensorFlow does. None goes
        by id only where the checkpoint shows that this graph looks it up as it was trained.
      strict: True makes it an error if the table stays static, and "collision_free" also if its
        values may share rows.
    """

    keep_buckets: bool | None = _flag(None)
    periods: Iterable[int] | None = _option(None, _periods)
    lazy_adam: bool | None = _flag(None)
    regularize: str | None = _choice(None, _REGULARIZE_MODES)
    negative_ids: bool = _flag(False)
    out_of_range: str | None = _choice(None, ("key", "error", "zeros"))
    # With Any, type checkers accept the plain string that callers give.
    storage: StorageLocation | Any = dataclasses.field(
        default="memory", metadata={"check": lambda _, url: storage_location.parse(url)}
    )
    gpu_memory_bytes: int | None = _count(2**48)
    admit_after: int | None = _count(2**16 - 1)
    expire_after_steps: int | None = _count(2**48)
    max_rows: int | None = _count(2**48)
    evict: str = _choice("lru", ("lru", "lfu"))
    export_dtype: str | None = _choice(None, EXPORT_DTYPES)
    asynchronous: bool = _flag(False)
    reshard: str | None = _choice(None, ("mod", "div", "never"))
    strict: bool | str | None = _option(None, _strictness)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            vars(self)[field.name] = _checked(field, getattr(self, field.name))
        if self.evict != "lru" and self.max_rows is None:
            raise ValueError(
                f"evict={self.evict!r} needs max_rows, or nothing would ever be evicted"
            )
        if self.storage.is_redis:
            for name in _NOT_IN_REDIS:
                if getattr(self, name) is not None:
                    raise ValueError(f"Redis storage cannot honour {name}. Leave one of them out")
        if self.storage == "gpu":
            for name in _NOT_ON_GPU:
                if getattr(self, name) is not None:
                    raise ValueError(f"GPU storage cannot honour {name}. Leave one of them out")
        elif self.gpu_memory_bytes is not None:
            raise ValueError("gpu_memory_bytes needs storage='gpu'")


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `install`. Regexes match anywhere in a name, as `re.search` does."""

    include: tuple[re.Pattern[str], ...] | None = _option(
        None, _compile_all, metavar="RE", help="swap only names that match; repeatable"
    )
    exclude: tuple[re.Pattern[str], ...] = _option(
        (), _compile_all, metavar="RE", help="keep names that match static; repeatable"
    )
    strict: bool | str = _option(
        False,
        _strictness,
        help="fail when a selected table has to stay static",
        levels={COLLISION_FREE: "also fail when values may share a row in a selected table"},
    )
    keep_buckets: bool | None = _flag(
        None,
        help="by default, string hashes lose their buckets; the first flag keeps all buckets, and "
        "the second also removes those of crosses, of ids modulo a number and of hashes in tf.data",
    )
    lazy_adam: bool = _flag(False, help="let Adam move only the rows in the batch")
    regularize: str = _choice(
        "all",
        _REGULARIZE_MODES,
        help="'touched' applies a whole-table L1 or L2 penalty to the rows in the batch",
    )
    tables: tuple[tuple[re.Pattern[str], TableOptions], ...] = _option((), _compile_tables)
    incremental_saves: bool = _flag(
        False, help="save only the rows that changed since the last full save"
    )
    fuse: bool = _flag(True, help="keep the small ops around lookups and updates apart")

    @classmethod
    def create(cls, **arguments: Any) -> Options:
        """Raises TypeError or ValueError that names the option at fault."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        return cls(**{name: _checked(fields[name], value) for name, value in arguments.items()})

    @property
    def defaults(self) -> TableOptions:
        """What a table gets from the options that `TableOptions` has too."""
        names = {field.name for field in dataclasses.fields(TableOptions)}
        return TableOptions(**{name: value for name, value in vars(self).items() if name in names})

    def why_not_selected(self, name: str) -> str | None:
        for pattern in self.exclude:
            if pattern.search(name):
                return f"it matches exclude={pattern.pattern!r}"
        if self.include is not None and not any(pattern.search(name) for pattern in self.include):
            return "it matches no regex of include="
        return None

    def for_table(self, name: str) -> TableOptions:
        """The first entry of `tables` that matches, with the defaults filled in."""
        own = next((vars(value) for key, value in self.tables if key.search(name)), {})
        chosen = {key: value for key, value in own.items() if value is not None}
        return dataclasses.replace(self.defaults, **chosen)

    def may_remove_buckets(self) -> bool:
        overridden = any(options.keep_buckets is False for _, options in self.tables)
        return overridden or not self.keep_buckets

    def patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        """Every regex, with the name of the option that holds it."""
        return [
            *(("include", pattern) for pattern in self.include or ()),
            *(("exclude", pattern) for pattern in self.exclude),
            *(("tables", pattern) for pattern, _ in self.tables),
        ]
