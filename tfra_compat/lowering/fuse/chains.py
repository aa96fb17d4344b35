"""A chain of stock ops that a fused op stands in for, and that stays in the graph beside it.

A run that fetches a tensor of the chain computes it with the stock ops. A run that feeds one takes
the *detours*: the Session connects the end of each chain in place of the fused op's output.

Much of such a chain only computes shapes, in ways that depend on what was known when it was built.
So those are not matched, but worked out, with a name for each size that is not known.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Union

from tfra_compat.graph import constants
from tfra_compat.graph.devices import host_of, is_accelerator
from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.patterns import Match, Pattern, extend_match
from tfra_compat.graph.walk import walk

# The elements of a shape, or of a scalar that is part of one.
Sizes = tuple[Union[int, str], ...]

_SUMMED = ("Reshape", ("Sum", "source", "axes"), "shape")
_MASKS = ("begin", "end", "shrink_axis", "ellipsis", "new_axis")
_LONGEST_SHAPE = 8


def masks_of(strided_slice: Node) -> list[int]:
    return [strided_slice.attr(f"{kind}_mask").i for kind in _MASKS]


class Chain:
    """Notes each op that a match relies on. One too many only costs a needless detour."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: set[str] = set()
        # The shapes of some tensors, and the values of some that hold shapes.
        self.shapes: dict[Tensor, Sizes] = {}
        self.values: dict[Tensor, Sizes | None] = {}
        self._results: set[str] = set()
        self._detours: dict[Tensor, Tensor] = {}

    # Matching

    def match(self, tensor: Tensor, pattern: Pattern, **known: Tensor) -> Match | None:
        found = Match(dict(known))
        if not extend_match(self.graph, tensor, pattern, found):
            return None
        if any(self.graph[name].attr("batch_dims").i for name in found.nodes):
            return None
        self.nodes.update(found.nodes)
        return found

    def readers(
        self, source: Tensor, pattern: Pattern, **known: Tensor
    ) -> Iterator[tuple[Tensor, Match]]:
        """The ops that read `source` and match, with that name for it in the pattern."""
        for user in self.graph.users(source.node):
            if found := self.match(Tensor(user.name), pattern, source=source, **known):
                yield Tensor(user.name), found

    def skip_identities(self, tensor: Tensor) -> Tensor:
        graph = self.graph
        while graph[tensor].op == "Identity":
            source = graph[tensor].inputs[0]
            # That one is the read of a ref variable, which may hold something else later.
            if graph.output_ports(graph[source])[source.port].arg.is_ref:
                break
            self.nodes.add(tensor.node)
            tensor = source
        return tensor

    def is_reshape_to(self, tensor: Tensor, shape: Sizes) -> bool:
        node = self.graph[tensor]
        if node.op != "Reshape" or self.value(node.inputs[1]) not in (shape, (-1, *shape[1:])):
            return False
        self.nodes.add(node.name)
        return True

    def waits_for_more(self, later: Tensor, earlier: Tensor) -> bool:
        """Whether a fused op would have to wait longer to stand in for `later` too."""
        graph = self.graph
        passed_on = graph.make(derived_name(later.node, "passed_on"), "Identity", [earlier])
        return bool(graph.order.lost(passed_on, edges_of(graph[later])))

    def before_reshapes(self, tensor: Tensor, shape: Sizes) -> Tensor:
        """The tensor whose elements were put into that shape."""
        while self.is_reshape_to(tensor := self.skip_identities(tensor), shape):
            tensor = self.graph[tensor].inputs[0]
        return tensor

    def before_unbroadcast(self, gradient: Tensor, shape: Sizes) -> Tensor:
        """What a binary op's gradient sums to that shape. The caller checks that it has it."""
        gradient = self.skip_identities(gradient)
        found = self.match(gradient, _SUMMED)
        if not found or self.value(found["shape"]) != shape:
            return gradient
        axes = self.graph[found["axes"]]
        if axes.op != "BroadcastGradientArgs":
            return gradient
        self.nodes.add(axes.name)
        # The other operand's shape has no say in the axes, but feeding it must have its effect.
        operands = list(map(self.value, axes.inputs))
        return found["source"] if operands[found["axes"].port] == shape else gradient

    def value(self, tensor: Tensor) -> Sizes | None:
        """The elements of a tensor that is computed from shapes and constants."""
        if tensor not in self.values:
            # Shapes that are not known yet may be later.
            if (value := self._evaluate(tensor)) is None:
                return None
            self.values[tensor] = value
            self.nodes.add(tensor.node)
        return self.values[tensor]

    def _evaluate(self, tensor: Tensor) -> Sizes | None:
        node = self.graph[tensor]
        if self.graph.dtype(tensor) not in (INT32, INT64):
            return None
        if node.op == "Const":
            value = constants.value_of(self.graph, tensor)
            is_short = value is not None and value.ndim <= 1 and value.size <= _LONGEST_SHAPE
            return tuple(value.reshape(-1).tolist()) if value is not None and is_short else None
        if node.op in ("Shape", "Size"):
            shape = self.shapes.get(node.inputs[0])
            return shape if node.op == "Shape" or shape is None else _product(shape)
        if node.op not in _SHAPE_ARITHMETIC:
            return None
        operands: list[Any] = []
        for each in node.inputs:
            operands.append(self.value(each))
            if operands[-1] is None:
                return None
        return _compute(node, *operands)

    # Editing

    def add(self, near: Node, role: str, op: str, *inputs: Any, **attrs: Any) -> Node:
        """A fused op, which is not in the graph until `put`. They run only on the CPU."""
        device = host_of(near.device) if is_accelerator(near.device) else near.device
        return self.graph.make(derived_name(near.name, role), op, inputs, device, **attrs)

    def put(self, fused: Node, *ends: Tensor) -> list[Tensor]:
        """Adds it after all that `ends` run after, and returns its outputs."""
        self._open_gates()
        self.graph.put(fused, *map(self.graph.__getitem__, ends))
        return self.graph.outputs(fused)

    def replace(self, end: str, outputs: Sequence[Tensor], is_result: bool = False) -> None:
        """Gives a node's name to `outputs`. No fused op makes use of a result, so it can be fed."""
        graph, node = self.graph, self.graph[end]
        apart = graph.put(node.renamed(derived_name(end, "apart"))).node
        for port, output in enumerate(outputs):
            self._detours.setdefault(output, Tensor(apart, port))
        if len(outputs) == 1:
            graph.replace(node, "Identity", *outputs)
        else:
            graph.replace(node, "IdentityN", outputs)
        self.nodes.update((end, apart))
        if is_result:
            self._results.add(end)

    def redirect(self, end: Tensor, output: Tensor) -> None:
        """For one of a node's several outputs. Its readers get `output` instead."""
        graph = self.graph
        for user, position in graph.consumers(end):
            graph.rewire(user.name, position, output)
        # A connection from `end` itself would miss a value that is fed to it.
        if output not in self._detours:
            self._detours[output] = graph.add(graph[end], f"apart_{end.port}", "Identity", end)

    def close(self) -> None:
        """Records the detours, and which feeds need them."""
        graph = self.graph
        graph.detours.update(self._detours)

        def constant_inputs(name: str) -> list[str]:
            return [each.node for each in graph[name].inputs if constants.is_fixed(graph, each)]

        for name in walk(self.nodes - self._results, constant_inputs):
            graph.inside_fusions.update(graph.outputs(graph[name]))

    def _open_gates(self) -> None:
        """An optimizer makes the gradients of one op wait for each other, which would run them."""
        graph = self.graph
        for gate in {graph[each].name for name in self.nodes for each in graph[name].controls}:
            scope, is_gate, _ = gate.partition("/tuple/group_deps")
            members = graph[gate].controls
            if (
                is_gate
                and gate not in graph.order.stand_ins
                and not self.nodes.isdisjoint(members)
                and all(name.startswith(f"{scope}/") for name in members)
                and is_gradient(graph, gate)
            ):
                graph.skip(gate, [edge for name in members for edge in edges_of(graph[name])])


_SHAPE_ARITHMETIC = frozenset(
    "Cast ConcatV2 ExpandDims Fill GatherV2 Identity Pack Prod Slice StridedSlice Sub".split()
)


def _product(sizes: Sizes) -> Sizes | None:
    numbers = [each for each in sizes if isinstance(each, int)]
    return sizes if len(sizes) == 1 else (math.prod(numbers),) if numbers == [*sizes] else None


def _compute(node: Node, first: Sizes, *others: Sizes) -> Sizes | None:
    if node.op in ("Cast", "ExpandDims", "Identity"):
        return first
    if node.op in ("ConcatV2", "Pack"):
        return sum(others[:-1] if node.op == "ConcatV2" else others, first)
    # The other operands of the remaining ops are single numbers.
    numbers = [each[0] for each in others if len(each) == 1 and isinstance(each[0], int)]
    if len(numbers) != len(others):
        return None
    if node.op == "Prod":
        return _product(first)
    if node.op in ("Fill", "Sub"):
        if len(first) != 1 or not isinstance(first[0], int) or not 0 <= first[0] <= _LONGEST_SHAPE:
            return None
        return tuple(numbers) * first[0] if node.op == "Fill" else (first[0] - numbers[0],)
    start = numbers[0]
    if node.op == "Slice":
        stop = len(first) if numbers[1] == -1 else start + numbers[1]
    elif node.op == "GatherV2" or masks_of(node) == [0, 0, 1, 0, 0]:
        stop = start + 1
    elif masks_of(node) == [0, 1, 0, 0, 0] and numbers[2] == 1:
        stop = len(first)
    else:
        return None
    return first[start:stop] if 0 <= start <= stop <= len(first) else None
