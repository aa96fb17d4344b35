"""Fuses a safe sparse lookup, which is behind every feature column, into three ops.

They prepare its ids (bag_ids.py), combine the rows of each example, and give the gradient of that.
The lookups and updates between them stay as they are, in whatever storage and on whatever task.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tfra_compat.graph import families
from tfra_compat.graph.branches import Branches
from tfra_compat.graph.devices import is_accelerator
from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.graph import is_in_body
from tfra_compat.graph.nodes import FLOAT, INT32, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.fuse import bag_ids, slices
from tfra_compat.lowering.fuse.bag_ids import Bags
from tfra_compat.lowering.fuse.chains import Chain, Sizes

_COMBINERS = {"SparseSegmentSum": "sum", "SparseSegmentMean": "mean", "SparseSegmentSqrtN": "sqrtn"}
_REDUCED = ("|".join(_COMBINERS), "rows", "source", "numbers")
_GATHERED = ("GatherV2", "rows", "source", 0)
_DIVISORS = {
    "mean": ("SegmentSum", "weights", "numbers"),
    "sqrtn": ("Sqrt", ("SegmentSum", ("Pow", "weights", [2.0]), "numbers")),
}
_SELECT = "Select|SelectV2"
_EMPTY = ("Tile", ("Reshape", "is_empty", [-1, 1]), "multiples")
_SUMMED_BY_ID = ("UnsortedSegmentSum", "entries", "source", "count")
_OF_ONE_PART = ("GatherV2", "source", "places", 0)
_ROUTING = ("DynamicPartition", "IdentityN", "Reshape", "TfraCompatPartition", "TfraCompatRoute")
# By an op that gives a lookup's rows, an input that comes from its ids.
_IDS_AT = {"TfraCompatFind": 1, "ParallelDynamicStitch": 0}
_DISTINCT, _ENTRIES = "distinct ids", "entries"


class _Combination(NamedTuple):
    rows: Tensor
    result: Tensor
    combiner: str
    numbers: Tensor
    # Of a weighted one: a column of the weights, and what their sums are divided by.
    weights: Tensor | None = None
    divisors: Tensor | None = None


def fuse(context: Context) -> None:
    """Follows `fusion.prepare_ids`, which simplifies the gradient of a partitioned lookup."""
    graph = context.graph
    # Rows on a GPU are best combined there.
    on_host = all(table.options.storage != "gpu" for table in context.swapped.values())
    branches = Branches(graph) if any(map(families.enters_a_loop, graph.nodes.values())) else None
    for name in list(graph.changed):
        if graph[name].op not in ("TfraCompatFind", "TfraCompatRoute") or is_in_body(name):
            continue
        ids = graph[name].inputs[-1]
        unique = graph[graph[ids].inputs[0] if graph[ids].op == "Reshape" else ids]
        if unique.op != "Unique" or unique.name in context.running:
            continue
        chain = Chain(graph)
        if bags := bag_ids.fuse(chain, unique, context.same_sign):
            is_combined = on_host and _Lookup(chain, bags).fuse()
            # Otherwise the op is the same for a column's embedding and for its linear weights,
            # and Grappler runs it once.
            if bags.needs_bags and not is_combined:
                graph.put(bags.prepare.with_attrs(needs_bags=True))
            # TensorFlow can neither feed nor connect a tensor in a loop.
            if not (branches and branches.is_in_a_loop(Tensor(unique.name))):
                chain.close()


class _Lookup:
    """The part of one lookup that comes after its ids are prepared."""

    def __init__(self, chain: Chain, bags: Bags) -> None:
        self._chain, self._graph, self._bags = chain, chain.graph, bags
        self._width = 0
        chain.shapes[bags.positions._replace(port=0)] = (_DISTINCT,)
        chain.shapes.update(dict.fromkeys([bags.positions, *bags.weights], (_ENTRIES,)))

    def fuse(self) -> bool:
        chain, graph, bags = self._chain, self._graph, self._bags
        found = next(self._weighted() if bags.weights else self._unweighted(), None)
        if not found or is_accelerator(graph[found.result].device):
            return False
        places, parts = self._parts(found.rows)
        result, is_empty = self._cleared(found.result)
        result = self._reshaped(result)
        gradients = list(self._gradients(found))
        # A gradient that stays apart, as in a loop, needs all of the stock ops anyway.
        if not gradients and len(graph.consumers(bags.positions)) > 1:
            return False

        combine = self._add(result, "combined", "TfraCompatCombineBags", found, places, parts)
        combine = combine.with_attrs(clears_empty_bags=bool(is_empty), needs_bags=bags.needs_bags)
        [combined] = chain.put(combine, result)
        chain.replace(result.node, [combined], is_result=True)
        for sums, gradient in gradients:
            self._fuse_gradient(found, combined, places, is_empty, sums, gradient)
        return True

    def _add(
        self, near: Tensor, role: str, op: str, found: _Combination, *inputs: Any, **attrs: Any
    ) -> Node:
        prepared = self._graph.outputs(self._bags.prepare)
        attrs.update(width=self._width, combiner=found.combiner)
        node = self._graph[near]
        return self._chain.add(node, role, op, *prepared[:4], prepared[4:], *inputs, **attrs)

    def _matrix(self, rows: int | str) -> Sizes:
        return rows, self._width

    # The lookup

    def _accepts(self, rows: Tensor, numbers: Tensor) -> bool:
        """Whether they are the distinct ids' rows of floats, and the numbers of the bags."""
        graph, shape = self._graph, self._graph.shape(rows)
        if graph[numbers].op == "Cast" and graph.dtype(numbers) == INT32:
            self._chain.nodes.add(numbers.node)
            numbers = graph[numbers].inputs[0]
        if numbers not in self._bags.numbers or graph.dtype(rows) != FLOAT or shape.rank != 2:
            return False
        self._width = shape.as_list()[1] or 0
        return self._width > 0 and self._has_a_row_for_each_id(rows)

    def _has_a_row_for_each_id(self, rows: Tensor) -> bool:
        """Code that is written by hand may combine some of the rows of a longer matrix."""
        graph = self._graph

        def same_rows(name: str) -> list[str]:
            node = graph[name]
            if node.op == "Reshape":
                before, after = (graph.shape(each)[1:] for each in (node.inputs[0], Tensor(name)))
                return [node.inputs[0].node] if after.is_fully_defined() and before == after else []
            return [each.node for each in node.inputs] if node.op in families.ELEMENTWISE else []

        def routed(name: str) -> list[str]:
            return [each.node for each in graph[name].inputs] if graph[name].op in _ROUTING else []

        sources = map(graph.__getitem__, walk([rows.node], same_rows))
        ids = [each.inputs[_IDS_AT[each.op]].node for each in sources if each.op in _IDS_AT]
        return self._bags.positions.node in walk(ids, routed)

    def _unweighted(self) -> Iterator[_Combination]:
        for result, found in self._chain.readers(self._bags.positions, _REDUCED):
            if self._accepts(found["rows"], found["numbers"]):
                combiner = _COMBINERS[self._graph[result].op]
                yield _Combination(found["rows"], result, combiner, found["numbers"])

    def _weighted(self) -> Iterator[_Combination]:
        chain, [given] = self._chain, self._bags.weights
        for gathered, lookup in chain.readers(self._bags.positions, _GATHERED):
            for product, factors in chain.readers(gathered, ("Mul", "source", "weights")):
                weights = factors["weights"]
                column = chain.match(weights, ("Reshape", "given", "shape"), given=given)
                if not column or not chain.is_reshape_to(weights, (_ENTRIES, 1)):
                    continue
                for sums, found in chain.readers(product, ("SegmentSum", "source", "numbers")):
                    if self._accepts(lookup["rows"], found["numbers"]):
                        chain.shapes[weights] = (_ENTRIES, 1)
                        chain.shapes[gathered] = self._matrix(_ENTRIES)
                        chain.shapes[sums] = self._matrix(self._bags.batch_size)
                        summed = (lookup["rows"], sums, "sum", found["numbers"], weights)
                        yield self._divided(_Combination(*summed), weights)

    def _divided(self, summed: _Combination, weights: Tensor) -> _Combination:
        chain = self._chain
        for result, found in chain.readers(summed.result, ("DivNoNan", "source", "divisors")):
            divisors = found["divisors"]
            for combiner, pattern in _DIVISORS.items():
                if chain.match(divisors, pattern, weights=weights, numbers=summed.numbers):
                    chain.shapes[divisors] = (self._bags.batch_size, 1)
                    return summed._replace(result=result, combiner=combiner, divisors=divisors)
        return summed

    def _parts(self, rows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The places and the rows of the partitions, or no places and all rows."""
        chain, graph, shape = self._chain, self._graph, self._matrix(_DISTINCT)
        chain.shapes[rows] = shape
        source = chain.before_reshapes(rows, shape)
        stitch = graph[source]
        if stitch.op != "ParallelDynamicStitch" or graph.shape(source)[1:].as_list() != [shape[1]]:
            return [], [chain.skip_identities(rows)]
        chain.shapes[source] = shape
        chain.nodes.add(stitch.name)
        half = len(stitch.inputs) // 2
        return list(stitch.inputs[:half]), list(map(chain.skip_identities, stitch.inputs[half:]))

    def _cleared(self, result: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result with zeros for empty bags, and the mask of those, if the lookup has them."""
        chain = self._chain
        chain.shapes[result] = self._matrix(self._bags.batch_size)
        pattern = (_SELECT, "mask", ("ZerosLike", "source"), "source")
        for cleared, found in chain.readers(result, pattern):
            tiled = chain.match(found["mask"], _EMPTY, is_empty=self._bags.is_empty)
            is_mask = tiled and chain.value(tiled["multiples"]) == (1, self._width)
            if is_mask and not chain.waits_for_more(cleared, result):
                chain.shapes[cleared] = chain.shapes[result]
                return cleared, found["mask"]
        return result, None

    def _reshaped(self, result: Tensor) -> Tensor:
        """The same, after the reshapes that change nothing."""
        chain, shape = self._chain, self._matrix(self._bags.batch_size)
        while True:
            readers = [user for user, _ in self._graph.consumers(result) if user.op != "Shape"]
            if len(readers) != 1 or not chain.is_reshape_to(Tensor(readers[0].name), shape):
                return result
            if chain.waits_for_more(Tensor(readers[0].name), result):
                return result
            result = Tensor(readers[0].name)
            chain.shapes[result] = shape

    # Its gradient

    def _gradients(self, found: _Combination) -> Iterator[tuple[Tensor, Tensor]]:
        """Each gradient of the distinct ids' rows, and that of the result which it comes from."""
        chain, graph, positions = self._chain, self._graph, self._bags.positions
        if not found.weights:
            pattern = (f"{graph[found.result].op}Grad", "gradient", "source", "numbers", "count")
            for sums, given in chain.readers(positions, pattern, numbers=found.numbers):
                if chain.value(given["count"]) == (_DISTINCT,):
                    yield sums, given["gradient"]
            return
        for flat in self._copies(positions, (_ENTRIES,)):
            for sums, given in chain.readers(flat, _SUMMED_BY_ID):
                gradient = self._before_weighing(found, found.weights, given["entries"])
                if gradient and chain.value(given["count"]) == (_DISTINCT,):
                    yield sums, gradient

    def _before_weighing(
        self, found: _Combination, weights: Tensor, entries: Tensor
    ) -> Tensor | None:
        chain, shape = self._chain, self._matrix(_ENTRIES)
        if chain.is_reshape_to(entries, shape):
            entries = self._graph[entries].inputs[0]
        weighed = chain.match(
            chain.before_unbroadcast(entries, shape),
            ("Mul", ("GatherV2", "gradient", "numbers", 0), "weights"),
            numbers=found.numbers,
            weights=weights,
        )
        if weighed and found.divisors:
            weighed = chain.match(
                chain.before_unbroadcast(weighed["gradient"], self._matrix(self._bags.batch_size)),
                ("DivNoNan", "gradient", "divisors"),
                divisors=found.divisors,
            )
        return weighed["gradient"] if weighed else None

    def _copies(self, tensor: Tensor, shape: Sizes) -> Iterator[Tensor]:
        """The tensor, which has that shape, and its reshapes to the same."""
        yield tensor
        for user, position in self._graph.consumers(tensor):
            if position == 0 and self._chain.is_reshape_to(Tensor(user.name), shape):
                yield from self._copies(Tensor(user.name), shape)

    def _fuse_gradient(
        self,
        found: _Combination,
        combined: Tensor,
        places: list[Tensor],
        is_empty: Tensor | None,
        sums: Tensor,
        gradient: Tensor,
    ) -> None:
        chain, graph = self._chain, self._graph
        gradient = chain.skip_identities(gradient)
        pattern = (_SELECT, "mask", ("ZerosLike", "like"), "gradient")
        cleared = chain.match(gradient, pattern, mask=is_empty) if is_empty else None
        if cleared:
            gradient = cleared["gradient"]
        gradient = chain.before_reshapes(gradient, self._matrix(self._bags.batch_size))

        copies = list(self._copies(sums, self._matrix(_DISTINCT)))
        ends = [
            [end for copy in copies for end, _ in chain.readers(copy, _OF_ONE_PART, places=each)]
            for each in places
        ]
        if not places or not all(ends):
            places, ends = [], [[sums]]
        fused = self._add(
            sums,
            "bags",
            "TfraCompatBagGradient",
            found,
            places,
            combined,
            gradient,
            N=len(ends),
            clears_empty_bags=bool(cleared),
        )
        position = len(fused.inputs) - 1
        if is_gradient(graph, gradient.node) and (
            sliced := slices.reading_in_place(graph, fused, position, gradient)
        ):
            chain.nodes.add(gradient.node)
            fused = sliced
        outputs = chain.put(fused, *(end for shard in ends for end in shard))
        for output, shard in zip(outputs, ends):
            for end in shard:
                chain.replace(end.node, [output], is_result=True)
