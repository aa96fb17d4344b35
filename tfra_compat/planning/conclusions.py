"""Turns what a trial saw into its findings."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.lowering.discover.tables import Table
from tfra_compat.options import Options
from tfra_compat.planning import collisions, growth, proof
from tfra_compat.planning.advice import Adviser
from tfra_compat.planning.findings import NOT_COMPARED, Findings, Proof, TableFindings
from tfra_compat.planning.recording import Recording, first_line
from tfra_compat.records import TableRecord

_UNFINISHED = "the process ended before that was done, as it does if memory runs out"


class Seen(NamedTuple):
    options: Options
    records: Sequence[TableRecord]
    graphs: Sequence[tf.Graph]
    recording: Recording | None
    # By swapped table, its size after each recorded step.
    sizes: Mapping[str, Sequence[growth.Size]]
    refused: Collection[str]


def draw(
    seen: Seen, steps: int, was_stopped: bool, say: Callable[[str], None]
) -> Iterator[Findings]:
    """Yields them each time they have grown, since the process may not outlive the next part."""
    tables: dict[str, TableFindings] = {}
    for record in seen.records:
        tables.setdefault(record.name, TableFindings([])).records.append(record)
    recording = seen.recording if seen.recording and seen.recording.steps else None
    unproved = Proof(NOT_COMPARED, _UNFINISHED if recording else "no training step ran")
    findings = Findings(list(tables.values()), steps, was_stopped, unproved)
    yield findings
    if not tables:
        findings.proof = Proof(NOT_COMPARED, "no table was swapped")
        yield findings
        return

    training = recording.graph if recording else seen.graphs[0]
    adviser = Adviser(training, seen.graphs, seen.options, seen.refused)
    for name, table in tables.items():
        # A graph that trains it also has its slots.
        plans = (adviser.decide(graph).plans.get(name) for graph in (training, *seen.graphs))
        table.static_bytes = next((_static_bytes(each.table) for each in plans if each), None)
        if sizes := seen.sizes.get(name):
            table.dynamic_bytes = sizes[-1].bytes
            table.new_rows_per_step = growth.new_rows_per_step(sizes)
    if recording:
        say("counting values and collisions")
        try:
            counts = collisions.count(recording, adviser.decide(training))
        # A copy of the user's graph can fail in any way, and the other findings still hold.
        except Exception as error:
            counts = {}
            say(f"the values could not be counted: {first_line(error)}")
        for name in counts.keys() & tables.keys():
            tables[name].distinct_ids, tables[name].colliding_share = counts[name]
    for table in tables.values():
        table.advice = adviser.advise(table)
    yield findings

    if recording:
        try:
            findings.proof = proof.prove(recording, seen.options, list(seen.sizes), say)
        except Exception as error:
            cause = first_line(error)
            findings.proof = Proof(NOT_COMPARED, f"a copy of the graph does not run: {cause}")
        yield findings


def _static_bytes(table: Table) -> int:
    shapes = (table.weights_of(column).shape or () for column in table.columns)
    return int(sum(map(math.prod, shapes)) * tf.as_dtype(table.dtype).size)
