"""Keeps a gradient as ids and rows through the ops that TensorFlow applies to its dense form.

    g(scatter(rows, ids), table)  ->  scatter(g(rows, gather(table, ids)), ids)

The gradient of a transform is linear in the gradient that it gets. So the rows that no id names
stay zero, and repeated ids may be summed afterwards as well as before.
"""

from __future__ import annotations

from tfra_compat.graph import constants
from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.graph import Graph, derived_name, is_in_body
from tfra_compat.graph.nodes import TABLE_DTYPES, Node, Tensor
from tfra_compat.lowering.restate import row_ops
from tfra_compat.lowering.restate.draft import Draft, Shape, Slices
from tfra_compat.lowering.restate.transforms import Transforms, role_for

# By ids, their rows.
Pieces = dict[Tensor, Tensor]

# Linear in all their values together, or in those after the condition.
_SUMS = ("Add", "AddN", "AddV2", "ConcatV2", "Sub")
_SELECTS = ("Select", "SelectV2")
# By op, the inputs in any one of which it is linear.
_PRODUCTS = {
    **dict.fromkeys(["Mul", "MulNoNan"], (0, 1)),
    **dict.fromkeys(["BroadcastTo", "Cast", "Div", "DivNoNan", "ExpandDims", "Identity"], (0,)),
    **dict.fromkeys(
        ["MatMul", "Neg", "RealDiv", "Reshape", "Slice", "Squeeze", "Sum", "Tile"], (0,)
    ),
    **{op: (at,) for op, at in row_ops.ACTIVATION_GRADIENTS.items()},
}


class Linear:
    def __init__(self, draft: Draft, transforms: Transforms) -> None:
        self._draft, self._transforms = draft, transforms
        self._source, self._graph = draft.source, draft.graph
        self._sparse: dict[Tensor, Pieces] = {}

    def follow(self, from_calls: dict[Tensor, Slices]) -> None:
        """From the gradients of the gathers that were moved, and from the given dense ones."""
        self._sparse.update({dense: {each.ids: each.rows} for dense, each in from_calls.items()})
        if not self._sparse and not self._transforms.moved:
            return
        for name in [name for name in self._source.nodes if not is_in_body(name)]:
            node = self._graph[name]
            if node.op == "UnsortedSegmentSum" and (pieces := self._of_moved_gathers(node)):
                self._sparse[Tensor(name)] = pieces
                self._supersede(node, pieces)
            elif any(each in self._sparse for each in node.inputs) and (
                # The optimizer's own arithmetic is left as the planners know it.
                node.op in ("AddN", "Identity") or is_gradient(self._source, name)
            ):
                self._follow(node)

    def _of_moved_gathers(self, scatter: Node) -> Pieces | None:
        """With the ids of the gathers themselves if it can, so that no row is looked up again."""
        graph, shape = self._graph, self._draft.shape(Tensor(scatter.name))
        rows, ids = scatter.inputs[:2]
        if not (shape and shape in self._transforms.shapes and graph.shape(ids).rank == 1):
            return None
        found: dict[Tensor, list[Tensor]] = {}
        pending = [(ids, rows)]
        while pending:
            ids, rows = pending.pop()
            earlier, moved = ids, self._transforms.moved
            while earlier not in moved and graph[earlier].op in ("Cast", "Identity", "Reshape"):
                earlier = graph[earlier].inputs[0]
            if earlier not in moved and _are_joined_alike(graph, ids, rows):
                pending += zip(graph[ids].inputs[:-1], graph[rows].inputs[:-1])
            else:
                found.setdefault(moved.get(earlier, ids), []).append(rows)
        return {ids: self._add(scatter, role_for(ids), rows) for ids, rows in found.items()}

    def _add(self, near: Node, role: str, terms: list[Tensor]) -> Tensor:
        if len(terms) == 1:
            return terms[0]
        total = self._graph.add(near, f"{role}/total", "AddN", terms)
        return self._draft.shaped(total, self._graph.shape(terms[0]).as_list())

    def _follow(self, node: Node) -> None:
        draft, result = self._draft, Tensor(node.name)
        at = [position for position, each in enumerate(node.inputs) if each in self._sparse]
        if self._sums_all_rows(node, at):
            self._sum_over_pieces(node, at[0])
            return
        if (positions := row_ops.by_row(draft, node)) is not None:
            pieces = self._by_row(node, positions, at)
        elif (start := row_ops.first_row(draft, node)) is not None:
            pieces = self._of_slice(node, start, self._sparse[node.inputs[at[0]]])
        else:
            return
        if pieces:
            self._sparse[result] = pieces
            shape, dtype = draft.shape(result) or (), self._graph.dtype(result)
            scope = draft.scope(node, "dense", next(iter(pieces)))
            slices = scope.joined([Slices(*each) for each in pieces.items()], shape[1:], dtype)
            self._supersede(node, pieces)
            dense = scope.dense_inputs(slices, shape)
            self._graph.replace(self._graph[result], "UnsortedSegmentSum", *dense)

    def _supersede(self, node: Node, pieces: Pieces) -> None:
        self._draft.superseded.add(node.name)
        graph = self._graph
        if any(node.name in user.controls for user in graph.users(node.name)):
            name = derived_name(node.name, "done")
            graph.put(graph.make(name, "IdentityN", [list(pieces.values())], node.device), node)
            graph.move_control_edges(node.name, [name])

    def _has_rows(self, tensor: Tensor) -> bool:
        variables = self._transforms.variables_in(tensor)
        return variables is not None and variables <= self._draft.variables

    def _by_row(self, node: Node, positions: list[int], sparse: list[int]) -> Pieces | None:
        graph, draft = self._graph, self._draft
        if node.op in (*_SUMS, *_SELECTS):
            terms = node.inputs[node.op in _SELECTS : -1 if node.op == "ConcatV2" else None]
            is_linear = all(
                each in self._sparse or constants.is_zero(graph, each) for each in terms
            )
        else:
            is_linear = len(sparse) == 1 and sparse[0] in _PRODUCTS.get(node.op, ())
        others = [at for at in positions if at not in sparse]
        if not (
            is_linear
            and graph.dtype(Tensor(node.name)) in TABLE_DTYPES
            and set(sparse) <= set(positions)
            and all(self._has_rows(node.inputs[at]) for at in others)
        ):
            return None
        pieces = {}
        for ids in dict.fromkeys(ids for at in sparse for ids in self._sparse[node.inputs[at]]):
            operands = {at: self._transforms.rows(node.inputs[at], ids, node) for at in others}
            for at in sparse:
                operands[at] = self._sparse[node.inputs[at]].get(ids) or self._zeros(node, at, ids)
            pieces[ids] = row_ops.clone(draft, node, role_for(ids), operands, ids)
        return pieces

    def _zeros(self, node: Node, at: int, ids: Tensor) -> Tensor:
        scope = self._draft.scope(node, f"{role_for(ids)}/zeros_{at}", ids)
        row_shape = (self._draft.shape(node.inputs[at]) or ())[1:]
        zero = scope.constant("zero", 0, self._graph.dtype(node.inputs[at]))
        return scope.add("rows", "Fill", scope.shape_of_rows(ids, row_shape), zero)

    def _of_slice(self, node: Node, start: int, pieces: Pieces) -> Pieces:
        """The gradient of a concatenation along the rows, or of a slice of them."""
        draft, graph, transforms = self._draft, self._graph, self._transforms
        is_of_a_slice = node.op == "StridedSliceGrad"
        total, *row_shape = draft.shape(node.inputs[-1 if is_of_a_slice else 0]) or ()
        count = (draft.shape(Tensor(node.name)) or ())[0]
        found: dict[Tensor, list[Tensor]] = {}
        for ids, rows in pieces.items():
            scope = draft.scope(node, role_for(ids), ids)
            if is_of_a_slice:
                ids = transforms.shifted(ids, start, total, count)
                rows = scope.add("rows", "Identity", rows)
            elif split := transforms.splits.get((ids, self._partition_sizes(node))):
                parts = graph.add(
                    graph[rows],
                    f"split_{rows.port}_{role_for(split.partitions)}",
                    "DynamicPartition",
                    rows,
                    split.partitions,
                    num_partitions=len(split.ids),
                )
                part = node.inputs[1].port
                ids, rows = split.ids[part], Tensor(parts.node, part)
            else:
                zeros = scope.add("zeros", "ZerosLike", rows)
                bounds = {"GreaterEqual": start or None, "Less": start + count}
                for op, bound in bounds.items():
                    if bound not in (None, total):
                        limit = scope.constant(f"{op}/bound", bound, graph.dtype(ids))
                        is_inside = scope.add(f"{op}/is_inside", op, ids, limit)
                        rows = scope.add(op, "Select", is_inside, rows, zeros)
                ids = transforms.shifted(ids, -start, total, count)
            found.setdefault(ids, []).append(draft.shaped(rows, [None, *row_shape]))
        return {ids: self._add(node, role_for(ids), terms) for ids, terms in found.items()}

    def _partition_sizes(self, cut: Node) -> tuple[int, ...]:
        offsets = self._graph[cut.inputs[1]]
        shapes = offsets.inputs[1:] if offsets.op == "ConcatOffset" else ()
        values = (constants.value_of(self._graph, each) for each in shapes)
        return tuple(-1 if each is None else int(each[0]) for each in values)

    def _sums_all_rows(self, node: Node, sparse: list[int]) -> bool:
        """As the gradient of what the transform applies to every row does."""
        if node.op == "MatMul" and len(sparse) == 1:
            is_over_rows = node.attr("transpose_a").b and not node.attr("transpose_b").b
            return is_over_rows and self._has_rows(node.inputs[1 - sparse[0]])
        if node.op == "Sum":
            return bool(row_ops.sums_rows(self._draft, node))
        return node.op == "BiasAddGrad" and len(self._shape(node.inputs[0])) > 1

    def _shape(self, tensor: Tensor) -> Shape:
        return self._draft.shape(tensor) or ()

    def _sum_over_pieces(self, node: Node, at: int) -> None:
        terms = []
        for ids, rows in self._sparse[node.inputs[at]].items():
            term = node.twin(derived_name(node.name, role_for(ids))).with_input(at, rows)
            if node.op == "MatMul":
                term = term.with_input(
                    1 - at, self._transforms.rows(node.inputs[1 - at], ids, node)
                )
            terms.append(self._graph.put(term))
        self._graph.replace(self._graph[node.name], "AddN", terms)


def _are_joined_alike(graph: Graph, ids: Tensor, rows: Tensor) -> bool:
    """Whether both are concatenations, as the sum of several sparse gradients is."""
    joins = graph[ids], graph[rows]
    return len(joins[0].inputs) == len(joins[1].inputs) and all(
        each.op == "ConcatV2" and constants.integer(graph, each.inputs[-1]) == 0 for each in joins
    )
