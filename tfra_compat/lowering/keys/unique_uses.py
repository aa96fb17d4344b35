"""Tells whether a model's results can depend on which ids a `Unique` finds equal.

Without buckets, a batch has more distinct ids than it had. That does not show if the model only
works on each distinct id by itself, and then hands the results back to the examples by Unique's
positions, as `embedding_lookup_sparse` does. A sum over the distinct ids, or their number, changes.

Gradients and summaries are passed over. Values that shared a bucket are meant to train apart.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable

from tfra_compat.graph import constants, families, functions, key_flow
from tfra_compat.graph.families import ELEMENTWISE, is_training_op
from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor

_UNIQUES = ("Unique", "UniqueV2")
_PASSING = ("EnsureShape", "Enter", "Identity", "PlaceholderWithDefault", "Switch", "_Retval")
_ELEMENTWISE = ELEMENTWISE | {
    *("BiasAdd", "Elu", "FloorDiv", "FloorMod", "LeakyRelu", "Log1p", "OnesLike", "Relu6"),
    *("Selu", "Softplus", "ZerosLike"),
}
_REDUCTIONS = ("Max", "Mean", "Min", "Prod", "Sum")
_GATHERS = ("Gather", "GatherV2", "ResourceGather")


class _Kind(enum.Enum):
    # Its first axis has an entry for each distinct id, which depends on that id alone.
    ENTRIES = enum.auto()
    # Its values say which distinct id each example has.
    POSITIONS = enum.auto()
    # Its first element is the number of distinct ids.
    COUNT = enum.auto()
    # The numbers up to that count, by which a partitioned lookup puts its rows back in order.
    ORDER = enum.auto()
    # It is the same with and without buckets.
    SETTLED = enum.auto()


def on_the_way(
    source: Graph, graph: Graph, ids: Iterable[Tensor], outputs: Container[str]
) -> dict[str, UniqueUses]:
    """The model's Uniques among `ids`, which are in `graph`, the lowered form of `source`."""

    def is_an_optimizers(name: str) -> bool:
        origins = key_flow.origins(graph, Tensor(name))
        return any(is_gradient(source, each.node) for each in origins)

    names = dict.fromkeys(each.node for each in ids if each.node in source.nodes)
    return {
        name: UniqueUses(source, source[name], outputs)
        for name in names
        if source[name].op in _UNIQUES and not is_an_optimizers(name)
    }


class UniqueUses:
    """Follows the outputs of one Unique through the user's graph.

    Attributes:
      changed: The tensors that have other values once the buckets are gone.
      dependents: The nodes whose results change with them, and are not handed back to the examples.
    """

    def __init__(self, graph: Graph, unique: Node, outputs: Container[str]) -> None:
        """`outputs` names the tensors that are known to be fetched."""
        self._graph = graph
        self.changed = {Tensor(unique.name): _Kind.ENTRIES, Tensor(unique.name, 1): _Kind.POSITIONS}
        pending, reached = list(self.changed), {}
        while pending:
            for node in self._readers(pending.pop()):
                reached[node.name] = node
                kind = self._kind_of(node)
                if kind and kind is not _Kind.SETTLED:
                    results = [each for each in self._results(node) if each not in self.changed]
                    self.changed.update(dict.fromkeys(results, kind))
                    pending += results
        # Judged only now, when the kinds of all their inputs are known.
        self.dependents = [name for name, node in reached.items() if self._depends(node)]
        self.dependents += [each.node for each in self.changed if str(each) in outputs]

    def _readers(self, tensor: Tensor) -> list[Node]:
        return [
            node for node, _ in self._graph.consumers(tensor) if not self._is_for_gradient(node)
        ]

    def _is_for_gradient(self, node: Node) -> bool:
        """A branch hands its tensors to its gradient as optionals, and a loop in lists."""
        graph = self._graph
        if node.op == "OptionalFromValue" or is_gradient(graph, node.name):
            return True
        if node.op != "TensorListPushBack":
            return False
        users = graph.users(node.name)
        lists = [functions.result_of(each) for each in users if each.op == "_Retval"]
        readers = [user for each in lists for user, _ in graph.consumers(each)]
        is_only_kept = bool(readers) and len(lists) == len(users)
        return is_only_kept and all(map(self._is_for_gradient, readers))

    def _results(self, node: Node) -> list[Tensor]:
        return [functions.result_of(node)] if node.op == "_Retval" else self._graph.outputs(node)

    def _depends(self, node: Node) -> bool:
        kind = self._kind_of(node)
        # What no op reads is there to be fetched. A function returns more, for its gradient.
        is_an_end = node.op != "_Retval" and not self._graph.users(node.name)
        changes = kind is None or (kind is not _Kind.SETTLED and is_an_end)
        return changes and self._reaches_a_result(node)

    def _reaches_a_result(self, node: Node) -> bool:
        graph = self._graph

        def is_passed_over(each: Node) -> bool:
            return each.op.endswith("Summary") or is_gradient(graph, each.name)

        # The end of a function leads on to its call.
        later = map(graph.__getitem__, graph.descendants([node.name], stop=is_passed_over))
        ends = (each for each in later if each.op != "_Retval" and not graph.consumers(each.name))
        return not all(map(is_passed_over, ends))

    def _kind_of(self, node: Node) -> _Kind | None:
        """Of the node's outputs. None if they change in any other way."""
        kinds = [self.changed.get(each) for each in node.inputs]
        first, others = kinds[0], set(kinds[1:]) - {None}
        if node.op == "Rank" or (is_training_op(node) and {*kinds} <= {None, _Kind.ENTRIES}):
            return _Kind.SETTLED
        if not others and (
            node.op in _PASSING or (node.op == "Cast" and key_flow.is_id_cast(node))
        ):
            return first
        if first is _Kind.POSITIONS and not others:
            return self._of_positions(node)
        if first is _Kind.COUNT and not others:
            return self._of_count(node)
        if node.op == "Range" and kinds == [None, _Kind.COUNT, None]:
            return _Kind.ORDER
        if node.op == "DynamicPartition" and kinds[1] is _Kind.ENTRIES:
            return first if first in (_Kind.ENTRIES, _Kind.ORDER) else None
        if node.op.endswith("DynamicStitch"):
            parts = len(kinds) // 2
            is_restored = kinds == [_Kind.ORDER] * parts + [_Kind.ENTRIES] * parts
            return _Kind.ENTRIES if is_restored else None
        if first is _Kind.ENTRIES and kinds[1:2] == [_Kind.POSITIONS] and not any(kinds[2:]):
            hands_back = node.op in families.SEGMENT_OPS or self._gathers_rows(node)
            return _Kind.SETTLED if hands_back else None
        if node.op in ("Shape", "Size") and first is _Kind.ENTRIES:
            return _Kind.COUNT if node.op == "Shape" or self._are_ids(node.inputs[0]) else None
        if node.op == "Reshape" and kinds == [_Kind.ENTRIES, _Kind.COUNT]:
            return _Kind.ENTRIES
        is_by_entry = {*kinds} <= {None, _Kind.ENTRIES} and self._keeps_entries_apart(node)
        return _Kind.ENTRIES if is_by_entry else None

    def _of_positions(self, node: Node) -> _Kind | None:
        if node.op in key_flow.SHAPE_OPS:
            return _Kind.SETTLED
        only_moves = key_flow.carried_inputs(self._graph, node) == [0]
        is_plain = node.op not in key_flow.REGROUPING_OPS and node.op != "Pad"
        return _Kind.POSITIONS if only_moves and is_plain else None

    def _of_count(self, node: Node) -> _Kind | None:
        if node.op in ("ConcatV2", "Pack"):
            return _Kind.COUNT
        if node.op == "Fill":
            return _Kind.ENTRIES
        if node.op not in ("Slice", "StridedSlice"):
            return None
        graph = self._graph
        if node.op == "StridedSlice" and constants.integer(graph, node.inputs[3]) != 1:
            return None
        begin = 0 if node.attr("begin_mask").i else constants.integer(graph, node.inputs[1])
        if begin is not None and begin < 0:
            length = graph.shape(node.inputs[0]).num_elements()
            begin = None if length is None else max(begin + length, 0)
        return None if begin is None else _Kind.SETTLED if begin else _Kind.COUNT

    def _gathers_rows(self, node: Node) -> bool:
        if node.op not in _GATHERS or node.attr("batch_dims").i:
            return False
        return node.op != "GatherV2" or constants.integer(self._graph, node.inputs[2]) == 0

    def _are_ids(self, tensor: Tensor) -> bool:
        return self._graph.dtype(tensor) in (INT32, INT64)

    def _keeps_entries_apart(self, node: Node) -> bool:
        graph, first = self._graph, node.inputs[0]
        fixed = [each for each in node.inputs if each not in self.changed]
        rank = graph.shape(Tensor(node.name)).rank if graph.output_ports(node) else None
        if self._gathers_rows(node):
            return first in fixed
        if node.op in _ELEMENTWISE:
            return all(
                self._is_broadcast(each, rank) if each in fixed else graph.shape(each).rank == rank
                for each in node.inputs
            )
        if node.op == "ConcatV2":
            return fixed == [node.inputs[-1]] and self._are_inner(node.inputs[-1], rank)
        if node.op == "Split":
            return fixed == [first] and self._are_inner(first, rank)
        if fixed != list(node.inputs[1:]):
            return False
        if node.op == "SplitV":
            return self._are_inner(node.inputs[2], rank)
        if node.op == "StridedSlice":
            return self._takes_all_entries(node)
        if node.op == "MatMul":
            return not node.attr("transpose_a").b
        if node.op in _REDUCTIONS:
            return self._are_inner(node.inputs[1], graph.shape(first).rank)
        if node.op in ("ExpandDims", "Reshape", "Squeeze"):
            before, after = (graph.shape(each)[1:] for each in (first, Tensor(node.name)))
            if before.is_fully_defined() and graph.shape(Tensor(node.name))[:1] != [1]:
                return bool(before.num_elements() == after.num_elements())
            # Inside a function no shape is known.
            flattens = node.op == "Reshape" and constants.integer(graph, node.inputs[1]) == -1
            return flattens and self._are_ids(first)
        return False

    def _takes_all_entries(self, cut: Node) -> bool:
        """Whether a slice begins with `:`."""
        masks = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        strides = constants.value_of(self._graph, cut.inputs[3])
        is_colon = [cut.attr(f"{each}_mask").i & 1 for each in masks] == [1, 1, 0, 0, 0]
        return is_colon and strides is not None and bool(strides[0] == 1)

    def _is_broadcast(self, tensor: Tensor, rank: int | None) -> bool:
        """Whether every entry gets the same of this operand."""
        shape = self._graph.shape(tensor)
        if shape.rank is None or rank is None:
            return bool(shape.rank == 0)
        return bool(shape.rank < rank or shape.as_list()[0] == 1)

    def _are_inner(self, axes: Tensor, rank: int | None) -> bool:
        values = constants.value_of(self._graph, axes)
        if values is None:
            return False
        return bool((values % rank != 0).all() if rank else (values > 0).all())
