"""Chooses, for each table, the one option that would gain the most.

An option is named only after the program's graphs were lowered with it, and it had its effect.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import key_fields
from tfra_compat.graph import accesses
from tfra_compat.lowering import outcome
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.outlook import Needs
from tfra_compat.options import Options
from tfra_compat.patches import look_ahead
from tfra_compat.planning import what_if
from tfra_compat.planning.findings import Advice, TableFindings
from tfra_compat.records import MODES

_WAY_BACK = "its checkpoints then convert back to stock only with a loss"


class Adviser:
    """`refused` names the tables for which a run of the program failed."""

    def __init__(
        self,
        training: tf.Graph,
        graphs: Sequence[tf.Graph],
        options: Options,
        refused: Collection[str],
    ) -> None:
        self._training, self._options, self._refused = training, options, refused
        self._others = [each for each in graphs if each is not training]
        self.decide = functools.cache(self._decide)

    def _decide(self, graph: tf.Graph, **changes: Any) -> Context:
        return what_if.decide(graph, what_if.for_all_tables(self._options, **changes))

    def advise(self, table: TableFindings) -> Advice | None:
        is_trained = table.record.name in self.decide(self._training).plans
        return next(self._best_first(table), None) if table.record.dynamic and is_trained else None

    def _best_first(self, table: TableFindings) -> Iterator[Advice]:
        name, options = table.record.name, self._options.for_table(table.record.name)
        is_wide = name in self.decide(self._training).wide
        if is_wide and name in self._refused and (why := self._who_needs_buckets(name)):
            yield Advice("keep_buckets", True, f"the program fails without it, since {why}", True)
        if table.colliding_share and not table.record.collision_free:
            yield from self._without_buckets(table)
        if self._has(name, "TfraCompatSweep") and not self._has(
            name, "TfraCompatSweep", regularize="touched"
        ):
            consequence = (
                "a step no longer slows down as the table grows, but rare ids are penalised less, "
                "which changes the model"
            )
            yield Advice("regularize", "touched", consequence)
        if self._has(name, "TfraCompatUpdate", (b"adam", b"amsgrad")):
            consequence = "Adam moves only the batch's rows, which is faster, and changes the model"
            yield Advice("lazy_adam", True, consequence)
        is_bounded = options.max_rows or options.expire_after_steps or options.storage != "memory"
        if table.record.collision_free and table.new_rows_per_step and not is_bounded:
            rows = max(self.decide(self._training).plans[name].table.rows, table.distinct_ids or 0)
            consequence = (
                "bounds its memory at a size that you choose, and the ids updated least recently "
                "lose what they learned"
            )
            yield Advice("max_rows", 10 * rows, consequence)

    def _without_buckets(self, table: TableFindings) -> Iterator[Advice]:
        name, reason = table.record.name, table.record.reason
        if self._options.for_table(name).keep_buckets and self._loses_buckets(name, None):
            consequence = f"without it each value gets its own row, and {_WAY_BACK}"
            yield Advice("keep_buckets", None, consequence)
        # The option also overrides the reasons that protect a result, which do not name it.
        elif "keep_buckets=False" in reason and self._loses_buckets(name, False):
            fields = self.decide(self._training, keep_buckets=False).key_fields[name]
            kinds = {each.kind for each in fields}
            if key_fields.MODULO in kinds:
                cost = "that is wrong for a period such as the hour of the day"
            elif kinds.isdisjoint(key_fields.CROSSES):
                cost = "evaluation and serving must then hash the original values in the graph"
            else:
                cost = "a cross can add a row for every example"
            consequence = f"each value gets its own row, but {cost}"
            yield Advice("keep_buckets", False, consequence, key_fields.MODULO not in kinds)

    def _loses_buckets(self, name: str, keep_buckets: bool | None) -> bool:
        is_wide = name in self.decide(self._training, keep_buckets=keep_buckets).wide
        return is_wide and not self._who_needs_buckets(name, keep_buckets=keep_buckets)

    def _who_needs_buckets(self, name: str, **changes: Any) -> str:
        """Why one of the other graphs could not use the table without its buckets."""
        training = self.decide(self._training, **changes)
        trained, rows = training.key_fields[name], training.plans[name].table.rows
        for graph in self._others:
            needs = outcome.needs(self.decide(graph, **changes)).get(name, Needs())
            misfits = (key_fields.misfit(field, trained, rows) for _, field in needs.fields)
            if why := needs.buckets or next(filter(None, misfits), ""):
                return f"in {MODES.get(look_ahead.mode_of(graph), 'another graph')}, {why}"
        return ""

    def _has(self, name: str, op: str, rules: Collection[bytes] = (), **changes: Any) -> bool:
        graph = self.decide(self._training, **changes).graph
        nodes = (each for each in graph.of_type(op) if not rules or each.attr("rule").s in rules)
        return any(accesses.table_of(accesses.column_of(graph, e.inputs[0])) == name for e in nodes)
