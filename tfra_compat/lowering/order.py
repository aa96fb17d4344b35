"""Finds what an edit would stop a node from waiting for.

TensorFlow leaves out an op's control edge when one of its data inputs already carries it. So an
edit that drops any input, even a constant, can drop a training step or an assertion with it.

What a node waits for is found by going back through the ops that only compute. That ends at control
edges, and at *barriers*: ops that touch state, and those of control flow. Every edit keeps these,
so for a node of the unedited graph the answer never changes, and is worked out once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tfra_compat.internals import op_def_registry
from tfra_compat.lowering.nodes import RESOURCE, Node, Tensor
from tfra_compat.lowering.walk import walk

if TYPE_CHECKING:
    from tfra_compat.lowering.graph import Graph

# An edge is the tensor that it carries, or has this port.
CONTROL = -1
_CONTROL_FLOW = ("Enter", "Exit", "Merge", "NextIteration", "Switch")
# They give the same thing whenever they run, and a call waits for its own arguments.
_SOURCES = ("TfraCompatColumn", "VarHandleOp", "Variable", "VariableV2", "_Arg")


def edges_of(node: Node) -> list[Tensor]:
    return [*node.inputs, *(Tensor(name, CONTROL) for name in node.controls)]


@functools.cache
def is_barrier(op: str) -> bool:
    if op in _SOURCES:
        return False
    definition = op_def_registry.get(op)
    # An op that is not registered is a call of a function.
    if definition is None or op in _CONTROL_FLOW:
        return True
    return bool(definition.is_stateful or any(arg.is_ref for arg in definition.input_arg))


@functools.cache
def takes_a_handle(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is not None and any(arg.type == RESOURCE for arg in definition.input_arg)


class Order:
    """`graph` is being edited, and `base` is what it was."""

    def __init__(self, graph: Graph, base: Graph) -> None:
        self._graph, self._base = graph, base
        # For a node whose work is done elsewhere or not at all, the edges to wait for instead.
        self.stand_ins: dict[str, Sequence[Tensor]] = {}
        # The same for the value of a swapped table: its handles. None for any other tensor.
        self.handles_of: Callable[[Tensor], Sequence[Tensor] | None] = lambda tensor: None
        # A set of edges is an integer, with a bit for each of these.
        self._edges: list[Tensor] = []
        self._bits: dict[str, dict[int, int]] = {}
        self._behind: dict[str, int] = {}

    def lost(self, new: Node, edges: Iterable[Tensor], merged: Container[str] = ()) -> list[Tensor]:
        """The edges that `new` lacks to run after all that `edges` lead to, but for `merged`."""
        own = set(edges_of(new))
        pending = [edge for edge in edges if edge not in own]
        if not pending:
            return []
        reached = set(walk(own, self._through_edits))
        reached |= {original for edge in reached if (original := self._original_of(edge))}
        names = {new.name, *(edge.node for edge in reached)}

        @functools.cache
        def covered() -> int:
            bits = 0
            for edge in reached:
                if edge.node in self._base.nodes and self._base[edge].op != "Merge":
                    bits |= self._waits_of(edge.node)
            return bits

        def is_kept(edge: Tensor) -> bool:
            # The outputs of a Switch live in different branches.
            is_branch = edge.port != CONTROL and self._op(edge).endswith("Switch")
            if edge in reached or (edge.node in names and not is_branch):
                return True
            bits = self._bits.get(edge.node, {}).items()
            return any(covered() >> bit & 1 for port, bit in bits if port == edge.port)

        lost = []

        def onward(edge: Tensor) -> Iterable[Tensor]:
            if edge.node in merged:
                return edges_of(self._base[edge])
            if is_kept(edge) or self._op(edge) in _SOURCES:
                return ()
            if edge.port == CONTROL or is_barrier(self._op(edge)):
                others = self._stand_in(edge)
                if others is None:
                    lost.append(edge)
                return others or ()
            if edge.node not in self._base.nodes:
                return edges_of(self._graph[edge])
            waits = self._waits_of(edge.node)
            return self._decode(waits & ~covered()) if waits else ()

        list(walk(pending, onward))
        return sorted(lost)

    def _op(self, edge: Tensor) -> str:
        """Empty for a node that a later edit will add."""
        node = self._base.nodes.get(edge.node) or self._graph.nodes.get(edge.node)
        return node.op if node else ""

    def _stand_in(self, edge: Tensor) -> Sequence[Tensor] | None:
        handles = self.handles_of(edge) if edge.port != CONTROL else None
        if handles is None and edge.node in self.stand_ins:
            return self.stand_ins[edge.node]
        return handles if edge.port != CONTROL else self.handles_of(edge)

    def _through_edits(self, edge: Tensor) -> Iterable[Tensor]:
        is_passed = edge.node in self._graph.changed and self._op(edge) not in ("Merge", "_Arg")
        return edges_of(self._graph[edge]) if is_passed else ()

    def _original_of(self, edge: Tensor) -> Tensor | None:
        node = self._graph.nodes.get(edge.node)
        original = node and self._graph.cloned_barrier(node)
        return Tensor(original.name, edge.port) if original else None

    def _waits_of(self, name: str) -> int:
        """The control edges and the barriers that are nearest behind a node of `base`."""
        base, behind, pending = self._base, self._behind, [name]
        while name not in behind:
            node, bits, count = base.nodes[pending[-1]], 0, len(pending)
            for edge in edges_of(node) if node.op not in _SOURCES else ():
                if edge.port == CONTROL or is_barrier(base.nodes[edge.node].op):
                    bits |= 1 << self._bit(edge)
                elif edge.node in behind:
                    bits |= behind[edge.node]
                else:
                    pending.append(edge.node)
            if len(pending) == count:
                behind[pending.pop()] = bits
        return behind[name]

    def _bit(self, edge: Tensor) -> int:
        bits = self._bits.setdefault(edge.node, {})
        if edge.port not in bits:
            bits[edge.port] = len(self._edges)
            self._edges.append(edge)
        return bits[edge.port]

    def _decode(self, bits: int) -> Iterator[Tensor]:
        while bits:
            bit = bits.bit_length() - 1
            bits ^= 1 << bit
            yield self._edges[bit]
