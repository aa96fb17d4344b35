"""Removes collisions: gives a table the hash itself where it used to get `hash mod rows`.

The bucket count is raised to its largest multiple below 2^63, so a wide key modulo the declared
rows is its old bucket. The ops from the hash to the table are cloned, and all other consumers keep
the buckets.

Unique and routing are the exception. Their positions must describe the keys that the table gets,
so they and the ops that hand their ids on change in place. These tensors are "regrouped": they can
no longer be fetched, and nothing but widened tables and shape ops may read them.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable

from tfra_compat.lowering import functions, key_flow
from tfra_compat.lowering.columns import Columns
from tfra_compat.lowering.graph import Graph, derived_name
from tfra_compat.lowering.nodes import INT32, INT64, Node, Tensor
from tfra_compat.lowering.tables import Obstacle, Table

_STRING_HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")

Access = tuple[Node, int]


class _Narrow(Exception):
    def __init__(self, reason: str, node: str | None = None) -> None:
        self.obstacle = Obstacle(reason, node)


@dataclasses.dataclass
class _Flow:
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

    def __init__(
        self,
        columns: Columns,
        tables: Iterable[Table],
        settled: dict[str, bool],
        is_settled: Callable[[Tensor], bool],
    ) -> None:
        """`settled` has the tables that a Session already runs, and `is_settled` its tensors."""
        self._columns, self._graph = columns, columns.graph
        self._settled, self._is_settled = settled, is_settled
        self._accesses: dict[str, list[Access]] = collections.defaultdict(list)
        for node, position, name in key_flow.row_accesses(self._graph):
            self._accesses[name].append((node, position))
        self._tables = {table.name: table for table in tables}
        self._flows: dict[str, _Flow] = {}
        self._wide: dict[Tensor, Tensor] = {}
        self.reasons: dict[str, str] = {}
        # Late uses that a widened table cannot serve.
        self.refusals: list[tuple[Table, Obstacle]] = []
        for name, table in self._tables.items():
            if settled.get(name):
                self._flows[name] = self._follow_late(table)
                continue
            try:
                flow = self._follow(table)
                if name in settled:
                    raise _Narrow("a Session was already running it with its buckets")
                self._flows[name] = flow
            except _Narrow as narrow:
                self.reasons[name] = narrow.obstacle.reason
        while self._drop_a_shared_table(settled):
            pass

    @property
    def widened(self) -> Collection[str]:
        return self._flows.keys()

    @property
    def regrouped(self) -> set[Tensor]:
        flows = self._flows.values()
        return {tensor for flow in flows for tensor, changes in flow.tensors.items() if changes}

    # Deciding

    def _follow(self, table: Table) -> _Flow:
        flow, failures = _Flow(), []
        for node, position in self._accesses[table.name]:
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
        if table.whole_reads:
            raise _Narrow(f"{self._graph.describe(table.whole_reads[0])} reads all its buckets")
        self._follow_regrouped(table, flow)
        return flow

    def _why_out_of_reach(self, table: Table, failures: list[_Narrow]) -> str:
        """Empty if no hash is behind the ids, so that the table has no buckets to keep."""
        graph = self._graph
        for name in dict.fromkeys(filter(None, (each.obstacle.node for each in failures))):
            if _follows_a_hash(graph, name, table.rows):
                return f"its ids come from {graph.describe(name)}, not straight from their hash"
        return ""

    def _follow_late(self, table: Table) -> _Flow:
        flow = _Flow()
        for node, position in self._accesses[table.name]:
            trial = _Flow(dict(flow.tensors), set(flow.buckets), feeders=list(flow.feeders))
            try:
                self._follow_access(table, trial, node, position)
                flow = trial
            except _Narrow as narrow:
                self.refusals.append((table, narrow.obstacle._replace(node=node.name)))
        self._follow_regrouped(table, flow)
        return flow

    def _follow_access(self, table: Table, flow: _Flow, node: Node, position: int) -> None:
        if node.attr("nd").b:
            raise _Narrow(f"{self._graph.describe(node.name)} addresses buckets", node.name)
        ids = node.inputs[position]
        self._trace(table, flow, ids, local=len(table.shards) > 1)
        # Among hashes a constant is padding. Alone it names a bucket, whose keys have moved out.
        if not self._has_a_hash(flow, ids):
            where = self._graph.describe(node.name)
            raise _Narrow(f"{where} addresses a bucket by a constant", node.name)

    def _has_a_hash(self, flow: _Flow, ids: Tensor) -> bool:
        graph, seen, pending = self._graph, {ids}, [ids]
        while pending:
            tensor = pending.pop()
            if tensor.node in flow.buckets:
                return True
            inputs = {graph[tensor].inputs[at] for at in key_flow.sources(graph, tensor)}
            inputs |= {node.inputs[at] for node, at in key_flow.feeders(graph, tensor)}
            pending += inputs - seen
            seen |= inputs
        return False

    def _trace(self, table: Table, flow: _Flow, tensor: Tensor, local: bool) -> bool:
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
            if regrouped and self._settled.get(table.name, True) and self._is_settled(tensor):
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

    def _counts_are_built_in(self, table: Table, route: Node) -> bool:
        graph = self._graph
        stitches = (
            Tensor(user.name)
            for split in graph.users(route.name)
            for user in graph.users(split.name)
            if user.op.endswith("DynamicStitch")
        )
        is_trained = any(node.op == "TfraCompatUpdate" for node, _ in self._accesses[table.name])
        return is_trained and any(graph.shape(each)[:1].is_fully_defined() for each in stitches)

    def _trace_feeder(self, table: Table, flow: _Flow, feeder: Access, local: bool) -> None:
        node, position = feeder
        try:
            self._trace(table, flow, node.inputs[position], local)
            flow.feeders.append(feeder)
        except _Narrow as narrow:
            if not self._settled.get(table.name):
                raise
            self.refusals.append((table, narrow.obstacle._replace(node=node.name)))

    def _is_padding(self, table: Table, node: Node) -> bool:
        value = self._graph.uniform_value(node)
        return node.op == "ZerosLike" or (value is not None and bool(value < table.rows))

    def _is_bucket(self, table: Table, flow: _Flow, tensor: Tensor) -> bool:
        graph, node = self._graph, self._graph[tensor]
        buckets = _bucket_count(graph, tensor)
        if buckets is None:
            return False
        if buckets != table.rows:
            if node.op in _STRING_HASHES:
                where = graph.describe(node.name)
                raise _Narrow(f"{where} has {buckets} buckets, and the table {table.rows} rows")
            return False
        if node.op not in _STRING_HASHES and table.options.keep_buckets is None:
            raise _Narrow(f"keep_buckets=False would remove those of {graph.describe(node.name)}")
        flow.buckets.add(node.name)
        return True

    def _follow_regrouped(self, table: Table, flow: _Flow) -> None:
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

    def _joins(self, table: Table, flow: _Flow, outputs: list[Tensor]) -> bool:
        """Whether all that an op mixes with regrouped ids can be widened too."""
        try:
            self._trace(table, flow, outputs[0], local=False)
        except _Narrow:
            return False
        return True

    def _drop_a_shared_table(self, settled: dict[str, bool]) -> bool:
        """Finds a table whose regrouped ids also go to something that needs buckets."""
        served = {
            (node.name, at)
            for name, flow in self._flows.items()
            for node, at in (*self._accesses[name], *flow.feeders)
        }
        for name, flow in self._flows.items():
            for node, position in list(flow.ends):
                harmless = node.op in key_flow.SHAPE_OPS or node.name in self._graph.retired
                if harmless or (node.name, position) in served:
                    continue
                reason = f"{self._graph.describe(node.name)} needs the same ids as buckets"
                if not settled.get(name):
                    self.reasons[name] = reason
                    del self._flows[name]
                    return True
                self.refusals.append((self._tables[name], Obstacle(reason, node.name)))
                flow.ends.remove((node, position))
        return False

    # Lowering

    def lower(self) -> None:
        graph = self._graph
        refused = {obstacle.node for _, obstacle in self.refusals}
        for name, flow in self._flows.items():
            table = self._tables[name]
            for tensor in flow.tensors:
                self._widen(table, flow, tensor)
            for node, position in (*self._accesses[name], *flow.feeders, *flow.ends):
                if node.name in graph.retired:
                    graph.refuse(graph[node.name], _no_buckets(table))
                elif node.name not in refused:
                    wide = self._widen(table, flow, node.inputs[position])
                    graph.put(key_flow.with_int64_input(graph, graph[node.name], position, wide))
            # Any id is a key once its modulo is gone.
            signed = any(graph[each].op == "FloorMod" for each in flow.buckets)
            for column in map(graph.__getitem__, map(self._columns.root, table.columns)):
                graph.put(
                    column.with_attrs(wide=True, negative_ids=signed or table.options.negative_ids)
                )

    def _widen(self, table: Table, flow: _Flow, tensor: Tensor) -> Tensor:
        if tensor in self._wide:
            return self._wide[tensor]
        graph, node = self._graph, self._graph[tensor]
        name = derived_name(node.name, "wide")
        if node.name in flow.buckets:
            wide = Tensor(graph.put(_without_buckets(graph, node, table.rows)).node, tensor.port)
        elif positions := key_flow.sources(graph, tensor):
            clone = node if flow.tensors[tensor] else graph.nodes.get(name, node.renamed(name))
            for at in positions:
                source = self._widen(table, flow, node.inputs[at])
                clone = key_flow.with_int64_input(graph, clone, at, source)
            wide = Tensor(graph.put(clone).node, tensor.port)
        elif key_flow.feeders(graph, tensor):
            wide = tensor
        else:
            return graph.add(node, "wide", "Cast", tensor, DstT=INT64)
        graph.unfeedable[tensor] = _no_buckets(table)
        if flow.tensors[tensor]:
            graph.unfetchable[tensor] = _no_buckets(table)
        self._wide[tensor] = wide
        return wide


def _no_buckets(table: Table) -> str:
    return (
        f"the table '{table.name}' gets whole hashes, no longer bucket ids. "
        "keep_buckets=True keeps the buckets"
    )


def _follows_a_hash(graph: Graph, name: str, rows: int) -> bool:
    seen, pending = {name}, [name]
    while pending:
        node = graph[pending.pop()]
        if node.op in _STRING_HASHES:
            return True
        # The way into a body is not followed: a hash of the table's size there is sign enough.
        if (node.op == "IteratorGetNext" or functions.is_call(graph, node)) and any(
            each.op in _STRING_HASHES and each.attr["num_buckets"].i == rows
            for function in graph.functions.values()
            for each in function.node_def
        ):
            return True
        if node.op not in key_flow.SHAPE_OPS:
            sources = {each.node for each in node.inputs if graph.dtype(each) in (INT32, INT64)}
            pending += sources - seen
            seen |= sources
    return False


def _bucket_count(graph: Graph, tensor: Tensor) -> int | None:
    node = graph[tensor]
    is_hashed_cross = node.op == "SparseCross" and node.attr("hashed_output").b
    if node.op in _STRING_HASHES or (is_hashed_cross and tensor.port == 1):
        return int(node.attr("num_buckets").i)
    if node.op == "SparseCrossHashed" and tensor.port == 1:
        return graph.integer(graph.named_inputs(node)["num_buckets"])
    return graph.integer(node.inputs[1]) if node.op == "FloorMod" else None


def _without_buckets(graph: Graph, node: Node, rows: int) -> Node:
    name = derived_name(node.name, "wide")
    widest = (2**63 - 1) // rows * rows
    if node.op == "FloorMod":
        return graph.make(name, "Cast", node.inputs[:1], node.device, DstT=INT64)
    if node.op == "SparseCrossHashed":
        old = graph.named_inputs(node)["num_buckets"]
        count = graph.add_constant(node, "buckets", widest, INT64, frame=old)
        return node.renamed(name).with_input(node.inputs.index(old), count)
    return node.renamed(name).with_attrs(num_buckets=widest)
