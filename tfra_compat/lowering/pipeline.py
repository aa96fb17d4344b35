"""Runs the passes in order: discover, plan, decide, rewrite, widen."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from tfra_compat.lowering import (
    adam,
    broadcasts,
    distinct_ids,
    expiry,
    functions,
    fusion,
    gpu,
    half_synchronous,
    initializers,
    lookups,
    monitoring,
    negative_ids,
    obstacles,
    out_of_range,
    penalties,
    pieces,
    placement,
    publishing,
    remote,
    restoring,
    routing,
    safe_defaults,
    saving,
    summaries,
    table_calls,
    terms,
    transfers,
    updates,
    vocabularies,
    wide_ids,
)
from tfra_compat.lowering.aliases import Aliases, Use
from tfra_compat.lowering.columns import Columns, Rewrite
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import Tensor
from tfra_compat.lowering.outlook import Needs, Outlook
from tfra_compat.lowering.resharding import Restore
from tfra_compat.lowering.snapshots import Snapshots
from tfra_compat.lowering.tables import Discovery, Obstacle, Table, is_lookup
from tfra_compat.lowering.widening import Widening
from tfra_compat.options import Options
from tfra_compat.records import TableRecord

# Each is offered the uses that those before it left.
_PLANNERS = (
    lookups.plan,
    table_calls.plan,
    saving.plan,
    restoring.plan,
    vocabularies.plan,
    broadcasts.plan,
    adam.plan,
    updates.plan,
    initializers.plan,
    summaries.plan,
    penalties.plan,
)


class Choice(NamedTuple):
    """How a table was swapped."""

    strategy: str
    wide: bool
    columns: frozenset[str]
    why_buckets: str = ""


@dataclasses.dataclass(frozen=True)
class Settled:
    """What a Session already runs, and a later lowering therefore cannot change."""

    nodes: Container[str] = frozenset()
    tables: dict[str, Choice] = dataclasses.field(default_factory=dict)
    regrouped: Container[Tensor] = frozenset()


@dataclasses.dataclass(frozen=True)
class Lowered:
    graph: Graph
    records: list[TableRecord]
    # The selected tables that had to stay static.
    failures: list[TableRecord]
    tables: dict[str, Choice]
    regrouped: set[Tensor]
    # Why no Session may run the graph.
    errors: list[str]
    restores: list[Restore]


def lower(
    graph: Graph,
    options: Options,
    settled: Settled | None = None,
    outlook: Outlook | None = None,
    alone: bool = False,
) -> Lowered:
    """Leaves `graph` as it is. With `alone`, no Session of ours will run it: it is exported."""
    return _Pipeline(graph, options, settled or Settled()).run(outlook or Outlook(), alone)


def needs(graph: Graph, options: Options) -> dict[str, Needs]:
    """What the graph needs of each variable's checkpoint, by the variable's name in that."""
    pipeline = _Pipeline(graph, options, Settled())
    pipeline.run(Outlook(), alone=True)
    return safe_defaults.needs(pipeline.aliases, pipeline.tables, pipeline.widening)


class _Pipeline:
    def __init__(self, graph: Graph, options: Options, settled: Settled) -> None:
        self.options, self.settled = options, settled
        self.aliases = Aliases(graph.fork())
        self.discovery = Discovery(self.aliases, options)
        self.columns = Columns(self.aliases)
        self.snapshots = Snapshots(self.aliases)
        self.tables = self.discovery.tables
        self.looked_up = {name: table for table in self.tables for name in table.columns}

    def run(self, outlook: Outlook, alone: bool) -> Lowered:
        columns, graph, settled = self.columns, self.columns.graph, self.settled
        shared = obstacles.shared_variables(self.aliases)
        rewrites = {table: self._plan(table, shared) for table in self.tables}
        self._keep_concatenations_together()
        swapped = [table for table in self.tables if self._is_swapped(table)]

        for table in swapped:
            columns.create(table)
        refusals = [(table, each) for table in swapped for each in table.obstacles]
        refused = {obstacle.node for _, obstacle in refusals}
        for rewrite in (each for table in swapped for each in rewrites[table]):
            if refused.isdisjoint(use.node for use in rewrite.uses):
                rewrite.apply()
        self._refuse(refusals)
        table_calls.lower(columns, self.looked_up)
        saving.lower(columns, self.options.incremental_saves)
        restores = restoring.lower(columns, self.looked_up)
        restores += vocabularies.lower(columns, self.tables)
        self.snapshots.keep_fetches_apart(columns)
        columns.lower_values()
        lookups.lift_range_checks(graph, columns.source)
        if self.options.fuse:
            fusion.sum_in_updates(graph)
        signed = [table.name for table in swapped if table.options.negative_ids]
        negative_ids.keep_negative_ids(graph, signed)

        self.widening = widening = Widening(
            graph,
            swapped,
            {name: choice.wide for name, choice in settled.tables.items()},
            lambda tensor: tensor.node in settled.nodes and tensor not in settled.regrouped,
        )
        safe_defaults.keep_needed_buckets(columns, widening, settled.tables, outlook, alone)
        wide_ids.lower(columns, widening)
        self._refuse(widening.refusals)
        out_of_range.lower(columns, widening.widened, outlook)
        errors = []
        if not alone:
            terms.enforce(columns, self.tables, widening.widened)
            errors = half_synchronous.lower(columns, self.tables)
            expiry.lower(columns, settled.nodes)
            monitoring.add_summaries(columns, swapped)
            remote.mark(columns)
            publishing.lower(columns, self.looked_up)
        columns.stop_waiting_for_values()
        placement.keep_on_host(columns)
        functions.collapse(graph, {*columns.values(), *columns.arguments})
        if self.options.fuse and not alone:
            fusion.prepare_ids(graph, settled.nodes)
            distinct_ids.send_once(graph, settled.nodes)
            # With packed transfers, half-synchronous ranks can wait for each other for ever.
            if not graph.of_type("HorovodBroadcast"):
                transfers.pack(graph, settled.nodes)
            pieces.read_in_place(graph, settled.nodes)
        if not alone:
            gpu.lower(columns)

        choices = {table.name: self._choice(table) for table in swapped}
        records = [_record(table, choices.get(table.name)) for table in self.tables]
        failures = [
            record
            for record in records
            if not record.dynamic and not self.options.why_not_selected(record.name)
        ]
        # A static variable would silently read and train other rows than the shared ones.
        errors += [
            f"the table '{each.name}' cannot be in Redis: {each.reason}"
            for each in failures
            if self.options.for_table(each.name).storage.is_redis
        ]
        records += self._strays()
        return Lowered(graph, records, failures, choices, widening.regrouped, errors, restores)

    def _choice(self, table: Table) -> Choice:
        earlier = self.settled.tables.get(table.name)
        why = (earlier and earlier.why_buckets) or self.widening.reasons.get(table.name, "")
        wide = table.name in self.widening.widened
        return Choice(table.strategy, wide, frozenset(table.columns), why)

    def _is_swapped(self, table: Table) -> bool:
        return table.name in self.settled.tables or not table.obstacles

    def _plan(self, table: Table, shared: set[str]) -> list[Rewrite]:
        """Also finds the table's obstacles."""
        choice = self.settled.tables.get(table.name)
        for name in list(table.columns):
            if choice and name in self.settled.nodes and name not in choice.columns:
                del table.columns[name]
        variables = self.aliases.variables
        uses = list(dict.fromkeys(use for name in table.columns for use in variables[name].uses))
        if reason := obstacles.of_declaration(table, shared):
            table.obstacles.insert(0, Obstacle(reason))
            if not choice:
                return []
        rewrites = list(routing.plan(self.columns, table, uses, choice and choice.strategy))
        if reason := self.options.why_not_selected(table.name):
            table.obstacles.insert(0, Obstacle(reason))
            return []

        left = uses
        for plan in _PLANNERS:
            planned = list(plan(self.columns, table, left))
            served = {use for rewrite in planned for use in rewrite.uses}
            left = [use for use in left if use not in served]
            rewrites += planned
        table.whole_reads = [use.node for use in left if not use.direct]
        table.obstacles += obstacles.of_sharing(self.columns.source, table)
        table.obstacles += obstacles.of_served_uses(self.aliases, uses)
        others = obstacles.of_other_uses(self.aliases, table, left)
        others = itertools.chain(others, self.snapshots.obstacles(table, uses, rewrites))
        table.obstacles += others if choice else itertools.islice(others, 1)
        if not choice and any(name in self.settled.nodes for name in table.columns):
            table.obstacles.append(
                Obstacle(
                    "a Session had run before the graph had a lookup in it. Build the graph first"
                )
            )
        return rewrites

    def _keep_concatenations_together(self) -> None:
        """One lookup in several tables needs all of them swapped, or none."""
        graph = self.columns.source
        joint: list[Use] = [
            use
            for table in self.tables
            for shard in table.shards
            for use in shard.uses
            if not table.holds(use) and is_lookup(graph, use)
        ]
        while joint:
            for use in joint:
                tables = [self.looked_up[part] for part in use.parts]
                if static := [table for table in tables if not self._is_swapped(table)]:
                    break
            else:
                return
            joint = [each for each in joint if each != use]
            reason = f"{graph.describe(use.node)} looks it up together with '{static[0].name}'"
            for table in set(tables) - set(static):
                table.obstacles.append(Obstacle(f"{reason}, which stays static", use.node))

    def _refuse(self, refusals: Iterable[tuple[Table, Obstacle]]) -> None:
        for table, (reason, node) in refusals:
            if node and node not in self.settled.nodes:
                message = (
                    f"the table '{table.name}' was swapped before this op was added to the graph: "
                    f"{reason}. Build the whole graph before the first run, or keep the table "
                    f"static with exclude={re.escape(table.name)!r}"
                )
                self.columns.refuse(self.columns.graph[node], message)

    def _strays(self) -> list[TableRecord]:
        graph = self.columns.source
        return [
            TableRecord(
                lookup.inputs[0].node.replace("|", "/"),
                dynamic=False,
                collision_free=False,
                reason=f"{graph.describe(lookup.inputs[0].node)} is not a variable",
            )
            for lookup in {
                each.inputs[0].node: each for each in self.discovery.stray_lookups
            }.values()
        ]


def _record(table: Table, choice: Choice | None) -> TableRecord:
    record = functools.partial(TableRecord, table.name)
    if not choice:
        return record(False, False, table.obstacles[0].reason)
    if choice.wide:
        return record(True, True, "each hashed value gets its own row")
    if choice.why_buckets:
        return record(True, False, f"keeps its buckets: {choice.why_buckets}")
    return record(True, False, "each id gets its own row")
