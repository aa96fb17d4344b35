"""The config that `tfra-compat plan --write-config` writes: the given options, and its advice."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from tfra_compat import storage_location
from tfra_compat.cli import plan_summary
from tfra_compat.planning.findings import Findings, TableFindings


def text(found: Findings, options: Mapping[str, Any], tf1: bool) -> str:
    """`options` are in the form of the config file."""
    sections = options.get("tables", {})
    command = f"tfra-compat run{' --tf1' * tf1} --config"
    heading = f"Written by `tfra-compat plan`, for `{command}`.{plan_summary.modes_seen(found)}"
    parts = [_comment(heading), _keys({k: v for k, v in options.items() if k != "tables"})]
    # Only a table's first section counts, so these come first, and repeat what it was given.
    parts += [_about(table, sections) for table in found.tables]
    has_own = {t.record.name: bool(t.advice and t.advice.is_safe) for t in found.tables}
    for regex, keys in sections.items():
        matched = [own for name, own in has_own.items() if re.search(regex, name)]
        if not (matched and all(matched)):
            parts.append([_heading(regex), *_keys(keys)])
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def _about(table: TableFindings, sections: Mapping[str, Mapping[str, Any]]) -> list[str]:
    name, advice = table.record.name, table.advice
    state = "is dynamic" if table.record.dynamic else "stays static"
    lines = _comment(f"{name} {state}: {plan_summary.why(table)}.")
    if not advice:
        return lines
    if advice.value is None:
        return [*lines, *_comment(f"{advice.option} is set, and {advice.consequence}.")]
    given = next((keys for regex, keys in sections.items() if re.search(regex, name)), {})
    section = [_heading(f"^{re.escape(name)}$"), *_keys({**given, advice.option: advice.value})]
    lines += _comment(f"{advice.option}: {advice.consequence}.")
    return [*lines, *(section if advice.is_safe else (f"# {line}" for line in section))]


def _heading(regex: str) -> str:
    is_literal = "'" not in regex and regex.isprintable()
    return f"[tables.'{regex}']" if is_literal else f"[tables.{_value(regex)}]"


def _keys(options: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, value in options.items():
        if key == "storage":
            value = storage_location.parse(value)
            if value.password is not None:
                lines += _comment("The password is left out. Put it back, or use password_env.")
        lines.append(f"{key} = {_value(value)}")
    return lines


def _value(value: object) -> str:
    """TOML writes these values as JSON does, except that it has no surrogate pairs."""
    return json.dumps(value, ensure_ascii=False)


def _comment(words: str) -> list[str]:
    lines: Iterable[str] = textwrap.wrap(words, 98, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]
