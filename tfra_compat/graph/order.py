"""Finds what an edit would stop a node from waiting for.

TensorFlow leaves out an op's control edge when one of its data inputs already carries it. So an
edit that drops any input, even a constant, can drop a training step or an assertion with it.

What a node waits for is found by going back through the ops that only compute. That ends at control
edges, and at *barriers*: ops that touch state, and those of control flow. Every edit keeps these,
so for a node of the unedited graph the answer never changes, and is worked out once.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tfra_compat.graph.nodes import RESOURCE, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.internals import op_def_registry

if TYPE_CHECKING:
    from tfra_compat.graph.graph import Graph

# An edge is the tensor that it carries, or has this port.
CONTROL = -1
_CONTROL_FLOW = ("Enter", "Exit", "Merge", "NextIteration", "Switch", "_Arg")
# They give the same thing whenever they run.
_SOURCES = ("TfraCompatColumn", "VarHandleOp", "Variable", "VariableV2")
# Where such an op changes nothing, Grappler removes it, and with it all that only its shape or
# bounds waited for.
_REMOVABLE = ("BroadcastTo", "Reshape", "Slice", "StridedSlice", "Transpose")


def edges_of(node: Node) -> list[Tensor]:
    return [*node.inputs, *(Tensor(name, CONTROL) for name in node.controls)]


def _lasting_edges_of(node: Node) -> list[Tensor]:
    return edges_of(node._replace(inputs=node.inputs[:1]) if node.op in _REMOVABLE else node)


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
        # Stateless nodes whose stand-ins leave out a stateful op on purpose.
        self.cut: set[str] = set()
        # Stand-ins for the value of a swapped table: its handles. None for any other tensor.
        self.handles_of: Callable[[Tensor], Sequence[Tensor] | None] = lambda tensor: None
        # A set of edges is an integer, with a bit for each of these.
        self._edges: list[Tensor] = []
        self.bit_of: dict[Tensor, int] = {}
        self._behind: dict[object, dict[str, int]] = collections.defaultdict(dict)

    def lost(self, new: Node, edges: Iterable[Tensor], merged: Container[str] = ()) -> list[Tensor]:
        """The edges that `new` lacks to run after all that `edges` lead to, but for `merged`."""
        own = set(edges_of(new))
        pending = [edge for edge in edges if edge not in own]
        if not pending:
            return []
        kept = _Kept(self, self._graph, self._base, new)
        lost = []

        def onward(edge: Tensor) -> Iterable[Tensor]:
            if edge.node in merged:
                return edges_of(self._base[edge])
            if edge in own or self._is_source(edge):
                return ()
            is_passed = edge.port != CONTROL and edge.node not in self.cut
            if is_passed and not is_barrier(self.op_of(edge)):
                if edge.node not in self._base.nodes:
                    return () if kept.has(edge) else edges_of(self._graph[edge])
                waits = self.waits_of(edge.node)
                # One edge is quicker to look for than all are to list.
                return self._decode(waits & ~kept.bits if waits & (waits - 1) else waits)
            moved = self.stand_ins.get(edge.node)
            is_moved = moved and all(each.port == CONTROL for each in moved)
            if not is_moved and kept.has(edge):
                return ()
            others = self._stand_in(edge)
            if others is None:
                lost.append(edge)
            return others or ()

        list(walk(pending, onward))
        return sorted(lost)

    def op_of(self, edge: Tensor) -> str:
        """Empty for a node that a later edit will add."""
        node = self._base.nodes.get(edge.node) or self._graph.nodes.get(edge.node)
        return node.op if node else ""

    def _is_source(self, edge: Tensor) -> bool:
        """A function's other arguments can order the rounds of a loop."""
        if self.op_of(edge) == "_Arg" and edge.port != CONTROL:
            return bool(self._graph[edge].attrs["T"].type == RESOURCE)
        return self.op_of(edge) in _SOURCES

    def _stand_in(self, edge: Tensor) -> Sequence[Tensor] | None:
        handles = self.handles_of(edge) if edge.port != CONTROL else None
        if handles is None and edge.node in self.stand_ins:
            return self.stand_ins[edge.node]
        return handles if edge.port != CONTROL else self.handles_of(edge)

    def waits_of(self, name: str, edges: Callable[[Node], list[Tensor]] = edges_of) -> int:
        """The control edges and the barriers that are nearest behind a node of `base`."""
        base, behind, pending = self._base, self._behind[edges], [name]
        while name not in behind:
            node, bits, count = base.nodes[pending[-1]], 0, len(pending)
            for edge in edges(node) if node.op not in (*_SOURCES, "_Arg") else ():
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
        if edge not in self.bit_of:
            self.bit_of[edge] = len(self._edges)
            self._edges.append(edge)
        return self.bit_of[edge]

    def _decode(self, bits: int) -> Iterator[Tensor]:
        while bits:
            bit = bits.bit_length() - 1
            bits ^= 1 << bit
            yield self._edges[bit]


class _Kept:
    """What a new node already runs after. The search goes only as far as a question needs."""

    def __init__(self, order: Order, graph: Graph, base: Graph, node: Node) -> None:
        self._order, self._graph, self._base = order, graph, base
        self._pending = collections.deque(edges_of(node))
        self._edges, self._names = set(self._pending), {node.name}
        self._names.update(edge.node for edge in self._edges)

    def has(self, edge: Tensor) -> bool:
        # The outputs of a Switch live in different branches.
        is_branch = edge.port != CONTROL and self._order.op_of(edge).endswith("Switch")
        while edge not in self._edges and (is_branch or edge.node not in self._names):
            if not self._pending:
                bit = self._order.bit_of.get(edge)
                return bit is not None and bool(self.bits >> bit & 1)
            self._search()
        return True

    @functools.cached_property
    def bits(self) -> int:
        while self._pending:
            self._search()
        bits = 0
        for edge in self._edges:
            if edge.node in self._base.nodes and self._base[edge].op != "Merge":
                bits |= self._order.waits_of(edge.node, _lasting_edges_of)
        return bits

    def _search(self) -> None:
        """Goes back through one edited node. What is behind the others is known."""
        edge = self._pending.popleft()
        if edge.node not in self._graph.changed:
            return
        node = self._graph[edge]
        if original := self._graph.cloned_barrier(node):
            self._edges.add(Tensor(original.name, edge.port))
            self._names.add(original.name)
        for each in _lasting_edges_of(node) if node.op not in ("Merge", "_Arg") else ():
            if each not in self._edges:
                self._edges.add(each)
                self._names.add(each.node)
                self._pending.append(each)
