"""Follows each variable to the ops that use it.

An alias is a tensor that stands for a whole variable: its handle, its ref, its value, or the values
of several variables joined along their rows. Aliases pass through Identity, control flow and calls.
Any other op that takes an alias is a use.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Container
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph import constants, families, functions
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor, dims_of

_PASSING = frozenset({"Identity", "RefIdentity", "Switch", "RefSwitch", "Snapshot", "StopGradient"})


class Kind(enum.Enum):
    HANDLE = enum.auto()
    REF = enum.auto()
    VALUE = enum.auto()


class Alias(NamedTuple):
    parts: tuple[str, ...]
    kind: Kind
    # The op that took each part's value. None did for a ref, whose value follows its updates.
    reads: tuple[str, ...] = ()


class Use(NamedTuple):
    """Input `position` of `node` is an alias."""

    node: str
    position: int
    parts: tuple[str, ...]
    # Whether the op gets the variable itself, and so can change it, or only its value.
    direct: bool


@dataclasses.dataclass(eq=False)
class Variable:
    node: Node
    uses: list[Use] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.name = self.node.name
        self.dtype: int = self.node.attr("dtype").type
        self.shape = dims_of(self.node.attr("shape").shape) or ()
        self.container: str = self.node.attr("container").s.decode()
        self.shared_name: str = self.node.attr("shared_name").s.decode() or self.name


class Aliases:
    """Expands, in `graph`, the calls that a variable is passed to.

    The `idle` nodes are no uses: they run only if they are fetched.
    """

    def __init__(self, graph: Graph, idle: Container[str] = ()) -> None:
        self.graph, self._idle = graph, idle
        self.variables = {
            node.name: Variable(node)
            for node in graph.of_type("VarHandleOp", "VariableV2", "Variable")
        }
        self.of: dict[Tensor, Alias] = {}
        self._pending: collections.deque[Tensor] = collections.deque()
        self._joins: list[tuple[Node, int]] = []
        self._loop_results: set[str] = set()
        for variable in self.variables.values():
            kind = Kind.HANDLE if variable.node.op == "VarHandleOp" else Kind.REF
            self._add(Tensor(variable.name), Alias((variable.name,), kind))
        while self._pending:
            self._follow_pending()
            self._joins = [join for join in self._joins if not self._is_join(join[0])]
        for node, position in self._joins:
            self._use(node, position, direct=False)

    def variable_of(self, tensor: Tensor) -> str | None:
        """The one variable that the tensor stands for."""
        alias = self.of.get(tensor)
        return alias.parts[0] if alias and len(alias.parts) == 1 else None

    def _add(self, tensor: Tensor, alias: Alias) -> None:
        if tensor not in self.of:
            self.of[tensor] = alias
            self._pending.append(tensor)

    def _use(self, node: Node, position: int, direct: bool) -> None:
        parts = self.of[node.inputs[position]].parts
        for part in dict.fromkeys(() if node.name in self._idle else parts):
            self.variables[part].uses.append(Use(node.name, position, parts, direct))

    def _follow_pending(self) -> None:
        while self._pending:
            tensor = self._pending.popleft()
            for node, _ in self.graph.consumers(tensor):
                if functions.is_call(self.graph, node):
                    functions.expand(self.graph, node)
            for node, position in self.graph.consumers(tensor):
                self._follow(node, position, self.of[tensor])

    def _follow(self, node: Node, position: int, alias: Alias) -> None:
        graph = self.graph
        takes_ref = alias.kind is Kind.REF and node.op != "_Arg"
        takes_ref = takes_ref and graph.input_ports(node)[position].arg.is_ref
        if alias.kind is Kind.REF and not takes_ref:
            alias = alias._replace(kind=Kind.VALUE)
        enters = families.enters_a_loop(node) and node.attr("is_constant").b
        if (node.op in _PASSING and position == 0) or enters or node.op == "_Arg":
            if alias.kind is Kind.VALUE and not alias.reads and self._copies(node):
                alias = alias._replace(reads=(node.name,))
            for output in graph.outputs(node):
                self._add(output, alias)
        elif node.op == "ReadVariableOp":
            self._add(Tensor(node.name), Alias(alias.parts, Kind.VALUE, (node.name,)))
        elif node.op == "ConcatV2" and alias.kind is Kind.VALUE:
            self._joins.append((node, position))
        elif functions.is_call(graph, node):
            self._follow_call(node, position, alias)
        elif not self._is_idle_result(node):
            self._use(node, position, direct=alias.kind is not Kind.VALUE)
            outputs = graph.output_ports(node) if takes_ref and position == 0 else []
            if outputs and outputs[0].arg.is_ref and node.op not in ("RefEnter", "RefMerge"):
                self._add(Tensor(node.name), alias)

    def _copies(self, node: Node) -> bool:
        """Otherwise it hands on the very buffer that a ref variable is updated in."""
        devices = (node.device, self.graph[node.inputs[0]].device)
        if node.op != "Identity" or devices[0] == devices[1]:
            return node.op == "Snapshot"
        here, there = map(tf.DeviceSpec.from_string, devices)
        return bool(here.job and there.job and here.job != there.job)

    def _follow_call(self, call: Node, position: int, alias: Alias) -> None:
        if not functions.is_loop(call):
            return
        result = functions.loop_invariant_result(self.graph, call, position)
        if result:
            self._loop_results.add(result)
            self._add(Tensor(call.name, position), alias)
            return
        # The body sees the variable in the first round only.
        self._use(call, position, direct=True)

    def _is_idle_result(self, node: Node) -> bool:
        """Once a call has a gradient, it returns all its tensors, whether needed or not."""
        if node.op == "_Retval" and self.of[node.inputs[0]].kind is Kind.HANDLE:
            result = functions.result_of(node)
            if self.graph[result].op.endswith("PartitionedCall"):
                return not self.graph.consumers(result)
        if node.op != "OptionalFromValue":
            return node.name in self._loop_results
        return all(
            user.op == "_Retval" and not self.graph.consumers(functions.result_of(user))
            for user in self.graph.users(node.name)
        )

    def _is_join(self, node: Node) -> bool:
        *values, axis = node.inputs
        if constants.integer(self.graph, axis) != 0 or not all(
            value in self.of for value in values
        ):
            return False
        joined = [self.of[value] for value in values]
        parts = tuple(part for alias in joined for part in alias.parts)
        reads = tuple(read for alias in joined for read in alias.reads or [node.name])
        self._add(Tensor(node.name), Alias(parts, Kind.VALUE, reads))
        return True
