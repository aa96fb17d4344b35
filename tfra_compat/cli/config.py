"""The options of `install` as plain data: read from TOML, checked, and turned into arguments."""

from __future__ import annotations

import dataclasses
import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tfra_compat.cli.errors import UsageError
from tfra_compat.options import Options, TableOptions
from tfra_compat.storage_location import hide_urls

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KEYS = tuple(field.name for field in dataclasses.fields(Options))
_TABLE_KEYS = tuple(field.name for field in dataclasses.fields(TableOptions))


def load(path: str) -> dict[str, Any]:
    """The checked contents of a config file."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        raise UsageError(f"cannot read the config {path!r}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8; save the file as UTF-8"
        raise UsageError(f"in the config {path!r}: {cause}") from None
    try:
        options = _parse(text)
        check(options)
    except UsageError as error:
        raise UsageError(f"in the config {path!r}: {hide_urls(str(error))}") from None
    return options


def check(options: Mapping[str, Any]) -> None:
    """Raises the UsageError that names whatever `install` would refuse."""
    try:
        Options.create(**install_arguments(options))
    except (TypeError, ValueError) as error:
        raise UsageError(_in_toml_terms(error)) from None


def install_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(options)
    sections = arguments.pop("tables", {})
    _check_keys(arguments, KEYS)
    if not isinstance(sections, dict):
        raise UsageError(f"tables takes [tables.'regex'] sections, not {sections!r}")
    arguments["tables"] = {regex: _table_options(regex, keys) for regex, keys in sections.items()}
    return arguments


def _table_options(regex: str, section: object) -> TableOptions:
    if not isinstance(section, dict):
        raise UsageError(f"tables takes [tables.'regex'] sections, not {regex!r} = {section!r}")
    try:
        for key, value in section.items():
            if isinstance(value, dict):
                raise UsageError(f"quote a regex that holds a dot: [tables.{regex + '.' + key!r}]")
        _check_keys(section, _TABLE_KEYS)
        return TableOptions(**section)
    except (UsageError, TypeError, ValueError) as error:
        raise UsageError(f"[tables.{regex!r}]: {_in_toml_terms(error)}") from None


def _check_keys(section: Mapping[str, Any], known: Sequence[str]) -> None:
    for key, value in section.items():
        if key not in known:
            raise UsageError(_why_unknown(key, known))
        if isinstance(value, dict):
            raise UsageError(f"{key} takes a value, not a section")


def _why_unknown(key: str, known: Sequence[str]) -> str:
    if key in KEYS:
        return f"{key} applies to the whole run; put it above the first [tables...] section"
    if key in _TABLE_KEYS:
        return f"{key} is set per table; put it in a [tables.'regex'] section"
    nearest = difflib.get_close_matches(key.lower(), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
    return f"unknown key {key!r}; {hint}"


def _in_toml_terms(error: Exception) -> str:
    return re.sub(r"must be True(, False or None| or False)", "must be true or false", str(error))


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message = f"not valid TOML: {error}"
        if position := re.search(r"at line (\d+)", message):
            line = text.split("\n")[int(position[1]) - 1].strip()
            message += f": {line[:100]!r}"
            if "\\" in line:
                message += "; a regex with a backslash goes in single quotes"
        raise UsageError(message) from None
