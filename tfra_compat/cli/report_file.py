"""The file behind `--report`. Each process of a run adds its own records as it ends."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import sys
from typing import IO, Any

from tfra_compat.cli import exits
from tfra_compat.cli.errors import UsageError
from tfra_compat.patches import report


def create(path: str) -> str:
    """Starts an empty report. Returns a path that outlasts a change of directory."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"cannot write the report {path!r}: it is not a regular file")
    try:
        with open(path, "w+", encoding="utf-8") as file:
            _write(file, [])
    except OSError as error:
        raise UsageError(f"cannot write the report {path!r}: {error.strerror}") from None
    return os.path.realpath(path)


def update_at_exit(path: str) -> None:
    exits.at_exit(lambda: _update(path))


def _update(path: str) -> None:
    records = [dataclasses.asdict(record) for record in report.seen_records()]
    try:
        # Scripts often empty their output folder first, so the file may be gone.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "a+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            text = file.read()
            tables = json.loads(text)["tables"] if text else []
            file.truncate(0)
            _write(file, _distinct(tables + records))
    except (OSError, ValueError, LookupError, TypeError) as error:
        print(f"tfra-compat: cannot update the report {path!r}: {error!r}", file=sys.stderr)


def _distinct(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of the graphs that decided a table alike, the first speaks for all."""
    found: dict[tuple[str, bool, bool], dict[str, Any]] = {}
    for each in records:
        found.setdefault((each["name"], each["dynamic"], each["collision_free"]), each)
    return list(found.values())


def _write(file: IO[str], tables: list[dict[str, Any]]) -> None:
    file.write(json.dumps({"tables": tables}, indent=2) + "\n")
