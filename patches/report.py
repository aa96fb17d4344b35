"""Tells the user what was swapped: once in the log, and on request for the report."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable, Iterator, Sequence

from tfra_compat.options import Options
from tfra_compat.records import TableRecord

_log = logging.getLogger("tfra_compat")
_lock = threading.RLock()
_seen: dict[tuple[str, bool, bool], TableRecord] = {}
_warned: set[Hashable] = set()


def seen_records() -> list[TableRecord]:
    """The records of every graph that a Session ran.

    A table that several graphs decided alike appears once.
    """
    with _lock:
        return list(_seen.values())


def start() -> None:
    """Begins a run: forgets earlier records, and makes sure that the log is visible."""
    with _lock:
        _seen.clear()
        _warned.clear()
    if not _log.handlers and _log.level == logging.NOTSET:
        # The root logger hides INFO by default, and this notice must not be missed.
        _log.addHandler(logging.StreamHandler())
        _log.setLevel(logging.INFO)
        _log.propagate = False


def announce(records: Sequence[TableRecord], options: Options) -> None:
    """Logs those of `records` that say something new."""
    with _lock:
        keyed = {(each.name, each.dynamic, each.collision_free): each for each in records}
        news = {key: record for key, record in keyed.items() if key not in _seen}
        if not news:
            return
        _seen.update(news)
        _log.info(_format(list(news.values())))
        names = sorted({name for name, _, _ in _seen})
        for subject, message in _idle_regexes(options, names):
            warn_once(subject, message)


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


def _format(records: Sequence[TableRecord]) -> str:
    swapped = sum(record.dynamic for record in records)
    width = max(len(record.name) for record in records)
    lines = [f"tfra_compat: swapped {swapped} of {len(records)} tables"]
    for record in records:
        state = "dynamic" if record.dynamic else "static"
        lines.append(f"  {record.name:<{width}}  {state:<7}  {record.reason}")
    return "\n".join(lines)
