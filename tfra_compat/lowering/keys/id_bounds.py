"""The least and the greatest id that any request can bring to a lookup."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph import key_flow
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.keys import buckets, operands

# Each is at its extremes where its operands are at theirs.
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Maximum": max,
    "Minimum": min,
    "Mul": operator.mul,
    "Sub": operator.sub,
}
# Beside the ids that they get, these give values from 0 up to those.
_WITH_ZEROS = ("Pad", "TfraCompatRoute")
# By comparison with `n`: whether it is true of the ids below a limit, and that limit less `n`.
_COMPARISONS = {
    "Less": (True, 0),
    "LessEqual": (True, 1),
    "Greater": (False, 1),
    "GreaterEqual": (False, 0),
}


class Bounds(NamedTuple):
    least: int
    most: int


def _around(values: Iterable[int]) -> Bounds:
    listed = list(values)
    return Bounds(min(listed), max(listed))


class IdBounds:
    """What the graph does not show gets the limits of its type. The graph must not change."""

    def __init__(self, graph: Graph, fed: Container[Tensor]) -> None:
        self._graph, self._fed = graph, fed
        self._known: dict[Tensor, Bounds] = {}

    def of(self, ids: Tensor) -> Bounds:
        if ids not in self._known:
            dtype = tf.as_dtype(self._graph.dtype(ids))
            self._known[ids] = limits = Bounds(int(dtype.min), int(dtype.max))
            found = None if ids in self._fed else self._find(ids)
            # Past those limits, values wrap around.
            if found and limits.least <= found.least and found.most <= limits.most:
                self._known[ids] = found
        return self._known[ids]

    def _find(self, ids: Tensor) -> Bounds | None:
        graph, node = self._graph, self._graph[ids]
        if node.op in ("Select", "SelectV2"):
            condition, *sides = node.inputs
            found = (self.given(condition, holds, e) for holds, e in zip((True, False), sides))
            return _around(itertools.chain(*found))
        if sources := key_flow.source_tensors(graph, ids):
            zero = [0] if node.op in _WITH_ZEROS else []
            return _around(itertools.chain(zero, *map(self.of, sources)))
        if node.op in _ARITHMETIC:
            corners = itertools.product(*map(self.of, node.inputs))
            return _around(itertools.starmap(_ARITHMETIC[node.op], corners))
        if node.op == "_Arg":
            return None if (outer := operands.outside(graph, ids)) == ids else self.of(outer)
        if (counts := buckets.counts(graph, ids)) is not None:
            return Bounds(0, int(counts.max()) - 1)
        return Bounds(0, 0) if node.op == "ZerosLike" else self._of_plain_ids(ids, node)

    def _of_plain_ids(self, ids: Tensor, node: Node) -> Bounds | None:
        found = operands.bounds(self._graph, ids)
        default = self.of(node.inputs[2]) if node.op == "LookupTableFindV2" else ()
        return _around([*found, *default]) if found else None

    def given(self, condition: Tensor, holds: bool, ids: Tensor) -> Bounds:
        """Of the ids that `tf.where` takes from one side, as an identity column's default does."""
        node, (least, most) = self._graph[condition], self.of(ids)
        if condition in self._fed:
            return Bounds(least, most)
        if node.op == ("LogicalAnd" if holds else "LogicalOr"):
            left, right = (self.given(each, holds, ids) for each in node.inputs)
            return Bounds(max(left.least, right.least), min(left.most, right.most))
        if node.op in _COMPARISONS and node.inputs[0] == ids:
            (is_below, shift), other = _COMPARISONS[node.op], self.of(node.inputs[1])
            if is_below == holds:
                return Bounds(least, min(most, other.most + shift - 1))
            return Bounds(max(least, other.least + shift), most)
        return Bounds(least, most)
