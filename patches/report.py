"""Tells the user what was swapped: once in the log, and on request for the report."""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tfra_compat.options import Options
from tfra_compat.records import MODES, TableRecord

_log = logging.getLogger("tfra_compat")
_lock = threading.RLock()
# By mode and decision.
_seen: dict[tuple[str, tuple[str, bool, bool]], TableRecord] = {}
# By table, the decision that the log gave last.
_logged: dict[str, tuple[str, bool, bool]] = {}
_graph_numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_next_graph_number = itertools.count(1)
_warned: set[Hashable] = set()


def seen_records() -> list[TableRecord]:
    """The records of every graph that a Session ran.

    A table that several graphs of one mode decided alike appears once.
    """
    with _lock:
        return list(_seen.values())


def start() -> None:
    """Begins a run: forgets earlier records, and makes sure that the log is visible."""
    global _next_graph_number
    with _lock:
        _seen.clear()
        _logged.clear()
        _graph_numbers.clear()
        _next_graph_number = itertools.count(1)
        _warned.clear()
    if not _log.handlers and _log.level == logging.NOTSET:
        # The root logger hides INFO by default, and this notice must not be missed.
        _log.addHandler(logging.StreamHandler())
        _log.setLevel(logging.INFO)
        _log.propagate = False


def announce(
    records: Sequence[TableRecord], options: Options, graph: object = None
) -> list[TableRecord]:
    """Logs what is new about the tables of one graph, and returns the new records."""
    with _lock:
        title = _title(records, graph) if records else ""
        news = [each for each in records if _key(each) not in _seen]
        if not news:
            return []
        _seen.update((_key(each), each) for each in news)
        changed = [each for each in records if _logged.get(each.name) != _decision(each)]
        _logged.update((each.name, _decision(each)) for each in changed)
        _log.info("\n".join([title, *_lines(changed)]))
        for subject, message in _idle_regexes(options, sorted(_logged)):
            warn_once(subject, message)
        return news


def withdraw(records: Iterable[TableRecord]) -> None:
    with _lock:
        for record in records:
            _seen.pop(_key(record), None)


def warn_once(subject: Hashable, message: str) -> None:
    say_once(subject, message, logging.WARNING)


def say_once(subject: Hashable, message: str, level: int = logging.INFO) -> None:
    with _lock:
        if subject not in _warned:
            _warned.add(subject)
            _log.log(level, "tfra_compat: %s", message)


def warn_of_dropped_options(earlier: Options, later: Options) -> None:
    """A script that calls `install` may not know what its command line asked for."""
    default, before, after = map(vars, (Options(), earlier, later))
    if dropped := [name for name in default if before[name] != default[name] == after[name]]:
        warn_once(
            tuple(dropped),
            "install() replaces the options of `tfra-compat run` or of an earlier call, and so "
            f"drops {', '.join(dropped)}",
        )


def _idle_regexes(options: Options, names: list[str]) -> Iterator[tuple[Hashable, str]]:
    for option, pattern in options.patterns():
        if not any(map(pattern.search, names)):
            message = f"the regex {pattern.pattern!r} in {option} matches no looked-up variable"
            yield (option, pattern), f"{message}. There are: {', '.join(names)}"
    left = set(names)
    for pattern, _ in options.tables:
        matched = set(filter(pattern.search, names))
        if matched and matched.isdisjoint(left):
            message = (
                f"the regex {pattern.pattern!r} in tables has no effect: an earlier one matches "
                f"{', '.join(sorted(matched))}, and only the first counts"
            )
            yield ("shadowed", pattern), message
        left -= matched


def _decision(record: TableRecord) -> tuple[str, bool, bool]:
    return record.name, record.dynamic, record.collision_free


def _key(record: TableRecord) -> tuple[str, tuple[str, bool, bool]]:
    return record.mode, _decision(record)


def _title(records: Sequence[TableRecord], graph: object) -> str:
    swapped = sum(record.dynamic for record in records)
    title = f"tfra_compat: swapped {swapped} of {len(records)} tables"
    if mode := records[0].mode:
        return f"{title} for {MODES.get(mode, mode)}"
    if graph is not None and graph not in _graph_numbers:
        _graph_numbers[graph] = next(_next_graph_number)
    number = 1 if graph is None else _graph_numbers[graph]
    return title if number == 1 else f"{title} in graph {number}"


def _lines(records: Sequence[TableRecord]) -> Iterator[str]:
    width = max((len(record.name) for record in records), default=0)
    for record in records:
        state = "dynamic" if record.dynamic else "static"
        yield f"  {record.name:<{width}}  {state:<7}  {record.reason}"
