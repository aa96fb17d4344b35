"""Replaces sinks by ops that run programs: see kernels/table/program.h."""

from __future__ import annotations

from typing import Any

from tfra_compat.graph import families, functions
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import INT32, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses import adam
from tfra_compat.lowering.uses.sweeps.schedule import Schedule
from tfra_compat.lowering.uses.sweeps.sinks import Sink
from tfra_compat.lowering.uses.sweeps.terms import Term
from tfra_compat.lowering.uses.updates import RULES


class _Program:
    """For one partition."""

    def __init__(self, context: Context, table: Table, shard: str) -> None:
        self._context, self._table, self._shard = context, table, shard
        self._text: list[str] = []
        self._values: dict[Term, int] = {}
        self._inputs: dict[str, int] = {}
        self.handles: dict[str, Tensor] = {}
        self._scalars: list[Tensor] = []
        self._scattered: list[Tensor] = []

    def emit(self, *words: object) -> int:
        self._text.append(" ".join(map(str, words)))
        return len(self._text) - 1

    def value(self, term: Term) -> int:
        if term not in self._values:
            self._values[term] = self._compute(term)
        return self._values[term]

    def _compute(self, term: Term) -> int:
        if term.op == "same":
            return self.value(term.operands[0])
        if term.op == "load":
            return self.emit("load", self.column(term.tensor))
        if term.operands:
            return self.emit(term.op, *map(self.value, term.operands))
        if term.op == "scalar":
            text = f"scalar {self.scalar(term.tensor)}"
        elif term.op == "scattered":
            text = f"scattered {_place(self._scattered, term.tensor)}"
        else:
            text = f"number {term.number!r}"
        if text not in self._inputs:
            self._inputs[text] = self.emit(text)
        return self._inputs[text]

    def scalar(self, tensor: Tensor) -> int:
        return _place(self._scalars, tensor)

    def column(self, alias: Tensor) -> int:
        context = self._context
        parts = context.aliases.of[alias].parts
        variable = next(each for each in parts if self._table.weights_of(each).name == self._shard)
        if variable not in self.handles:
            self.handles[variable] = _handle_in_frame(context, alias, variable)
        return list(self.handles).index(variable)

    def node(self, name: str, op: str, **attrs: Any) -> Node:
        context = self._context
        if op != "TfraCompatSweep" and not self.handles:
            self.column(Tensor(self._shard))
        scattered = [context.source[each] for each in self._scattered]
        ids, gradients = ([each.inputs[at] for each in scattered] for at in (1, 0))
        inputs = (list(self.handles.values()), ids, gradients, self._scalars)
        attrs.update(program=self._text, dtype=self._table.dtype)
        return context.graph.make(name, op, inputs, context.device(self._shard), **attrs)


def _place(items: list[Tensor], item: Tensor) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


def _handle_in_frame(context: Context, alias: Tensor, variable: str) -> Tensor:
    """It waits for no write in that branch or loop, which the program may be doing itself."""
    aliases, node = context.aliases, context.source[alias]
    while node.inputs and not families.is_entrance(node):
        sources = node.inputs[alias.port :] if functions.is_loop(node) else node.inputs
        alias = next(e for e in sources if e in aliases.of and variable in aliases.of[e].parts)
        node = context.source[alias]
    return context.handles(alias)[aliases.of[alias].parts.index(variable)]


def lower_statistic(context: Context, table: Table, sink: Sink) -> dict[str, str]:
    """Returns the op that reads each partition."""
    graph, node, [term] = context.graph, sink.node, sink.terms
    is_sum = node.op != "HistogramSummary"
    attrs = {"T": graph.dtype(Tensor(node.name)), "divisor": sink.divisor} if is_sum else {}
    results, frame = {}, None
    for number, shard in enumerate(sink.span):
        program = _Program(context, table, shard)
        program.value(term)
        name = derived_name(node.name, f"part_{number}")
        made = program.node(name, "TfraCompatSum" if is_sum else "TfraCompatEvaluate", **attrs)
        results[shard] = frame = graph.put(made, node)
    values = list(results.values())
    if is_sum:
        total = values[0] if len(values) == 1 else graph.add(node, "total", "AddN", values)
        if node.op == "EuclideanNorm":
            total = graph.add(node, "root", "Sqrt", total)
        if sink.rank:
            ones = graph.add_constant(node, "shape", [1] * sink.rank, INT32, frame)
            total = graph.add(node, "kept", "Reshape", total, ones)
        graph.replace(node, "Identity", total)
    else:
        graph.put(graph[node.name].with_input(1, values[0]).with_attrs(T=table.dtype))
    return {shard: each.node for shard, each in results.items()}


def lower_writes(context: Context, table: Table, schedule: Schedule, group: list[Sink]) -> str:
    """Returns the op that does them all."""
    graph, last = context.graph, group[-1].node
    program = _Program(context, table, group[0].span[0])
    loads = _loads_by_version(context, schedule, group)
    merged = schedule.between(group) if len(group) > 1 else set()
    for write in (None, *group):
        if write:
            _emit_write(context, program, write, merged)
        for load in loads.get(write, ()):
            program.value(load)
    sweep = program.node(context.effect_name(last), "TfraCompatSweep")
    graph.put(sweep, *(each.node for each in group), merged=merged)
    for other in group[:-1]:
        context.replace_effect(other.node._replace(controls=(sweep.name,)), "NoOp", merged=merged)
    return sweep.name


def _loads_by_version(
    context: Context, schedule: Schedule, group: list[Sink]
) -> dict[Sink | None, list[Term]]:
    """By the last write that they see. A write's own loads see all, and need no place."""
    found: dict[Sink | None, list[Term]] = {}
    for sink in group:
        for load in sink.leaves("load"):
            for variable, taken in schedule.reads(load, sink.span):
                seen = [
                    each
                    for each in group
                    if variable in map(context.aliases.variable_of, each.targets)
                    and schedule.precedes(each.name, taken)
                ]
                if taken != sink.name:
                    found.setdefault(seen[-1] if seen else None, []).append(load)
    return found


def _emit_write(context: Context, program: _Program, write: Sink, merged: set[str]) -> None:
    graph, node = context.graph, write.node
    values = list(map(program.value, write.terms))
    if not write.rule:
        for target, value in zip(write.targets, values):
            program.emit("store", program.column(target), value)
        return
    named = context.source.named_inputs(node)
    columns = list(map(program.column, write.targets))
    frame = next(iter(program.handles.values()))
    if rule := RULES.get(write.rule):
        name, flag = rule.name, bool(rule.flag and node.attr(rule.flag).b)
        # Only one of FTRL's two ops has a shrinkage.
        scalars = [
            named.get(each) or graph.add_constant(node, "zero", 0, node.attr("T").type, frame)
            for each in rule.scalars.split()
        ]
    else:
        # Every row is in this step's batch.
        name, flag = "lazy_amsgrad" if "vhat" in named else "lazy_adam", False
        scalars = adam.scalars_of_dense_op(graph, node, frame, merged)
    program.emit("apply", name, int(flag), *values, *columns, *map(program.scalar, scalars))
