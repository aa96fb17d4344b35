"""The findings of `tfra-compat plan`, as text and as the report."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any

from tfra_compat.cli.columns import aligned
from tfra_compat.planning import room
from tfra_compat.planning.findings import (
    DIFFERENT,
    NOT_COMPARED,
    Advice,
    Findings,
    Proof,
    TableFindings,
)
from tfra_compat.records import MODES, TableRecord

_HEADING = ["table", "becomes", "values", "collide", "now", "after", "rows/step", "why"]


def text(found: Findings) -> str:
    lines = [f"Trained {found.steps:,} steps.{modes_seen(found)}"]
    if found.was_stopped:
        lines[0] += " The program did not stop training, so it was ended before it went further."
    if found.tables:
        lines += ["", aligned([_HEADING, *map(_cells, found.tables)])]
    return "\n".join([*lines, "", *_proof_lines(found.proof)])


def report(found: Findings) -> dict[str, Any]:
    tables = []
    for table in found.tables:
        figures = {key: value for key, value in vars(table).items() if key != "records"}
        figures["advice"] = table.advice and _advice(table.advice)
        records = list(map(dataclasses.asdict, table.records))
        tables.append({**dataclasses.asdict(table.record), **figures, "modes": records})
    return {"tables": tables, "proof": dataclasses.asdict(found.proof)}


def modes_seen(found: Findings) -> str:
    modes = _listed(record for table in found.tables for record in table.records)
    return modes and f" Modes seen: {modes}."


def why(table: TableFindings) -> str:
    """Training's reason, and that of each mode that decides otherwise."""
    others: dict[tuple[bool, str], list[TableRecord]] = {}
    for each in table.records:
        if (each.dynamic, each.collision_free) != (
            table.record.dynamic,
            table.record.collision_free,
        ):
            others.setdefault((each.dynamic, each.reason), []).append(each)
    exceptions = (
        f"In {_listed(records) or 'another graph'} it is {_state(records[0])}: {reason}"
        for (_, reason), records in others.items()
    )
    return ". ".join([table.record.reason, *exceptions])


def _listed(records: Iterable[TableRecord]) -> str:
    modes = {each.mode for each in records}
    return ", ".join(word for mode, word in MODES.items() if mode in modes)


def _state(record: TableRecord) -> str:
    return "dynamic" if record.dynamic else "static"


def _advice(advice: Advice) -> str:
    if advice.value is None:
        return f"Leave out {advice.option}: {advice.consequence}"
    return f"Set {advice.option} = {json.dumps(advice.value)}: {advice.consequence}"


def _cells(table: TableFindings) -> list[str]:
    def cell(figure: float | None, show: Callable[[Any], str]) -> str:
        return "?" if figure is None else show(figure)

    is_dynamic = table.record.dynamic
    return [
        table.record.name,
        _state(table.record),
        cell(table.distinct_ids, "{:,}".format),
        cell(table.colliding_share, "{:.1%}".format),
        cell(table.static_bytes, room.shown),
        cell(table.dynamic_bytes, room.shown) if is_dynamic else "same",
        cell(table.new_rows_per_step, "{:+,.1f}".format) if is_dynamic else "-",
        why(table) + (f". {_advice(table.advice)}" if table.advice else ""),
    ]


def _proof_lines(proof: Proof) -> list[str]:
    if proof.verdict == NOT_COMPARED:
        return [f"Not compared with stock TensorFlow: {proof.detail}."]
    if proof.verdict == DIFFERENT and proof.stock_seconds is None:
        return [f"DIFFERS from stock TensorFlow: {proof.detail}."]
    gap = "not finite" if proof.largest_difference is None else f"{proof.largest_difference:.1e}"
    if proof.verdict == DIFFERENT:
        lines = [f"DIFFERS from stock TensorFlow at step {proof.steps:,}, {proof.detail}."]
    else:
        swapped = f"{proof.tables} table{'s' * (proof.tables != 1)} swapped and buckets kept"
        lines = [f"Same as stock TensorFlow over {proof.steps:,} steps, with {swapped}."]
        lines += [f"{proof.detail}."] if proof.detail else []
    stock, own = (1000 * (each or 0) for each in (proof.stock_seconds, proof.swapped_seconds))
    return [
        *lines,
        f"Largest difference: {gap}, relative to the tensor's largest value.",
        f"Step time: {stock:,.2f} ms stock, {own:,.2f} ms swapped.",
    ]
