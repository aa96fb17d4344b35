"""What the user can ask for, checked once and resolved per table."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Union

from tfra_compat import storage_location
from tfra_compat.storage_location import StorageLocation

Patterns = Union[str, "re.Pattern[str]", Iterable[Union[str, "re.Pattern[str]"]], None]

REGULARIZE_MODES = ("all", "touched")
EXPORT_DTYPES = ("float16", "bfloat16", "int8")
OUT_OF_RANGE_MODES = ("key", "error", "zeros")
EVICTION_ORDERS = ("lru", "lfu")
RESHARD_MODES = ("mod", "div", "never")
# What the table's counters can hold.
_LARGEST = {
    "admit_after": 2**16 - 1,
    "expire_after_steps": 2**48,
    "max_rows": 2**48,
    "gpu_memory_bytes": 2**48,
}
_NOT_IN_REDIS = ("admit_after", "expire_after_steps", "max_rows", "export_dtype")
_NOT_ON_GPU = ("admit_after", "expire_after_steps")


def _shown(value: object) -> str:
    return storage_location.hide_urls(repr(value))


def _check_flag(name: str, value: object, optional: bool = False) -> None:
    if not isinstance(value, bool) and not (optional and value is None):
        allowed = "True, False or None" if optional else "True or False"
        raise TypeError(f"{name} must be {allowed}, not {value!r}")


def _check_regularize(value: object) -> None:
    if value not in REGULARIZE_MODES:
        raise ValueError(f"regularize must be 'all' or 'touched', not {value!r}")


def _checked_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 1 <= int(value) <= _LARGEST[name]:
        raise ValueError(
            f"{name} must be from 1 to {_LARGEST[name]:,}, not {value}. Leave it out to turn it off"
        )
    return int(value)


def _check_evict(evict: object, max_rows: object) -> None:
    if not (isinstance(evict, str) and evict in EVICTION_ORDERS):
        raise ValueError(f"evict must be 'lru' or 'lfu', not {evict!r}")
    if evict != "lru" and max_rows is None:
        raise ValueError(f"evict={evict!r} needs max_rows, or nothing would ever be evicted")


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


@dataclasses.dataclass(frozen=True, init=False)
class TableOptions:
    """Options for the tables that one regex selects. `None` defers to `install`'s value.

    Args:
      keep_buckets: True keeps every hash bucket. False removes them from string hashes, hashed
        crosses and `ids % rows`.
      lazy_adam: True makes Adam move only the rows in the batch.
      regularize: "all" keeps a table static under a whole-table L1 or L2 penalty. "touched"
        applies the penalty to the rows in the batch.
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
    """

    keep_buckets: bool | None
    lazy_adam: bool | None
    regularize: str | None
    negative_ids: bool
    out_of_range: str | None
    storage: StorageLocation
    gpu_memory_bytes: int | None
    admit_after: int | None
    expire_after_steps: int | None
    max_rows: int | None
    evict: str
    export_dtype: str | None
    asynchronous: bool
    reshard: str | None

    def __init__(
        self,
        *,
        keep_buckets: bool | None = None,
        lazy_adam: bool | None = None,
        regularize: str | None = None,
        negative_ids: bool = False,
        out_of_range: str | None = None,
        storage: str = "memory",
        gpu_memory_bytes: int | None = None,
        admit_after: int | None = None,
        expire_after_steps: int | None = None,
        max_rows: int | None = None,
        evict: str = "lru",
        export_dtype: str | None = None,
        asynchronous: bool = False,
        reshard: str | None = None,
    ) -> None:
        _check_flag("keep_buckets", keep_buckets, optional=True)
        _check_flag("lazy_adam", lazy_adam, optional=True)
        _check_flag("negative_ids", negative_ids)
        _check_flag("asynchronous", asynchronous)
        _check_evict(evict, max_rows)
        if regularize is not None:
            _check_regularize(regularize)
        if out_of_range is not None and not (
            isinstance(out_of_range, str) and out_of_range in OUT_OF_RANGE_MODES
        ):
            raise ValueError(
                f"out_of_range must be 'key', 'error' or 'zeros', not {out_of_range!r}"
            )
        if export_dtype is not None and not (
            isinstance(export_dtype, str) and export_dtype in EXPORT_DTYPES
        ):
            raise ValueError(
                f"export_dtype must be 'float16', 'bfloat16' or 'int8', not {export_dtype!r}"
            )
        if reshard is not None and not (isinstance(reshard, str) and reshard in RESHARD_MODES):
            raise ValueError(f"reshard must be 'mod', 'div' or 'never', not {reshard!r}")
        vars(self).update(
            keep_buckets=keep_buckets,
            lazy_adam=lazy_adam,
            regularize=regularize,
            negative_ids=negative_ids,
            out_of_range=out_of_range,
            storage=storage_location.parse(storage),
            gpu_memory_bytes=_checked_count("gpu_memory_bytes", gpu_memory_bytes),
            admit_after=_checked_count("admit_after", admit_after),
            expire_after_steps=_checked_count("expire_after_steps", expire_after_steps),
            max_rows=_checked_count("max_rows", max_rows),
            evict=evict,
            export_dtype=export_dtype,
            asynchronous=asynchronous,
            reshard=reshard,
        )
        if self.storage.is_redis:
            for name in _NOT_IN_REDIS:
                if getattr(self, name) is not None:
                    raise ValueError(f"Redis storage cannot honour {name}. Leave one of them out")
        if self.storage == "gpu":
            for name in _NOT_ON_GPU:
                if getattr(self, name) is not None:
                    raise ValueError(f"GPU storage cannot honour {name}. Leave one of them out")
        elif gpu_memory_bytes is not None:
            raise ValueError("gpu_memory_bytes needs storage='gpu'")


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `install`. Regexes match anywhere in a name, as `re.search` does."""

    include: tuple[re.Pattern[str], ...] | None
    exclude: tuple[re.Pattern[str], ...]
    strict: bool
    defaults: TableOptions
    tables: tuple[tuple[re.Pattern[str], TableOptions], ...]
    incremental_saves: bool
    fuse: bool

    @classmethod
    def create(
        cls,
        include: Patterns = None,
        exclude: Patterns = None,
        strict: bool = False,
        keep_buckets: bool | None = None,
        lazy_adam: bool = False,
        regularize: str = "all",
        tables: Mapping[str, TableOptions] | None = None,
        incremental_saves: bool = False,
        fuse: bool = True,
    ) -> Options:
        """Raises TypeError or ValueError that names the option at fault."""
        _check_flag("strict", strict)
        _check_flag("incremental_saves", incremental_saves)
        _check_flag("fuse", fuse)
        _check_flag("lazy_adam", lazy_adam)
        _check_regularize(regularize)
        if tables is not None and not isinstance(tables, Mapping):
            raise TypeError(f"tables must map regexes to TableOptions, not be {_shown(tables)}")
        for pattern, options in (tables or {}).items():
            if not isinstance(options, TableOptions):
                raise TypeError(
                    f"tables[{pattern!r}] must be a TableOptions, not {_shown(options)}"
                )
        return cls(
            include=None if include is None else _compile_all("include", include),
            exclude=_compile_all("exclude", exclude),
            strict=strict,
            defaults=TableOptions(
                keep_buckets=keep_buckets, lazy_adam=lazy_adam, regularize=regularize
            ),
            tables=tuple((_compile("tables", key), value) for key, value in (tables or {}).items()),
            incremental_saves=incremental_saves,
            fuse=fuse,
        )

    def why_not_selected(self, name: str) -> str | None:
        for pattern in self.exclude:
            if pattern.search(name):
                return f"it matches exclude={pattern.pattern!r}"
        if self.include is not None and not any(pattern.search(name) for pattern in self.include):
            return "it matches no regex of include="
        return None

    def for_table(self, name: str) -> TableOptions:
        """The first entry of `tables` that matches, with the defaults filled in."""
        own = next((value for key, value in self.tables if key.search(name)), self.defaults)
        chosen = {key: value for key, value in vars(own).items() if value is not None}
        return dataclasses.replace(self.defaults, **chosen)

    def may_remove_buckets(self) -> bool:
        overridden = any(options.keep_buckets is False for _, options in self.tables)
        return overridden or not self.defaults.keep_buckets

    def patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        """Every regex, with the name of the option that holds it."""
        return [
            *(("include", pattern) for pattern in self.include or ()),
            *(("exclude", pattern) for pattern in self.exclude),
            *(("tables", pattern) for pattern, _ in self.tables),
        ]
