"""Moves all rows in the runs in which stock TensorFlow would have given each a zero gradient."""

from __future__ import annotations

import functools

from tfra_compat.graph import functions
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import BOOL, INT32, Node, Tensor
from tfra_compat.lowering.restate.calls import beside
from tfra_compat.lowering.restate.draft import Draft, Shape, Slices
from tfra_compat.lowering.restate.listings import Listing, Reach, earlier_ids

STEP = "all_rows/step"


def add_dense_step(draft: Draft, name: str, shape: Shape, listings: set[Listing]) -> None:
    """Has a sparse optimizer op leave its work to its dense form, after such a branch."""
    graph, update = draft.graph, draft.graph[name]
    named = graph.named_inputs(update)
    ids, rows = named["indices"], named["grad"]
    scope = draft.scope(update, "all_rows", ids)
    is_whole = _Flags(draft, listings).of(ids)
    assert is_whole

    def if_whole(role: str, tensor: Tensor) -> Tensor:
        switched = Tensor(scope.add(f"{role}/switch", "Switch", tensor, is_whole).node, 1)
        return draft.shaped(scope.add(role, "Identity", switched), graph.shape(tensor))

    inputs = scope.dense_inputs(Slices(if_whole("ids", ids), if_whole("rows", rows)), shape)
    gradient = draft.shaped(scope.add("gradient", "UnsortedSegmentSum", *inputs), shape)
    op = update.op.replace("Sparse", "")
    definition, given = graph.definition(op), {**named, "grad": gradient, "delta": gradient}
    attrs = {
        each.name: update.attrs[each.name] for each in definition.attr if each.name in update.attrs
    }
    arguments = tuple(given[each.name] for each in definition.input_arg)
    dense = graph.put(
        Node(derived_name(name, STEP), op, arguments, (), update.device, attrs), update
    )

    taken = scope.add("taken", "Switch", is_whole, is_whole)
    stepped = scope.add("stepped", "Identity", Tensor(taken.node, 1))
    graph.wait_for(stepped.node, [dense.node])
    done = scope.add("done", "Merge", [taken, stepped])
    none, start = scope.constant("none", 0), scope.constant("start", 0)
    count = scope.add("left", "Select", done, none, scope.add("size", "Size", ids))
    kept = scope.add("kept", "Range", start, count, scope.constant("one", 1))
    for position, each in enumerate(update.inputs):
        if each in (ids, rows):
            left = scope.add(f"left_{position}", "GatherV2", each, kept, start)
            graph.relay(name, position, draft.shaped(left, graph.shape(each)))


class _Flags:
    """Makes the booleans that say whether a list of ids stands for all ids."""

    def __init__(self, draft: Draft, listings: set[Listing]) -> None:
        self._draft, self._graph = draft, draft.graph
        self._listed = {(each.ids_end, each.position) for each in listings}
        self._reached = {ids for each in listings for ids in Reach(draft, each).ids}
        self.of = functools.cache(self._make)

    def _make(self, ids: Tensor) -> Tensor | None:
        """None if it never does."""
        if ids not in self._reached:
            return None
        graph, node = self._graph, self._graph[ids]
        near, role = beside(node), f"is_whole_{ids.port}"
        if node.op == "Merge":
            flags = [self._at_end(node, position) for position in range(len(node.inputs))]
            if any(is_needed for _, is_needed in flags):
                return graph.add(near, role, "Merge", [flag for flag, _ in flags])
            return None
        earlier = earlier_ids(graph, ids)
        if functions.is_call(graph, node):
            flags = [self._at_end(graph[each], 0) for each in earlier]
            if any(is_needed for _, is_needed in flags):
                return functions.add_result(graph, node.name, [flag for flag, _ in flags], BOOL)
            return None
        found = list(filter(None, map(self.of, earlier)))
        if found and node.op == "Switch":
            switch = graph.add(near, role, "Switch", found[0], node.inputs[1])
            return Tensor(switch.node, ids.port)
        for number in range(1, len(found)):
            found[0] = graph.add(near, f"{role}/{number}", "LogicalOr", found[0], found[number])
        return found[0] if found else None

    def _at_end(self, end: Node, position: int) -> tuple[Tensor, bool]:
        """The flag of one branch, and whether it can be true."""
        graph, ids = self._graph, end.inputs[position]
        is_listed = (end.name, position) in self._listed
        if not is_listed and (flag := self.of(ids)):
            return flag, True
        frame = None
        if end.op == "Merge":
            frame = graph.add(end, f"in_branch_{position}", "Size", ids, out_type=INT32)
        role = f"is_listed_{position}"
        return graph.add_constant(beside(end), role, is_listed, BOOL, frame), is_listed
