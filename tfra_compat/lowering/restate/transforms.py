"""Moves a gather ahead of the ops that transform a table row by row.

gather(f(table), ids)  ->  f(gather(table, ids))
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from tfra_compat.graph import constants, families, marks
from tfra_compat.graph.graph import derived_name, is_in_body
from tfra_compat.graph.nodes import INT32, STRING, TABLE_DTYPES, Node, Tensor
from tfra_compat.graph.order import is_barrier
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.tables import whole_name
from tfra_compat.lowering.restate import row_ops, segments
from tfra_compat.lowering.restate.draft import Draft, Shape, digest

REASON = "a swapped table's rows are now transformed after their lookup"
# Longer chains are networks, not transforms, and would exhaust Python's stack.
_MAX_DEPTH = 100


class Split(NamedTuple):
    """Ids, as `embedding_lookup` divides them among partitions."""

    partitions: Tensor
    ids: list[Tensor]


class Transforms:
    """Computes chosen rows of the expressions that `variables_in` accepts."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._source, self._graph = draft, draft.source, draft.graph
        # By the ids of a gather that was moved, their flat form.
        self.moved: dict[Tensor, Tensor] = {}
        # Those of the tensors whose rows were computed.
        self.shapes: set[Shape | None] = set()
        # By ids and the rows of each partition.
        self.splits: dict[tuple[Tensor, tuple[int, ...]], Split] = {}
        self._variables: dict[Tensor, frozenset[str] | None] = {}
        self._distinct: dict[Tensor, Tensor] = {}
        self._snapshots: dict[tuple[str, Tensor], Tensor] = {}
        self._rows = functools.cache(self._make_rows)
        self._gather = functools.cache(self._make_gather)
        self._shifted: dict[tuple[Tensor, int, int, int], Tensor] = {}

    def move_gathers(self) -> None:
        draft, source = self._draft, self._source
        for node in source.of_type("Gather", "GatherV2", *families.SEGMENT_OPS):
            params = node.inputs[0]
            if params in draft.aliases.of or is_in_body(node.name) or node.attr("batch_dims").i:
                continue
            if node.op == "GatherV2" and constants.integer(source, node.inputs[2]) != 0:
                continue
            variables = self.variables_in(params)
            if variables and draft.may_edit(node.name, variables):
                draft.record_edit(node.name, variables)
                (self._move_segments if node.op in families.SEGMENT_OPS else self._move)(node)

    def _move_segments(self, lookup: Node) -> None:
        """A one-part sparse lookup combines the rows in the op that gathers them."""
        graph, (params, ids) = self._graph, lookup.inputs[:2]
        if ids not in self._distinct:
            distinct = graph.add(lookup, "distinct", "TfraCompatSortedUnique", ids)
            self._distinct[ids] = self.moved[distinct] = self._draft.shaped(distinct, [None])
            for gradient, position in self._source.consumers(ids):
                if gradient.op in segments.GRADIENTS and position == 1:
                    segments.lift_range_check(graph, gradient, distinct)
                    self.moved[Tensor(gradient.name, 1)] = distinct
        distinct = self._distinct[ids]
        moved = lookup.without_attr(marks.LOOKUP).with_input(0, self.rows(params, distinct, lookup))
        graph.put(moved.with_input(1, Tensor(distinct.node, 1)).with_attrs(Tidx=INT32))

    def _move(self, gather: Node) -> None:
        draft, (params, ids) = self._draft, gather.inputs[:2]
        scope, shape = draft.scope(gather, "moved", ids), draft.shape(params)
        assert shape
        is_flat = self._source.shape(ids).rank == 1
        if ids not in self.moved:
            self.moved[ids] = ids if is_flat else scope.reshape("ids", ids, [])
        rows = self.rows(params, self.moved[ids], gather)
        if is_flat:
            self._graph.replace(gather, "Identity", rows)
        else:
            self._graph.replace(gather, "Reshape", rows, scope.shape_of_rows(ids, shape[1:]))
        if marks.LOOKUP in gather.attrs:
            # It tells discovery that a sparse lookup which combines these rows is in no variable.
            moved, mark = self._graph[gather.name], {marks.LOOKUP: gather.attrs[marks.LOOKUP]}
            self._graph.put(moved._replace(attrs={**moved.attrs, **mark}))

    # Matching

    def variables_in(self, tensor: Tensor, depth: int = 0) -> frozenset[str] | None:
        """Those whose rows an expression is made of. None if it needs more than rows."""
        if tensor not in self._variables:
            found = self._find_variables(tensor, depth) if depth < _MAX_DEPTH else None
            self._variables[tensor] = found
        return self._variables[tensor]

    def _find_variables(self, tensor: Tensor, depth: int) -> frozenset[str] | None:
        draft, node = self._draft, self._source.nodes.get(tensor.node)
        if not node or not draft.shape(tensor):
            return None
        if alias := draft.aliases.of.get(tensor):
            is_float = self._source.dtype(tensor) in TABLE_DTYPES
            return frozenset(alias.parts) if is_float else None
        if self._is_constant(tensor):
            return frozenset()
        if (positions := row_ops.by_row(draft, node)) is not None:
            operands = [node.inputs[at] for at in positions]
        elif self._joins_rows(node):
            operands = list(node.inputs[:-1])
        elif node.op != "StridedSliceGrad" and row_ops.first_row(draft, node) is not None:
            operands = [node.inputs[0]]
        else:
            return None
        found: frozenset[str] = frozenset()
        for operand in operands:
            if (more := self.variables_in(operand, depth + 1)) is None:
                return None
            found |= more
        return found

    def _is_constant(self, tensor: Tensor) -> bool:
        source = self._source
        nodes = walk([tensor.node], lambda name: [each.node for each in source[name].inputs])
        return all(
            node.op == "Const"
            or (node.inputs and not is_barrier(node.op) and node.op != "PlaceholderWithDefault")
            for node in map(source.__getitem__, nodes)
        )

    def _joins_rows(self, node: Node) -> bool:
        if node.op != "ConcatV2" or constants.integer(self._source, node.inputs[-1]) != 0:
            return False
        return all((self._draft.shape(each) or [0])[0] for each in node.inputs[:-1])

    # Editing

    def rows(self, tensor: Tensor, ids: Tensor, reader: Node) -> Tensor:
        """Of an input of `reader`, for a flat list of ids."""
        return self._rows(self.taken(tensor, reader), ids)

    def taken(self, tensor: Tensor, reader: Node) -> Tensor:
        """A ref variable is read when its reader runs, and must not change until the gather."""
        alias, graph = self._draft.aliases.of.get(tensor), self._graph
        if not alias or alias.reads:
            return tensor
        if (reader.name, tensor) not in self._snapshots:
            name = derived_name(reader.name, f"taken_{reader.inputs.index(tensor)}")
            snapshot = graph.put(graph.make(name, "Snapshot", [tensor], reader.device), reader)
            self._snapshots[reader.name, tensor] = snapshot
            self._draft.shaped(snapshot, self._draft.shape(tensor) or ())
            # What waits for the reader then waits for the snapshot too.
            for at, each in enumerate(graph[reader.name].inputs):
                if each == tensor:
                    graph.relay(reader.name, at, snapshot)
        return self._snapshots[reader.name, tensor]

    def _make_rows(self, tensor: Tensor, ids: Tensor) -> Tensor:
        draft = self._draft
        if tensor.node not in self._source.nodes:
            return self._gather(tensor, ids)
        node, alias = self._source[tensor], draft.aliases.of.get(tensor)
        if alias:
            joined = self._source[self._source.skip_identities(tensor)]
            if len(alias.parts) == 1 or not self._joins_rows(joined):
                return self._gather(tensor, ids)
            is_one_variable = len(set(map(whole_name, alias.parts))) == 1
            stitch = self._stitch if is_one_variable and self._is_div(joined) else self._select
            return stitch(joined, ids)
        draft.superseded.add(node.name)
        self.shapes.add(draft.shape(tensor))
        if self._is_constant(tensor):
            return self._constant_rows(tensor, ids)
        if (positions := row_ops.by_row(draft, node)) is not None:
            operands = {at: self.rows(node.inputs[at], ids, node) for at in positions}
            return row_ops.clone(draft, node, role_for(ids), operands, ids)
        if node.op == "ConcatV2":
            return self._select(node, ids)
        start, (count, *_) = row_ops.first_row(draft, node) or 0, draft.shape(tensor) or ()
        total = (draft.shape(node.inputs[0]) or ())[0]
        return self.rows(node.inputs[0], self.shifted(ids, start, count, total), node)

    def _make_gather(self, params: Tensor, ids: Tensor) -> Tensor:
        draft, shape = self._draft, self._draft.shape(params) or ()
        scope = draft.scope(self._graph[params], f"{role_for(ids)}_{params.port}", ids)
        rows = scope.add("gather", "GatherV2", params, ids, scope.constant("axis", 0))
        return draft.shaped(rows, [None, *shape[1:]])

    def _constant_rows(self, tensor: Tensor, ids: Tensor) -> Tensor:
        draft, node = self._draft, self._source[tensor]
        scope, shape = draft.scope(node, role_for(ids), ids), draft.shape(tensor) or ()
        if node.op == "Fill":
            element = node.inputs[1]
        elif (value := constants.uniform_value(node)) is not None:
            element = scope.constant("value", value, self._source.dtype(tensor))
        else:
            return self._gather(tensor, ids)
        rows = scope.add("filled", "Fill", scope.shape_of_rows(ids, shape[1:]), element)
        return draft.shaped(rows, [None, *shape[1:]])

    def _sizes(self, concat: Node) -> tuple[int, ...]:
        return tuple((self._draft.shape(each) or ())[0] for each in concat.inputs[:-1])

    def _is_div(self, concat: Node) -> bool:
        sizes = self._sizes(concat)
        short, extra = divmod(sum(sizes), len(sizes))
        return sizes == tuple(short + (number < extra) for number in range(len(sizes)))

    def _stitch(self, concat: Node, ids: Tensor) -> Tensor:
        """The ops of `embedding_lookup` with "div", so that it is lowered as one."""
        scope, sizes = self._draft.scope(concat, role_for(ids), ids), self._sizes(concat)
        split = self._split(concat, ids, sizes)
        zero, one = scope.constant("zero", 0), scope.constant("one", 1)
        counted = scope.add("counted", "Range", zero, scope.add("size", "Size", ids), one)
        positions = scope.add(
            "positions", "DynamicPartition", counted, split.partitions, num_partitions=len(sizes)
        )
        rows = [self.rows(part, each, concat) for part, each in zip(concat.inputs, split.ids)]
        places = self._graph.outputs(self._graph[positions])
        stitched = scope.add("stitched", "ParallelDynamicStitch", places, rows)
        return self._draft.shaped(stitched, self._graph.shape(rows[0]).as_list())

    def _split(self, concat: Node, ids: Tensor, sizes: tuple[int, ...]) -> Split:
        if (ids, sizes) not in self.splits:
            scope = self._draft.scope(concat, role_for(ids), ids)
            add, dtype = scope.add, self._graph.dtype(ids)
            rows, extras = divmod(sum(sizes), len(sizes))
            short, long = (
                scope.constant("short", rows, dtype),
                scope.constant("long", rows + 1, dtype),
            )
            extra = scope.constant("extra", extras, dtype)
            shifted = add("shifted", "Sub", ids, extra)
            bounds = (
                add("if_long", "FloorDiv", ids, long),
                add("if_short", "FloorDiv", shifted, short),
            )
            partition = add("partition", "Maximum", *bounds)
            index = add(
                "index",
                "SelectV2",
                add("is_long", "Less", partition, extra),
                add("in_long", "FloorMod", ids, long),
                add("in_short", "FloorMod", shifted, short),
            )
            partitions = add("partitions", "Cast", partition, DstT=INT32)
            split = add("split", "DynamicPartition", index, partitions, num_partitions=len(sizes))
            outputs = [
                self._draft.shaped(each, [None]) for each in self._graph.outputs(self._graph[split])
            ]
            self.splits[ids, sizes] = Split(partitions, outputs)
        return self.splits[ids, sizes]

    def _select(self, concat: Node, ids: Tensor) -> Tensor:
        """Looks each id up in every operand, and keeps the row of the one that it is in."""
        scope, sizes = self._draft.scope(concat, role_for(ids), ids), self._sizes(concat)
        shape, result = self._draft.shape(Tensor(concat.name)) or (), None
        starts = itertools.accumulate(sizes, initial=0)
        for number, (operand, start, size) in enumerate(zip(concat.inputs, starts, sizes)):
            local = self.shifted(ids, -start, shape[0], size)
            # Even zeros are gathered from, which fails for the ids beyond their end.
            is_constant = self._is_constant(operand)
            rows = (
                self._gather(operand, local) if is_constant else self.rows(operand, local, concat)
            )
            if result is not None:
                first = scope.constant(f"first_{number}", start, self._graph.dtype(ids))
                is_inside = scope.add(f"is_in_{number}", "GreaterEqual", ids, first)
                rows = scope.add(f"chosen_{number}", "Select", is_inside, rows, result)
            result = self._draft.shaped(rows, [None, *shape[1:]])
        assert result
        return result

    def shifted(self, ids: Tensor, shift: int, count: int, other_count: int) -> Tensor:
        """Turns ids of `count` rows into ids of `other_count` rows, by adding `shift`.

        One that the other rows lack gets the nearest of them, and the caller masks its row. One
        that is out of range fails, unless both end in the same place: there it may be a key.
        """
        key = (ids, shift, count, other_count)
        if key not in self._shifted:
            result = self._shifted[key] = self._shift(*key)
            if shift <= 0 and count + shift >= other_count:
                # As in concat([zeros, table[1:]]), where the table then gets the very ids.
                self._shifted[result, -shift, other_count, count] = ids
        return self._shifted[key]

    def _shift(self, ids: Tensor, shift: int, count: int, other_count: int) -> Tensor:
        role = f"shifted_{digest((ids.port, shift, count, other_count))}"
        scope, checks = self._draft.scope(self._graph[ids], role, ids), []

        def apply(op: str, tensor: Tensor, value: int) -> Tensor:
            constant = scope.constant(f"{op}/value", value, self._graph.dtype(ids))
            return self._draft.shaped(scope.add(op, op, tensor, constant), [None])

        result = apply("AddV2", ids, shift) if shift else ids
        if shift < 0:
            result = apply("Maximum", result, 0)
        elif shift > 0:
            checks.append(apply("GreaterEqual", ids, 0))
        if count + shift > other_count:
            result = apply("Minimum", result, other_count - 1)
        elif count + shift < other_count:
            checks.append(apply("Less", ids, count))
        if checks:
            holds = scope.add(
                "all", "All", scope.concat("checks", checks), scope.constant("axis", 0)
            )
            message = f"a lookup in a slice of a table got an id that is not in [0, {count})"
            check = scope.add(
                "check", "Assert", holds, [scope.constant("message", message, STRING)]
            )
            result = self._draft.shaped(scope.add("checked", "Identity", result), [None])
            self._graph.wait_for(result.node, [check.node])
        return result


def role_for(ids: Tensor) -> str:
    return f"rows_{digest(ids)}"
