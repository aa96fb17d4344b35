"""Drops the zero gradient that a branch gives for every row of a table that it does not look up.

Where the other branch has a sparse gradient, TensorFlow lists all ids, with a row of zeros for
each. Most optimizers do nothing with those. One that does, as momentum does, takes its dense step
in such a run.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tfra_compat.graph import constants, functions
from tfra_compat.graph.graph import Graph, derived_name, is_in_body
from tfra_compat.graph.nodes import BOOL, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.tables import Obstacle
from tfra_compat.lowering.restate.calls import Calls, beside, forget_shape
from tfra_compat.lowering.restate.dense_steps import STEP
from tfra_compat.lowering.restate.draft import Draft, Shape
from tfra_compat.lowering.restate.listings import Listing, Reach, earlier_ids

_REASON = (
    "it is part of a swapped table's gradient, which no longer lists every row as zero for a "
    "branch that does not look the table up"
)


class ZeroRows:
    """For the gradients of one variable.

    Attributes:
      steps: The optimizer ops that need a dense step, and after which branches.
    """

    def __init__(self, draft: Draft, calls: Calls, variable: str, shape: Shape) -> None:
        self._draft, self._graph, self._calls = draft, draft.graph, calls
        self._variable, self._shape = variable, shape
        self.steps: list[tuple[str, Listing]] = []

    def drop(self, ids: Tensor) -> None:
        """Wherever these ids come from such a branch."""
        draft, graph = self._draft, self._graph
        for listing in list(self._listings(ids)):
            end = graph[listing.rows_end]
            dense = end.inputs[listing.position]
            if end.op == "Merge":
                scatters: list[Node] | None = [] if _v1_zeros(graph, dense) else None
            else:
                scatters = self._calls.scatters(dense)
            if scatters is None or not draft.may_edit(listing.ids_end, [self._variable]):
                continue
            reach = Reach(draft, listing)
            unserved, stepping = reach.unserved(), reach.stepping
            if draft.is_running(listing.ids_end):
                # The Session's branch has no output to tell a new optimizer that it was taken.
                late = [each for each in stepping if derived_name(each, STEP) not in draft.running]
                stepping = [each for each in stepping if each not in late]
                for name in (*unserved, *late):
                    reason = f"{graph.describe(name)} needs a zero gradient for all its rows"
                    draft.obstacles.append((self._variable, Obstacle(reason, name)))
            elif unserved:
                continue
            draft.record_edit(listing.ids_end, [self._variable])
            for scatter in scatters:
                self.drop(scatter.inputs[1])
            self._drop(listing)
            self.steps += [(name, listing) for name in stepping]
            for tensor in (*reach.ids, *reach.rows):
                if functions.is_call(graph, graph[tensor]):
                    forget_shape(draft, tensor)
                if not is_in_body(tensor.node):
                    graph.unfetchable[tensor] = _REASON

    def _listings(self, ids: Tensor) -> Iterator[Listing]:
        graph = self._graph
        for tensor in walk([ids], functools.partial(earlier_ids, graph)):
            end = graph[tensor]
            for position, each in enumerate(end.inputs if end.op in ("Merge", "_Retval") else ()):
                rows_end = graph.nodes.get(_end_of_rows(end))
                if rows_end and rows_end.op == end.op and _lists_all_ids(graph, each):
                    yield Listing(end.name, rows_end.name, position)

    def _drop(self, listing: Listing) -> None:
        draft, graph = self._draft, self._graph
        ends = graph[listing.ids_end], graph[listing.rows_end]
        all_ids, dense = (end.inputs[listing.position] for end in ends)
        near, role = beside(ends[0]), f"listed_{listing.position}"
        # In v1 control flow, a node is in a branch only if it has an edge from there.
        pivots = [self._pivot(near, role, dense)] if near.op == "Merge" else []
        frame = pivots[0] if pivots else all_ids
        scope, waits = draft.scope(near, role, frame), [each.node for each in pivots]
        for user, _ in graph.consumers(dense):
            if user.op == "Shape":
                dtype = graph.dtype(Tensor(user.name))
                shape = graph.add_constant(user, "declared", list(self._shape), dtype, *pivots)
                graph.relay(user.name, 0, shape)
                graph.replace(graph[user.name], "Identity", shape)
        if pivots:
            ids, rows = scope.joined([], self._shape[1:], graph.dtype(dense))
        else:
            slices = self._calls.slices(dense, near, f"{role}/all", frame)
            # A dense gradient has each row once, which its norm relies on.
            ids = scope.add("distinct", "TfraCompatSortedUnique", slices.ids)
            count = scope.add("count", "Size", ids)
            rows = scope.add("sums", "UnsortedSegmentSum", slices.rows, Tensor(ids.node, 1), count)
        ids = scope.add("cast", "Cast", ids, DstT=graph.dtype(all_ids))
        for end, new in zip(ends, (ids, rows)):
            graph.wait_for(new.node, waits)
            graph.relay(end.name, listing.position, new)

    def _pivot(self, near: Node, role: str, zeros: Tensor) -> Tensor:
        """A tensor that is in the same v1 branch as the zeros, and does not need them."""
        graph, node = self._graph, self._graph[zeros]
        if node.op == "Switch":
            switch = graph.add(near, f"{role}/switch", "Switch", node.inputs[1], node.inputs[1])
            return graph.add(near, f"{role}/pivot", "Identity", Tensor(switch.node, zeros.port))
        pivot = graph.add_constant(near, f"{role}/pivot", True, BOOL)
        graph.wait_for(pivot.node, [*node.controls, *(each.node for each in node.inputs)])
        return pivot


def _v1_zeros(graph: Graph, tensor: Tensor) -> bool:
    node = graph[tensor]
    if node.op == "Switch":
        return constants.is_zero(graph, node.inputs[0])
    is_switched = any(graph[each].op == "Switch" for each in node.inputs)
    return node.op in ("Const", "Fill") and not is_switched and constants.is_zero(graph, tensor)


def _end_of_rows(end: Node) -> str:
    """TensorFlow passes the rows of a sparse gradient just before its ids."""
    if end.op == "Merge":
        return end.name.removesuffix("_1") if end.name.endswith("/Merge_1") else ""
    return f"{end.name.rpartition('#')[0]}#{functions.result_of(end).port - 1}"


def _lists_all_ids(graph: Graph, ids: Tensor) -> bool:
    node = graph[graph.skip_identities(ids)]
    node = graph[node.inputs[0]] if node.op == "Cast" else node
    if node.op != "Range" or graph[node.inputs[1]].op != "StridedSlice":
        return False
    return [constants.integer(graph, each) for each in node.inputs[::2]] == [0, 1]
