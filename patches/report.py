"""Tells the user what was swapped: once in the log, and on request for the report."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Sequence

from tfra_compat.options import Options
from tfra_compat.records import TableRecord

_log = logging.getLogger("tfra_compat")
_lock = threading.Lock()
_seen: dict[tuple[str, bool, bool], TableRecord] = {}
_warned_patterns: set[tuple[str, re.Pattern[str]]] = set()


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
        _warned_patterns.clear()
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
        for option, pattern in options.patterns():
            if (option, pattern) not in _warned_patterns and not any(map(pattern.search, names)):
                _warned_patterns.add((option, pattern))
                _log.warning(
                    "tfra_compat: the regex %r in %s matches no looked-up variable. There are: %s",
                    pattern.pattern,
                    option,
                    ", ".join(names),
                )


def _format(records: Sequence[TableRecord]) -> str:
    swapped = sum(record.dynamic for record in records)
    width = max(len(record.name) for record in records)
    lines = [f"tfra_compat: swapped {swapped} of {len(records)} tables"]
    for record in records:
        state = "dynamic" if record.dynamic else "static"
        lines.append(f"  {record.name:<{width}}  {state:<7}  {record.reason}")
    return "\n".join(lines)
