"""What the command asks of the program's processes, and what they leave for it. No TensorFlow."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfra_compat.records import TableRecord

# Apart from the settings of `run`, so that a `tfra-compat run` inside the program is a trial too.
REQUEST_VARIABLE = "TFRA_COMPAT_PLAN"

SAME, DIFFERENT, NOT_COMPARED = "same", "different", "not_compared"


@dataclasses.dataclass(frozen=True)
class Request:
    """`folder` is the one that is shared with the command."""

    folder: str
    steps: int

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def of_this_process(cls) -> Request | None:
        text = os.environ.get(REQUEST_VARIABLE)
        return cls(**json.loads(text)) if text else None


@dataclasses.dataclass(frozen=True)
class Advice:
    """A key of a table's options. `is_safe` says whether a written config turns it on."""

    option: str
    value: Any
    consequence: str
    is_safe: bool = False


@dataclasses.dataclass
class TableFindings:
    """A figure is None where the trial could not measure it."""

    # One for each mode and decision.
    records: list[TableRecord]
    distinct_ids: int | None = None
    colliding_share: float | None = None
    static_bytes: int | None = None
    dynamic_bytes: int | None = None
    new_rows_per_step: float | None = None
    advice: Advice | None = None

    @property
    def record(self) -> TableRecord:
        """Training decides what a table becomes. In a Session program it is the first graph."""
        return min(self.records, key=lambda each: each.mode != "train")


@dataclasses.dataclass(frozen=True)
class Proof:
    verdict: str
    detail: str = ""
    steps: int = 0
    tables: int = 0
    largest_difference: float | None = None
    stock_seconds: float | None = None
    swapped_seconds: float | None = None


@dataclasses.dataclass
class Findings:
    """Of one process. `was_stopped` is true if the trial ended the program."""

    tables: list[TableFindings]
    steps: int
    was_stopped: bool
    proof: Proof

    def save(self, folder: str) -> None:
        path = Path(folder, f"{os.getpid()}.part")
        path.write_text(json.dumps(dataclasses.asdict(self)), encoding="utf-8")
        path.replace(path.with_suffix(".json"))


def load(folder: str) -> Findings | None:
    """Of all processes together. The first to measure a table speaks for it."""
    found = sorted(_saved_in(folder), key=lambda each: not each.steps)
    if not found:
        return None
    tables: dict[str, TableFindings] = {}
    for table in (table for each in found for table in each.tables):
        first = tables.setdefault(table.record.name, table)
        first.records = list(dict.fromkeys([*first.records, *table.records]))
    order = (DIFFERENT, SAME, NOT_COMPARED)
    proof = min((each.proof for each in found), key=lambda each: order.index(each.verdict))
    was_stopped = any(each.was_stopped for each in found)
    return Findings(list(tables.values()), found[0].steps, was_stopped, proof)


def _saved_in(folder: str) -> Iterator[Findings]:
    for path in sorted(Path(folder).glob("*.json"), key=os.path.getmtime):
        fields = json.loads(path.read_text(encoding="utf-8"))
        tables = list(map(_table, fields["tables"]))
        yield Findings(**{**fields, "tables": tables, "proof": Proof(**fields["proof"])})


def _table(fields: dict[str, Any]) -> TableFindings:
    records = [TableRecord(**each) for each in fields["records"]]
    advice = fields["advice"] and Advice(**fields["advice"])
    return TableFindings(**{**fields, "records": records, "advice": advice})
