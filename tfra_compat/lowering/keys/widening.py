"""Decides which tables lose their collisions, by getting keys that hold the rest of each hash.

`origins.py` follows each table's ids back, `fields.py` judges what it finds, and `wide_ids.py` then
gives the tensors on the way their twins.

Unique and routing cannot be cloned. Their positions must describe the keys that the table gets,
so they and the ops that hand their ids on change in place. These tensors are "regrouped": they can
no longer be fetched, and nothing but widened tables and shape ops may read them.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping

from tfra_compat.checkpoints import SavedTable
from tfra_compat.checkpoints.key_fields import KeyField
from tfra_compat.graph import accesses
from tfra_compat.graph.graph import enclosing_calls
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Obstacle, Table
from tfra_compat.lowering.keys import buckets, in_datasets, listed_ids, moves
from tfra_compat.lowering.keys.fields import Fields, Narrow
from tfra_compat.lowering.keys.flows import Flow
from tfra_compat.lowering.keys.moves import Access
from tfra_compat.lowering.keys.origins import Path, Way

# By the op that takes the ids: one on the table, or one that puts them into an accumulator.
_Origins = dict[str, list[Path]]


class Widening:
    """Decides which tables widen. `reasons` says for the others why they do not."""

    def __init__(self, context: Context) -> None:
        self._context, self._graph = context, context.graph
        # By table, whether it is wide.
        self._decided = decided = {name: each.wide for name, each in context.decided.items()}
        self.accesses: dict[str, list[Access]] = collections.defaultdict(list)
        self.trained: set[str] = set()
        for node, position, name in accesses.row_accesses(self._graph):
            self.accesses[name].append((node, position))
            if node.op in accesses.UPDATE_OPS:
                self.trained.add(name)
        self.listed_ids: set[str] = set()
        self.ways = {name: Way(context, table) for name, table in context.swapped.items()}
        self.flows: dict[str, Flow] = {}
        self.reasons: dict[str, str] = {}
        # Late uses that a widened table cannot serve.
        self.refusals: list[tuple[Table, Obstacle]] = []
        for name, table in self._context.swapped.items():
            if decided.get(name):
                self.flows[name] = self._follow_late(table)
                continue
            try:
                flow = self._follow(table)
                if name in decided:
                    raise Narrow("a Session was already running it with its buckets")
                self.flows[name] = flow
            except Narrow as narrow:
                self.reasons[name] = narrow.obstacle.reason
        self._drop_shared_tables()

    def keep_buckets(self, reasons: Mapping[str, str]) -> None:
        """Takes back the widening of these tables, and of those that share a Unique with them."""
        for name, reason in reasons.items():
            self.reasons[name] = reason
            del self.flows[name]
        self._drop_shared_tables()

    def _follow(self, table: Table) -> Flow:
        way = self.ways[table.name]
        origins = self._origins(table, way)
        fields, failures = self._judge(table, origins, None)
        paths = [path for each in origins.values() for path in each]
        is_one_hash = bool(fields.hashed) and fields.fill_the_table and way.is_direct
        has_fields = fields.hashed or fields.offers or any(each.steps for each in paths)
        # To open a checkpoint takes time, and it has no say over other tables.
        saved = self._saved(table) if has_fields and not is_one_hash else None
        if saved and saved.wide and saved.key_fields and saved.shape[0] == table.rows:
            fields, failures = self._judge(table, origins, saved.key_fields)
        if not fields.hashed and (failures or not fields.stored):
            hinted = [each.reason for each in failures.values() if each.node is None]
            hinted += fields.offers.values()
            reason = hinted[0] if hinted else self._why_out_of_reach(table, paths)
            if not reason and listed_ids.are_listed(self._graph, paths):
                self.listed_ids.add(table.name)
            raise Narrow(reason)
        if table.options.keep_buckets:
            raise Narrow("keep_buckets=True")
        if failures:
            raise Narrow(*next(iter(failures.values())))
        if whole_reads := self._context.plans[table.name].whole_reads:
            raise Narrow(f"{self._context.source.describe(whole_reads[0])} reads all its buckets")
        if not fields.stored and not is_one_hash:
            self._require_no_loss(table, fields, origins, saved)
        flow = Flow(self._graph, table, way, fields)
        for reader, ids in self._readers(table):
            self._check_way(flow, reader, ids)
        self._follow_regrouped(flow)
        return flow

    def _saved(self, table: Table) -> SavedTable | None:
        if table.name in self._decided or table.options.keep_buckets:
            return None
        return self._context.outlook.saved(self._context.source, table)

    def _follow_late(self, table: Table) -> Flow:
        way = self.ways[table.name]
        stored = self._context.decided[table.name].fields
        fields, failures = self._judge(table, self._origins(table, way), stored)
        flow = Flow(self._graph, table, way, fields)
        for reader, ids in self._readers(table):
            try:
                self._check_way(flow, reader, ids)
            except Narrow as narrow:
                failures.setdefault(reader.name, narrow.obstacle)
        self.refusals += [(table, each._replace(node=name)) for name, each in failures.items()]
        flow.keep_only(ids for reader, ids in self._readers(table) if reader.name not in failures)
        self._follow_regrouped(flow)
        return flow

    def _readers(self, table: Table) -> Iterator[tuple[Node, Tensor]]:
        return ((node, node.inputs[position]) for node, position in self.accesses[table.name])

    def _origins(self, table: Table, way: Way) -> _Origins:
        found: _Origins = collections.defaultdict(list)
        for reader, ids in self._readers(table):
            for path in way.origins(ids):
                found[path.feeder or reader.name].append(path)
        return found

    def _judge(
        self, table: Table, origins: _Origins, stored: Collection[KeyField] | None
    ) -> tuple[Fields, dict[str, Obstacle]]:
        """The fields of the readers that can do without buckets, and why the others cannot."""
        fields, failures = Fields(self._graph, table, stored), {}
        for step in (Fields.add, Fields.check):
            for reader in [each for each in origins if each not in failures]:
                try:
                    step(trial := fields.copy(), origins[reader], reader)
                    fields = trial
                except Narrow as narrow:
                    failures[reader] = narrow.obstacle
        return fields, failures

    def _why_out_of_reach(self, table: Table, origins: list[Path]) -> str:
        """Empty if no hash is behind the ids, so that the table has no buckets to keep."""
        graph = self._graph
        for name in dict.fromkeys(each.tensor.node for each in origins):
            if buckets.follows_a_hash(graph, name, table.rows):
                return f"its ids come from {graph.describe(name)}, not straight from their hash"
        return ""

    def _require_no_loss(
        self, table: Table, fields: Fields, origins: _Origins, saved: SavedTable | None
    ) -> None:
        """Where the row is more than a hash, a table may be used in ways that only suit ids."""
        options = table.options
        if fields.may_stray or fields.has_negative_padding:
            if options.negative_ids or options.out_of_range not in (None, "error"):
                raise Narrow("its options allow ids outside its rows, which a key cannot hold")
            if saved and not saved.wide and saved.met_ids_out_of_range():
                raise Narrow("it was trained with ids outside its rows, which a key cannot hold")
        # Rows may be there already, by bucket, and nothing would refuse a job with other fields.
        if options.storage.is_redis:
            raise Narrow("other jobs may use its rows in Redis, which has no record of its fields")
        if options.keep_buckets is False:
            return
        graph, remedy = self._graph, "keep_buckets=False would remove them"
        for name in (each.node for each in fields.removed):
            if [name, *enclosing_calls(name)][-1] in self._context.outlook.inputs:
                where = f"{graph.describe(name)} is in input_fn"
                raise Narrow(f"{where}, so an export may get bucket ids. {remedy}")
        for path in (path for each in origins.values() for path in each):
            if fields.leaves_room_for_words(path):
                where = f"{graph.describe(path.tensor.node)} follows a vocabulary"
                raise Narrow(f"{where} that has spare rows to grow into. {remedy}")
        for node in graph.of_type("TfraCompatUpsert", "TfraCompatRemove"):
            if self._context.table_of(node.inputs[0]) is table:
                raise Narrow(f"{graph.describe(node.name)} may address buckets. {remedy}")

    def _check_way(self, flow: Flow, reader: Node, ids: Tensor) -> None:
        graph, source, way = self._graph, self._context.source, flow.way
        if reader.attr("nd").b:
            raise Narrow(f"{graph.describe(reader.name)} addresses buckets")
        for tensor in walk([ids], flow.earlier):
            name = tensor.node
            is_crossed = flow.is_crossed(tensor)
            if tensor in flow.regrouped:
                # `unique_uses.py` sees only the bodies that discovery opened.
                is_known = name in source.nodes or name in graph.changed
                is_unseen = graph[tensor].op.startswith("Unique") and not is_known
                is_computed = tensor in way.operands or tensor in flow.fields.guards
                if is_computed or is_crossed or is_unseen:
                    raise Narrow(f"{graph.describe(name)} works on the distinct buckets", name)
                is_route = graph[tensor].op == "TfraCompatRoute"
                after_unique = not flow.regrouped.isdisjoint(flow.earlier(tensor))
                if is_route and after_unique and self._counts_are_built_in(flow.table, name):
                    reason = (
                        "its ids are constants, so TensorFlow built the number of distinct buckets "
                        f"into the gradient of {graph.describe(name)}. Feed them instead"
                    )
                    raise Narrow(reason, name)
            elif not is_crossed:
                continue
            if is_crossed and in_datasets.is_too_late(
                self._context, tensor, flow.twin_name(tensor)
            ):
                where = f"the iterator of {graph.describe(name)}"
                raise Narrow(f"a Session was already running {where}", name)
            if self._is_running(flow, tensor):
                raise Narrow(f"a Session was already running {graph.describe(name)}", name)

    def _is_running(self, flow: Flow, tensor: Tensor) -> bool:
        """Whether a Session already runs an op that would have to change."""
        context = self._context
        # A table that already runs with its buckets keeps them for its first reason.
        if tensor.node not in context.running or not self._decided.get(flow.table.name, True):
            return False
        if flow.is_crossed(tensor):
            return flow.twin_name(tensor) not in context.running
        return tensor not in context.regrouped

    def _counts_are_built_in(self, table: Table, route: str) -> bool:
        graph = self._graph
        stitches = (
            Tensor(user.name)
            for split in graph.users(route)
            for user in graph.users(split.name)
            if user.op.endswith("DynamicStitch")
        )
        is_trained = table.name in self.trained
        return is_trained and any(graph.shape(each)[:1].is_fully_defined() for each in stitches)

    def _follow_regrouped(self, flow: Flow) -> None:
        """Finds where else the regrouped ids go."""
        graph = self._graph

        def onward(tensor: Tensor) -> Iterator[Tensor]:
            for node, position in moves.entries(graph, tensor):
                yield from moves.exits(graph, node, position)
            for node, position in graph.consumers(tensor):
                # It stands for an input of its call, which is among the consumers too.
                if node.op == "_Arg":
                    continue
                outputs = moves.exits(graph, node, position)
                is_free = node.name not in graph.retired
                if outputs and is_free and not self._is_running(flow, outputs[0]):
                    yield from outputs
                else:
                    flow.ends.append((node, position))

        flow.regrouped.update(list(walk(sorted(flow.regrouped), onward)))

    def _drop_shared_tables(self) -> None:
        while self._drop_a_shared_table():
            pass

    def _drop_a_shared_table(self) -> bool:
        """Finds a table whose regrouped ids also go to something that needs other ids."""
        takers: dict[tuple[str, int], list[Flow]] = collections.defaultdict(list)
        for name, flow in self.flows.items():
            for node, position in (*self.accesses[name], *flow.feeders):
                takers[node.name, position].append(flow)
        for name, flow in self.flows.items():
            for node, position in list(flow.ends):
                harmless = moves.is_harmless(self._graph, node) or node.name in self._graph.retired
                if harmless or any(map(flow.agrees_with, takers[node.name, position])):
                    continue
                reason = f"{self._graph.describe(node.name)} needs the same ids as buckets"
                if not self._decided.get(name):
                    self.reasons[name] = reason
                    del self.flows[name]
                    return True
                self.refusals.append((self._context.swapped[name], Obstacle(reason, node.name)))
                flow.ends.remove((node, position))
        return False
