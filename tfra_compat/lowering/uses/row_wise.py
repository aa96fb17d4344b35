"""Expressions of a table's shape that can be computed for any chosen rows alone.

They are elementwise in the table's values, in uniform values, and in sparse gradients scattered
into zeros. An expression's span is the variables whose rows it lines up with.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from tfra_compat.graph import bundles, constants
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.lowering.core.context import Context

Span = tuple[str, ...]

# By op, the input whose one value it repeats.
_FILLING = {"BroadcastTo": 0, "Fill": 1, "Tile": 0}


class Rows(NamedTuple):
    """Chosen rows of one variable."""

    variable: str
    # Sets the clones for these rows apart from those for others.
    role: str
    frame: Tensor
    ids: Tensor
    # For each tensor of ids that was merged into `ids`, where its elements went.
    positions: dict[Tensor, Tensor]


class RowWise:
    def __init__(self, context: Context) -> None:
        self._context, self._source, self._graph = context, context.source, context.graph
        # The nodes of the expressions that `include` accepted.
        self.nodes: set[str] = set()
        # IdentityN nodes, by which Keras passes these gradients on together with all others.
        self.bundles: set[str] = set()
        self._clones: dict[str, list[str]] = collections.defaultdict(list)
        self.reads: dict[str, list[str]] = collections.defaultdict(list)
        self._restricted: dict[tuple[Tensor, str, str], Tensor] = {}

    def span(self, tensor: Tensor) -> Span:
        """Empty if the expression does not read a variable."""
        graph, node = self._source, self._source[tensor]
        if tensor in self._context.aliases.of:
            return self._context.aliases.of[tensor].parts
        if node.op == "Slice" and graph[node.inputs[1]].op == "ConcatOffset":
            whole, offset = self.span(node.inputs[0]), node.inputs[1]
            by_part = len(whole) == len(graph.outputs(graph[offset]))
            return (whole[offset.port],) if by_part else ()
        return next(filter(None, map(self.span, self._elementwise_inputs(tensor))), ())

    def scattered(self, tensor: Tensor) -> list[Node]:
        """The ops that scatter sparse gradients into this dense one."""
        if self._source[tensor].op == "UnsortedSegmentSum":
            return [self._source[tensor]]
        inputs = self._elementwise_inputs(tensor)
        found = {node.name: node for each in inputs for node in self.scattered(each)}
        return [found[name] for name in sorted(found)]

    def _elementwise_inputs(self, tensor: Tensor) -> list[Tensor]:
        node = self._source[tensor]
        if node.op == "IdentityN":
            return [node.inputs[tensor.port]]
        inputs = node.inputs if node.op in ELEMENTWISE else ()
        return [each for each in inputs if not self._source.has_one_element(each)]

    def include(self, tensor: Tensor, span: Span) -> bool:
        """Accepts the expression, if it works row by row."""
        found: set[Tensor] = set()
        pending = [(tensor, span)]
        while pending:
            tensor, span = pending.pop()
            if alias := self._context.aliases.of.get(tensor):
                if alias.parts != span:
                    return False
            elif tensor not in found:
                operands = self._operands(tensor, span)
                if operands is None:
                    return False
                found.add(tensor)
                pending += operands
        for each in found:
            (self.bundles if self._source[each].op == "IdentityN" else self.nodes).add(each.node)
        return True

    def _operands(self, tensor: Tensor, span: Span) -> list[tuple[Tensor, Span]] | None:
        graph, node = self._source, self._source[tensor]
        if node.op in ELEMENTWISE or node.op == "IdentityN":
            return [(each, span) for each in self._elementwise_inputs(tensor)]
        if node.op == "Slice" and self.span(tensor) == span:
            return [(node.inputs[0], self.span(node.inputs[0]))]
        if node.op == "UnsortedSegmentSum":
            return [] if len(span) == 1 else None
        if node.op in _FILLING:
            return [] if graph.has_one_element(node.inputs[_FILLING[node.op]]) else None
        return None if constants.uniform_value(node) is None else []

    def choose(
        self, near: Node, role: str, variable: str, ids: Sequence[Tensor], frame: Tensor
    ) -> Rows:
        """The rows that any of `ids` names."""
        graph = self._graph
        near = near._replace(device=self._context.device(variable))
        add = functools.partial(graph.add, near)
        flat_shape = graph.add_constant(near, f"{role}/shape", [-1], INT32, frame)
        flat, sizes = [], []
        for number, each in enumerate(ids):
            as_int64 = add(f"{role}/cast_{number}", "Cast", each, DstT=INT64)
            flat.append(add(f"{role}/flat_{number}", "Reshape", as_int64, flat_shape))
            sizes.append(add(f"{role}/size_{number}", "Size", flat[-1]))
        unique = add(f"{role}/ids", "Unique", self._context.join(near, f"{role}/all", flat, frame))
        positions = add(
            f"{role}/positions",
            "SplitV",
            Tensor(unique.node, 1),
            add(f"{role}/sizes", "Pack", sizes),
            graph.add_constant(near, f"{role}/axis", 0, INT32, frame),
            num_split=len(ids),
        )
        return Rows(variable, role, frame, unique, dict(zip(ids, graph.outputs(graph[positions]))))

    def restrict(self, tensor: Tensor, rows: Rows, reader: Node) -> Tensor:
        """The chosen rows of an expression that `include` accepted, for an op that takes it."""
        alias = self._context.aliases.of.get(tensor)
        # A ref is read by each op that takes it, when that op runs.
        near = reader if alias and not alias.reads else self._source[tensor]
        key = (tensor, rows.role, near.name)
        if key not in self._restricted:
            made = self._read(tensor, rows, near) if alias else self._clone(tensor, rows)
            self._restricted[key] = made
            if tensor.node in self.nodes:
                self._clones[tensor.node].append(made.node)
        return self._restricted[key]

    def retire(self, reason: str) -> None:
        """Leaves nothing waiting for the whole expressions."""
        graph = self._graph
        for bundle in map(self._source.__getitem__, sorted(self.bundles)):
            for port, tensor in enumerate(bundle.inputs):
                if tensor.node in self.nodes:
                    clone = next(v for (k, *_), v in self._restricted.items() if k == tensor)
                    bundles.take_out(graph, Tensor(bundle.name, port), clone)
        for name, clones in self._clones.items():
            graph.move_control_edges(name, clones)
        graph.retire(sorted(self.nodes), reason)

    def _read(self, value: Tensor, rows: Rows, near: Node) -> Tensor:
        context = self._context
        handle = context.handles(value)[context.aliases.of[value].parts.index(rows.variable)]
        role = f"{rows.role}_{near.inputs.index(value) if near.name != value.node else value.port}"
        found = context.read(near, role, "TfraCompatFind", rows.variable, handle, rows.ids)
        self.reads[rows.role].append(found.node)
        return found

    def _clone(self, tensor: Tensor, rows: Rows) -> Tensor:
        context, graph, node = self._context, self._graph, self._source[tensor]
        if node.op == "Slice":
            return self.restrict(node.inputs[0], rows, node)
        if node.op == "IdentityN":
            return self.restrict(node.inputs[tensor.port], rows, node)
        near = node._replace(device=context.device(rows.variable))
        if node.op in ELEMENTWISE:
            by_row = self._elementwise_inputs(tensor)
            inputs = (self.restrict(e, rows, node) if e in by_row else e for e in node.inputs)
            twin = near.twin(derived_name(node.name, rows.role))
            return graph.put(twin._replace(inputs=tuple(inputs)))

        def constant(role: str, value: object, dtype: int = INT32) -> Tensor:
            return graph.add_constant(near, f"{rows.role}/{role}", value, dtype, rows.frame)

        if node.op == "UnsortedSegmentSum":
            count = graph.add(near, f"{rows.role}/count", "Size", rows.ids)
            values, ids = node.inputs[:2]
            return graph.add(near, rows.role, node.op, values, rows.positions[ids], count)
        if node.op == "Const":
            value = constant("value", constants.uniform_value(node), graph.dtype(tensor))
        else:
            repeated = node.inputs[_FILLING[node.op]]
            value = graph.add(near, f"{rows.role}/value", "Reshape", repeated, constant("none", []))
        sizes = [
            graph.add(near, f"{rows.role}/count", "Shape", rows.ids),
            constant("row_shape", list(context.tables[rows.variable].row_shape)),
        ]
        shape = context.join(near, f"{rows.role}/shape", sizes, rows.frame)
        return graph.add(near, rows.role, "Fill", shape, value)
