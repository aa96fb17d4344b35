"""Decides which tables lose their collisions, by getting the hash itself for `hash mod rows`.

It follows each table's ids back to their hash. `wide_ids.py` then clones the ops on that way.

Unique and routing cannot be cloned. Their positions must describe the keys that the table gets,
so they and the ops that hand their ids on change in place. These tensors are "regrouped": they can
no longer be fetched, and nothing but widened tables and shape ops may read them.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

from tfra_compat.graph import accesses, constants, key_flow
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Obstacle, Table
from tfra_compat.lowering.keys import buckets

Access = tuple[Node, int]


class _Narrow(Exception):
    def __init__(self, reason: str, node: str | None = None) -> None:
        self.obstacle = Obstacle(reason, node)


@dataclasses.dataclass
class Flow:
    """The way of one table's ids."""

    # By tensor, whether it is regrouped.
    tensors: dict[Tensor, bool] = dataclasses.field(default_factory=dict)
    buckets: set[str] = dataclasses.field(default_factory=set)
    # The inputs that read regrouped tensors without handing them on.
    ends: list[Access] = dataclasses.field(default_factory=list)
    # The inputs by which ids enter the accumulators on the way.
    feeders: list[Access] = dataclasses.field(default_factory=list)


class Widening:
    """Decides which tables widen. `reasons` says for the others why they do not."""

    def __init__(self, context: Context) -> None:
        self._context, self._graph = context, context.graph
        # By table, whether it is wide.
        self._decided = decided = {name: each.wide for name, each in context.decided.items()}
        self.accesses: dict[str, list[Access]] = collections.defaultdict(list)
        for node, position, name in accesses.row_accesses(self._graph):
            self.accesses[name].append((node, position))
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
                    raise _Narrow("a Session was already running it with its buckets")
                self.flows[name] = flow
            except _Narrow as narrow:
                self.reasons[name] = narrow.obstacle.reason
        self._drop_shared_tables()

    def keep_buckets(self, reasons: Mapping[str, str]) -> None:
        """Takes back the widening of these tables, and of those that share a Unique with them."""
        for name, reason in reasons.items():
            self.reasons[name] = reason
            del self.flows[name]
        self._drop_shared_tables()

    @property
    def regrouped(self) -> set[Tensor]:
        flows = self.flows.values()
        return {tensor for flow in flows for tensor, changes in flow.tensors.items() if changes}

    def _follow(self, table: Table) -> Flow:
        flow, failures = Flow(), []
        for node, position in self.accesses[table.name]:
            try:
                self._follow_access(table, flow, node, position)
            except _Narrow as narrow:
                failures.append(narrow)
        if not flow.buckets:
            hinted = [each.obstacle.reason for each in failures if each.obstacle.node is None]
            raise _Narrow(hinted[0] if hinted else self._why_out_of_reach(table, failures))
        if table.options.keep_buckets:
            raise _Narrow("keep_buckets=True")
        if failures:
            raise failures[0]
        if whole_reads := self._context.plans[table.name].whole_reads:
            raise _Narrow(f"{self._graph.describe(whole_reads[0])} reads all its buckets")
        self._follow_regrouped(table, flow)
        return flow

    def _why_out_of_reach(self, table: Table, failures: list[_Narrow]) -> str:
        """Empty if no hash is behind the ids, so that the table has no buckets to keep."""
        graph = self._graph
        for name in dict.fromkeys(filter(None, (each.obstacle.node for each in failures))):
            if buckets.follows_a_hash(graph, name, table.rows):
                return f"its ids come from {graph.describe(name)}, not straight from their hash"
        return ""

    def _follow_late(self, table: Table) -> Flow:
        flow = Flow()
        for node, position in self.accesses[table.name]:
            trial = Flow(dict(flow.tensors), set(flow.buckets), feeders=list(flow.feeders))
            try:
                self._follow_access(table, trial, node, position)
                flow = trial
            except _Narrow as narrow:
                self.refusals.append((table, narrow.obstacle._replace(node=node.name)))
        self._follow_regrouped(table, flow)
        return flow

    def _follow_access(self, table: Table, flow: Flow, node: Node, position: int) -> None:
        if node.attr("nd").b:
            raise _Narrow(f"{self._graph.describe(node.name)} addresses buckets", node.name)
        ids = node.inputs[position]
        self._trace(table, flow, ids, local=len(table.shards) > 1)
        # Among hashes a constant is padding. Alone it names a bucket, whose keys have moved out.
        if not any(each.node in flow.buckets for each in key_flow.origins(self._graph, ids)):
            where = self._graph.describe(node.name)
            raise _Narrow(f"{where} addresses a bucket by a constant", node.name)

    def _trace(self, table: Table, flow: Flow, tensor: Tensor, local: bool) -> bool:
        """Whether the tensor is regrouped. With `local`, it holds indices within a shard."""
        if tensor in flow.tensors:
            return flow.tensors[tensor]
        graph, node = self._graph, self._graph[tensor]
        positions = key_flow.sources(graph, tensor)
        feeders = key_flow.feeders(graph, tensor)
        if positions or feeders:
            local = local and node.op != "TfraCompatRoute"
            inputs = [self._trace(table, flow, node.inputs[at], local) for at in positions]
            for feeder in feeders:
                self._trace_feeder(table, flow, feeder, local)
            regrouped = any(inputs) or bool(feeders) or node.op in key_flow.REGROUPING_OPS
            if (
                any(inputs)
                and node.op == "TfraCompatRoute"
                and self._counts_are_built_in(table, node)
            ):
                reason = (
                    "its ids are constants, so TensorFlow built the number of distinct buckets "
                    f"into the gradient of {graph.describe(node.name)}. Feed them instead"
                )
                raise _Narrow(reason, node.name)
            # A table that already runs with its buckets keeps them for its first reason.
            if regrouped and self._decided.get(table.name, True) and self._is_running(tensor):
                raise _Narrow(
                    f"a Session was already running {graph.describe(node.name)}", node.name
                )
        elif local or not (self._is_padding(table, node) or self._is_bucket(table, flow, tensor)):
            reason = f"it also gets ids from {graph.describe(node.name)}, which are no hashes"
            raise _Narrow(reason, node.name)
        else:
            regrouped = False
        flow.tensors[tensor] = regrouped
        return regrouped

    def _is_running(self, tensor: Tensor) -> bool:
        """Whether a Session already computes it from buckets."""
        return tensor.node in self._context.running and tensor not in self._context.regrouped

    def _counts_are_built_in(self, table: Table, route: Node) -> bool:
        graph = self._graph
        stitches = (
            Tensor(user.name)
            for split in graph.users(route.name)
            for user in graph.users(split.name)
            if user.op.endswith("DynamicStitch")
        )
        is_trained = any(node.op == "TfraCompatUpdate" for node, _ in self.accesses[table.name])
        return is_trained and any(graph.shape(each)[:1].is_fully_defined() for each in stitches)

    def _trace_feeder(self, table: Table, flow: Flow, feeder: Access, local: bool) -> None:
        node, position = feeder
        try:
            self._trace(table, flow, node.inputs[position], local)
            flow.feeders.append(feeder)
        except _Narrow as narrow:
            if not self._decided.get(table.name):
                raise
            self.refusals.append((table, narrow.obstacle._replace(node=node.name)))

    def _is_padding(self, table: Table, node: Node) -> bool:
        value = constants.uniform_value(node)
        return node.op == "ZerosLike" or (value is not None and bool(value < table.rows))

    def _is_bucket(self, table: Table, flow: Flow, tensor: Tensor) -> bool:
        graph, node = self._graph, self._graph[tensor]
        count = buckets.count(graph, tensor)
        if count is None:
            return False
        if count != table.rows:
            if node.op in buckets.STRING_HASHES:
                where = graph.describe(node.name)
                raise _Narrow(f"{where} has {count} buckets, and the table {table.rows} rows")
            return False
        if node.op not in buckets.STRING_HASHES and table.options.keep_buckets is None:
            raise _Narrow(f"keep_buckets=False would remove those of {graph.describe(node.name)}")
        flow.buckets.add(node.name)
        return True

    def _follow_regrouped(self, table: Table, flow: Flow) -> None:
        graph = self._graph
        pending = [tensor for tensor, regrouped in flow.tensors.items() if regrouped]
        seen = set(pending)
        while pending:
            tensor = pending.pop()
            onward = [
                sibling
                for at in key_flow.sources(graph, tensor)
                for sibling in key_flow.carried_outputs(graph, graph[tensor], at)
            ]
            for node, position in graph.consumers(tensor):
                outputs = key_flow.carried_outputs(graph, node, position)
                if outputs and node.name not in graph.retired and self._joins(table, flow, outputs):
                    onward += outputs
                else:
                    flow.ends.append((node, position))
            for each in set(onward) - seen:
                flow.tensors[each] = True
                seen.add(each)
                pending.append(each)

    def _joins(self, table: Table, flow: Flow, outputs: list[Tensor]) -> bool:
        """Whether all that an op mixes with regrouped ids can be widened too."""
        try:
            self._trace(table, flow, outputs[0], local=False)
        except _Narrow:
            return False
        return True

    def _drop_shared_tables(self) -> None:
        while self._drop_a_shared_table():
            pass

    def _drop_a_shared_table(self) -> bool:
        """Finds a table whose regrouped ids also go to something that needs buckets."""
        served = {
            (node.name, at)
            for name, flow in self.flows.items()
            for node, at in (*self.accesses[name], *flow.feeders)
        }
        for name, flow in self.flows.items():
            for node, position in list(flow.ends):
                harmless = node.op in key_flow.SHAPE_OPS or node.name in self._graph.retired
                if harmless or (node.name, position) in served:
                    continue
                reason = f"{self._graph.describe(node.name)} needs the same ids as buckets"
                if not self._decided.get(name):
                    self.reasons[name] = reason
                    del self.flows[name]
                    return True
                self.refusals.append((self._context.swapped[name], Obstacle(reason, node.name)))
                flow.ends.remove((node, position))
        return False
