"""Follows a sparse gradient that lists all ids: back to its branch, and on to its readers."""

from __future__ import annotations

import re
from typing import NamedTuple

from tfra_compat.graph import constants, families, functions
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.restate.draft import Draft

_SPARSE_APPLY = re.compile(r"(Resource)?SparseApply\w+")
# A zero gradient leaves their row as it is.
_INDIFFERENT = re.compile(r"(Resource)?(Scatter(Add|Sub)|SparseApplyAdagrad(V2)?)")
_HANDING_ON = ("Enter", "Exit", "Merge", "NextIteration", "Switch")
_KEEPING_ZEROS = ("Abs", "Cast", "CheckNumerics", "Identity", "Neg", "Sign", "Sqrt", "Square")


class Listing(NamedTuple):
    """Where a branch ends, with all ids and a dense gradient: at Merge or `_Retval` nodes."""

    ids_end: str
    rows_end: str
    position: int


def earlier_ids(graph: Graph, ids: Tensor) -> list[Tensor]:
    node = graph[ids]
    if functions.is_call(graph, node):
        if functions.is_loop(node) or node.op in graph.functions:
            return []
        functions.expand(graph, node)
        return [Tensor(each.name) for each in functions.results(graph, node, ids.port)]
    if node.op in ("ConcatV2", "IdentityN", "Merge"):
        by_op = {"ConcatV2": node.inputs[:-1], "IdentityN": node.inputs[ids.port :][:1]}
        return list(by_op.get(node.op, node.inputs))
    passes = node.op in (*_HANDING_ON, "Cast", "Identity", "Unique", "_Retval")
    return [node.inputs[0]] if passes else []


class Reach:
    """Follows the ids and the rows of a listing to all that read them.

    Attributes:
      rows: The tensors with an entry for each of the ids.
      stepping: The optimizer ops that move a row whose gradient is zero.
    """

    def __init__(self, draft: Draft, listing: Listing) -> None:
        self._draft, self._graph, self._listing = draft, draft.graph, listing
        graph = draft.graph
        self.ids = set(walk([Tensor(listing.ids_end)], self._later_ids))
        gathers = (
            Tensor(user.name)
            for each in self.ids
            for user, position in graph.consumers(each)
            if position == 1 and self._gathers_state(user)
        )
        self.rows = set(walk([Tensor(listing.rows_end), *gathers], self._later_rows))
        self._readers = {
            user.name: user for each in (*self.ids, *self.rows) for user, _ in graph.consumers(each)
        }
        # The largest set that is zero if the rest of it is, since a v1 loop leads back to itself.
        self._zeros = set(self.rows)
        while others := {each for each in self._zeros if not self._is_zero(each)}:
            self._zeros -= others
        self.stepping = sorted(
            name
            for name, node in self._readers.items()
            if _SPARSE_APPLY.fullmatch(node.op) and not _INDIFFERENT.fullmatch(node.op)
        )

    def _handed_on(self, tensor: Tensor, user: Node, position: int) -> list[Tensor]:
        graph = self._graph
        if user.op == "IdentityN":
            return [Tensor(user.name, position)]
        if user.op == "Switch":
            return graph.outputs(user) if position == 0 else []
        joins = user.op == "ConcatV2" and constants.integer(graph, user.inputs[-1]) == 0
        passes = user.op in (*_HANDING_ON, "Cast", "Identity", "_Retval")
        return [Tensor(user.name)] if joins or passes else []

    def _onward(self, tensor: Tensor) -> list[Tensor]:
        graph, node = self._graph, self._graph[tensor]
        if node.op == "_Retval":
            result = functions.result_of(node)
            return [] if functions.is_loop(graph[result]) else [result]
        return [each for use in graph.consumers(tensor) for each in self._handed_on(tensor, *use)]

    def _later_ids(self, ids: Tensor) -> list[Tensor]:
        uniques = [
            Tensor(user.name) for user, _ in self._graph.consumers(ids) if user.op == "Unique"
        ]
        return [*self._onward(ids), *uniques]

    def _later_rows(self, rows: Tensor) -> list[Tensor]:
        users = (user for user, _ in self._graph.consumers(rows))
        results = (user for user in users if user.op in ELEMENTWISE or self._sums_duplicates(user))
        return [*self._onward(rows), *(Tensor(user.name) for user in results)]

    def _gathers_state(self, node: Node) -> bool:
        return (
            node.op in ("GatherV2", "ResourceGather") and node.inputs[0] in self._draft.aliases.of
        )

    def _sums_duplicates(self, node: Node) -> bool:
        if node.op != "UnsortedSegmentSum":
            return False
        positions = node.inputs[1]
        return (
            positions.port == 1
            and Tensor(positions.node) in self.ids
            and self._graph[positions].op == "Unique"
        )

    def _is_zero(self, rows: Tensor) -> bool:
        """Whether the listing's entries are."""
        graph, node = self._graph, self._graph[rows]
        if node.name == self._listing.rows_end or functions.is_call(graph, node):
            inputs = (
                [] if node.op in ("Merge", "_Retval") else functions.results(graph, node, rows.port)
            )
            return all(Tensor(e.name) in self._zeros for e in inputs if Tensor(e.name) in self.rows)
        operands = node.inputs[rows.port :][:1] if node.op == "IdentityN" else node.inputs
        zeros = [each in self._zeros for each in operands]
        if node.op in ("Mul", "RealDiv", "DivNoNan"):
            return any(zeros) if node.op == "Mul" else zeros[0]
        if node.op in ("ClipByValue", "Maximum", "Minimum"):
            signs = {"ClipByValue": (-1, 1), "Maximum": (-1,), "Minimum": (1,)}[node.op]
            bounds = (constants.value_of(graph, each) for each in operands[1:])
            return zeros[0] and all(
                bound is not None and bool((bound * sign >= 0).all())
                for bound, sign in zip(bounds, signs)
            )
        if node.op in ("Add", "AddN", "AddV2", "Sub"):
            return all(zeros)
        moving = ("ConcatV2", "IdentityN", "UnsortedSegmentSum", "_Retval", *_HANDING_ON)
        is_kept = node.op in (*moving, *_KEEPING_ZEROS)
        return is_kept and all(each in self._zeros for each in operands if each in self.rows)

    def unserved(self) -> list[str]:
        """The readers that would notice if the zero rows were gone."""
        found = [name for name, node in self._readers.items() if not self._is_served(node)]
        in_v1_loop = any(families.ends_a_round(self._graph[each]) for each in self.ids)
        return found + [name for name in self.stepping if in_v1_loop or is_in_body(name)]

    def _is_served(self, node: Node) -> bool:
        graph, result = self._graph, Tensor(node.name)
        if node.op == "Unique":
            return all(
                self._sums_duplicates(each) and each.inputs[0] in self.rows
                for each, _ in graph.consumers(Tensor(node.name, 1))
            )
        if node.op == "_Retval":
            return not functions.is_loop(graph[functions.result_of(node)])
        if result in self.ids or result in self.rows or node.op == "IdentityN":
            return True
        if node.op == "Shape":
            return self._only_counts_sums(node)
        if node.op == "UnsortedSegmentSum":
            return node.inputs[0] in self._zeros and node.inputs[1] in self.ids
        if _INDIFFERENT.fullmatch(node.op) or _SPARSE_APPLY.fullmatch(node.op):
            named = graph.named_inputs(node)
            rows = named.get("grad") or named["updates"]
            return rows in self._zeros and named["indices"] in self.ids
        if node.op == "HistogramSummary":
            return True
        is_total = node.op == "L2Loss" or (node.op == "Sum" and graph.has_one_element(result))
        return is_total and node.inputs[0] in self._zeros

    def _only_counts_sums(self, shape: Node) -> bool:
        """As an optimizer counts the distinct ids, to sum the rows of each."""
        graph = self._graph
        counts = [user for user, _ in graph.consumers(shape.name)]
        sums = [each for count in counts for each in graph.consumers(count.name)]
        return all(each.op == "StridedSlice" for each in counts) and all(
            position == 2 and self._sums_duplicates(node) for node, position in sums
        )
