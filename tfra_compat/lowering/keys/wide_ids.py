"""Gives their keys to the tables that `widening.py` chose.

The tensors from the hash to the table get twins (see crossings.py), and all other consumers keep
the buckets. Only the ops that give regrouped tensors change in place.
"""

from __future__ import annotations

import functools

from tfra_compat.graph import key_flow
from tfra_compat.graph.nodes import INT64, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import accumulators, arithmetic, buckets, calls, moves
from tfra_compat.lowering.keys.flows import Flow
from tfra_compat.lowering.keys.twins import Twin
from tfra_compat.lowering.keys.widening import Widening


def lower(context: Context, widening: Widening) -> None:
    graph, flows = context.graph, widening.flows.values()
    cloner = _Cloner(context, {each for flow in flows for each in flow.regrouped})
    refused = {obstacle.node for _, obstacle in widening.refusals}
    # A tensor may be on the way of one table, and only beside that of another.
    for flow in flows:
        for tensor in sorted(flow.recipes):
            cloner.twin(flow, tensor)
    for name, flow in widening.flows.items():
        table = flow.table
        for tensor in sorted(flow.regrouped):
            cloner.twin(flow, tensor)
        readers = [(op, at) for op, at in widening.accesses[name] if op.inputs[at] in flow.recipes]
        for node, position in (*readers, *flow.feeders, *flow.ends):
            if node.name in graph.retired:
                graph.refuse(graph[node.name], _no_buckets(table))
            elif node.name not in refused:
                wide = cloner.twin(flow, node.inputs[position])
                if node.op == "SparseAccumulatorApplyGradient":
                    wide = accumulators.entering(graph, table, node, wide)
                graph.put(moves.with_keys(graph, graph[node.name], position, wide, node))
        cloner.note_signs(flow)
        _describe_keys(context, flow)


def _describe_keys(context: Context, flow: Flow) -> None:
    graph, table = context.graph, flow.table
    fields = context.key_fields[table.name] = flow.fields.all
    signed = table.options.negative_ids or flow.fields.are_signed
    attrs = {"wide": True, "negative_ids": signed, "key_fields": sorted(map(str, fields))}
    for column in map(graph.__getitem__, map(context.root, table.columns)):
        graph.put(column.with_attrs(**attrs))


class _Cloner:
    """Tables that need the same twin share it."""

    def __init__(self, context: Context, regrouped: set[Tensor]) -> None:
        self._context, self._graph, self._regrouped = context, context.graph, regrouped
        self._twins: dict[tuple[Tensor, str], Tensor] = {}
        # Found now, while the ops are as the user made them.
        self._entries = {each: moves.entries(self._graph, each) for each in regrouped}
        self._rewired: set[tuple[str, int]] = set()

    def twin(self, flow: Flow, tensor: Tensor) -> Tensor:
        if tensor in self._regrouped:
            return self._regroup(flow, tensor)
        role, limit = flow.role(tensor), flow.fields.guards.get(tensor)
        if not limit or tensor not in flow.recipes:
            return self._unguarded(flow, tensor, role)
        if (tensor, role) not in self._twins:
            twin = Twin(self._graph, tensor, role)
            self._twins[tensor, role] = Tensor(twin.name)
            arithmetic.guard(twin, self._unguarded(flow, tensor, f"{role}/unguarded"), limit)
        return self._twins[tensor, role]

    def _unguarded(self, flow: Flow, tensor: Tensor, role: str) -> Tensor:
        if (tensor, role) in self._twins:
            return self._twins[tensor, role]
        graph, way, twin = self._graph, flow.way, Twin(self._graph, tensor, role)
        is_hash = tensor in flow.fields.removed and tensor in flow.recipes
        has_keys = is_hash or (tensor in flow.recipes and bool(flow.earlier(tensor)))
        is_plain = not has_keys and not moves.is_container(graph, tensor)
        is_at_a_call = moves.is_at_a_call(graph, tensor)
        is_clone = not (is_plain or is_hash or is_at_a_call)
        is_clone = is_clone and tensor not in way.operands and tensor not in way.crossings
        # In a loop, a twin is among its own sources.
        wide = self._twins[tensor, role] = Tensor(twin.name, tensor.port if is_clone else 0)
        if is_plain:
            return graph.put(graph.make(twin.name, "Cast", [tensor], twin.node.device, DstT=INT64))
        graph.unfeedable[tensor] = _no_buckets(flow.table)
        twin_of = functools.partial(self.twin, flow)
        if is_hash:
            wide = buckets.remove(twin, flow.table.rows, flow.fields.removed[tensor])
            self._twins[tensor, role] = wide
        elif tensor in way.operands:
            [source] = way.earlier[tensor]
            arithmetic.repeat(twin, way.operands[tensor], self.twin(flow, source))
        elif tensor in way.crossings:
            way.crossings[tensor].carry(self._context, tensor, twin.name, twin_of)
        elif is_at_a_call:
            calls.carry(graph, tensor, twin.name, twin_of)
        else:
            positions = [at for _, at in moves.entries(graph, tensor)]
            sources = [self.twin(flow, twin.node.inputs[at]) for at in positions]
            clone = graph.nodes.get(twin.name, twin.node.renamed(twin.name))
            for at, source in zip(positions, sources):
                clone = moves.with_keys(graph, clone, at, source, twin.node)
            graph.put(clone if positions else moves.of_int64(clone))
        return wide

    def _regroup(self, flow: Flow, tensor: Tensor) -> Tensor:
        if (tensor, "") in self._twins:
            return self._twins[tensor, ""]
        graph = self._graph
        self._twins[tensor, ""] = tensor
        graph.unfeedable[tensor] = graph.unfetchable[tensor] = _no_buckets(flow.table)
        self._context.regrouped.add(tensor)
        if key_flow.feeders(graph, tensor):
            self._twins[tensor, ""] = accumulators.leaving(graph, flow.table, tensor)
            return self._twins[tensor, ""]
        for node, at in self._entries[tensor]:
            # Another output of the op may have been here first.
            if (node.name, at) not in self._rewired:
                self._rewired.add((node.name, at))
                source = self.twin(flow, node.inputs[at])
                graph.put(moves.with_keys(graph, graph[node.name], at, source, node))
        moves.retype(graph, tensor)
        return tensor

    def note_signs(self, flow: Flow) -> None:
        """Which twins are negative only where the stock ids are, so that a safe lookup can tell."""
        may_differ = flow.fields.may_stray or flow.fields.are_signed
        for tensor in () if may_differ else flow.recipes.keys() - self._regrouped:
            self._context.same_sign[self.twin(flow, tensor)] = tensor


def _no_buckets(table: Table) -> str:
    return (
        f"the table '{table.name}' gets whole hashes, no longer bucket ids. "
        "keep_buckets=True keeps the buckets"
    )
