"""Tells the tables whose rows expire the global step, before they are written or saved.

A table that is never told counts its own training steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph import accesses
from tfra_compat.graph.graph import Graph, derived_name, enclosing_calls
from tfra_compat.graph.nodes import INT64, RESOURCE, Node, Tensor
from tfra_compat.lowering.core.context import Context


class _Access(NamedTuple):
    """An op that needs the time, and how the handle of a column reaches it."""

    node: Node
    handle: Tensor
    entrances: list[Tensor]
    column: Node

    @property
    def table(self) -> str:
        return accesses.table_of(self.column)

    @property
    def set_step_op(self) -> str:
        return derived_name(self.node.name, f"set_global_step/{self.column.name}")


def lower(context: Context) -> None:
    graph, running = context.graph, context.running
    if not any(table.options.expire_after_steps for table in context.tables.values()):
        return
    variable = context.aliases.variables.get(graph.hints.global_step() or "")
    if variable is None or not tf.as_dtype(variable.dtype).is_integer:
        return
    step = variable.node
    timed = [_reachable(graph, step, access) for access in _accesses(context)]
    # These tables' updates already run without the global step, so they keep their own count. If
    # only saves set the step, new rows would carry that of the last save, and expire early.
    self_timed = {
        each.table
        for each in timed
        if each.node.name in running and each.set_step_op not in running
        if each.node.op != "TfraCompatSave"
    }
    for access in timed:
        if access.table not in self_timed:
            inputs = (access.handle, _read(graph, step, access))
            device = access.column.device
            graph.put(graph.make(access.set_step_op, "TfraCompatSetGlobalStep", inputs, device))
            graph.wait_for(access.node.name, [access.set_step_op])


def _accesses(context: Context) -> Iterator[_Access]:
    graph = context.graph
    for node in [graph[name] for name in graph.changed]:
        if node.op in (*accesses.UPDATE_OPS, "TfraCompatUpsert"):
            handles = node.inputs[:1]
        elif node.op == "TfraCompatSave":
            handles = node.inputs[1 : 1 + node.attr("N").i]
        else:
            continue
        found = (_trace(graph, node, handle) for handle in handles)
        by_shard = {each.column.attr("shard_name").s: each for each in found}
        for access in by_shard.values():
            if context.swapped[access.table].options.expire_after_steps:
                yield access


def _trace(graph: Graph, node: Node, handle: Tensor) -> _Access:
    entrances = accesses.entrances(graph, handle)
    return _Access(node, handle, entrances, accesses.column_of(graph, handle))


def _reachable(graph: Graph, step: Node, access: _Access) -> _Access:
    """A ref variable neither enters a function nor changes in one, so the call is told instead."""
    arguments = [graph[each] for each in access.entrances if graph[each].op == "_Arg"]
    if step.op == "VarHandleOp" or not arguments:
        return access
    call = graph[enclosing_calls(arguments[0].name)[0]]
    return _trace(graph, call, arguments[0].inputs[0])


def _read(graph: Graph, step: Node, access: _Access) -> Tensor:
    """The global step as int64. Outside control flow, all tables share one read."""
    near = access.node._replace(name=access.set_step_op, inputs=()) if access.entrances else step
    variable, dtype = Tensor(step.name), step.attr("dtype").type
    for number, entrance in enumerate(access.entrances):
        name = derived_name(near.name, f"entrance_{number}")
        variable = accesses.carry(
            graph, graph[entrance], entrance.port, variable, name, step.device
        )
    if step.op == "VarHandleOp":
        value = graph.add(near, "read", "ReadVariableOp", variable, dtype=dtype, device=step.device)
    else:
        value = graph.add(near, "read", "Identity", variable, T=dtype, device=step.device)
    if access.entrances:
        # Otherwise each turn of a loop would read it at once, before the turns before it ran.
        others = [each for each in access.node.inputs if graph.dtype(each) != RESOURCE]
        ready = graph.add(near, "ready", "IdentityN", others)
        graph.wait_for(value.node, [ready.node, *access.node.controls])
    return graph.add(near, "value", "Cast", value, DstT=INT64, device=step.device)
