"""Follows a table's ids back to where they are made, and notes the arithmetic on the way."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfra_compat.checkpoints.key_fields import STRING_HASHES
from tfra_compat.graph import key_flow
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.datasets.iterators import READERS
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import buckets, in_datasets, moves, operands
from tfra_compat.lowering.keys.crossings import CROSSINGS, Crossing

SUMS = ("Add", "AddV2", "Sub")
CLAMPS = ("Maximum", "Minimum")
_ARITHMETIC = (*SUMS, "Mul", *CLAMPS)
# An element of their result is in the place, counted from the last axis, that it had.
_IN_PLACE = ("Cast", "Enter", "Identity", "SelectV2", "StopGradient", "Switch")
_MAX_OFFSETS = 1 << 14


class Offsets(NamedTuple):
    """What is added to a tensor's elements, as an array that broadcasts against it.

    With no shape, any element may get any of the values.
    """

    values: tuple[int, ...] = (0,)
    shape: tuple[int, ...] | None = ()

    @classmethod
    def of(cls, array: np.ndarray) -> Offsets:
        values = tuple(array.reshape(-1).tolist())
        return cls(values[:1]) if len(set(values)) == 1 else cls(values, array.shape)

    def array(self) -> np.ndarray:
        return np.reshape(self.values, -1 if self.shape is None else self.shape)

    def anywhere(self) -> Offsets:
        return self if self.shape == () else Offsets(tuple(sorted(set(self.values))), None)

    def plus(self, more: np.ndarray) -> Offsets:
        if self.shape is None:
            return Offsets.of(np.add.outer(self.values, np.unique(more))).anywhere()
        return Offsets.of(self.array() + more)

    def part(self, axis: int, start: int, size: int | None) -> Offsets:
        """Along a negative `axis`. With no `size`, that axis goes."""
        array = self.array()
        if array.ndim < -axis:
            return self
        start, count = (0, 1) if array.shape[axis] == 1 else (start, size or 1)
        return Offsets.of(array.take(start if size is None else range(start, start + count), axis))


class Path(NamedTuple):
    """A tensor on the way. An element `x` of it reaches the row `scale * x + offset`.

    Attributes:
      is_local: It holds indices within a shard, not rows.
      added: The operands that are added too, and that only a run computes.
      least, most: What the row is clamped to.
      steps: The arithmetic between it and the table, from the table on.
      alone: The last tensor that holds these ids as they are, with no others beside them.
      feeder: The op that puts them into an accumulator, or into an iterator that already runs.
      is_cut: The way goes on, but what it does to a row cannot be told.
      has_open_mask: It is multiplied by what only a run can show to be zeros and ones.
      obstacle, offer: As a dataset that the way ends at has them (see in_datasets.py).
    """

    tensor: Tensor
    is_local: bool = False
    scale: int = 1
    offsets: Offsets = Offsets()
    added: tuple[Tensor, ...] = ()
    least: float = -math.inf
    most: float = math.inf
    steps: tuple[Tensor, ...] = ()
    alone: Tensor | None = None
    feeder: str = ""
    is_cut: bool = False
    has_open_mask: bool = False
    obstacle: str = ""
    offer: str = ""


class Way:
    """The tensors that one table's ids pass through."""

    def __init__(self, context: Context, table: Table) -> None:
        self._context, self._graph, self._table = context, context.graph, table
        # By tensor, those that its ids come from. Empty where they are made.
        self.earlier: dict[Tensor, list[Tensor]] = {}
        self.crossings: dict[Tensor, Crossing] = {}
        # For arithmetic, which of its inputs has the ids.
        self.operands: dict[Tensor, int] = {}
        self._moved_from = functools.cache(self._find_moved_from)
        self._before = functools.cache(lambda path: list(self._onward(path)))
        self.fixed = functools.cache(functools.partial(operands.operand, context.graph))
        self.verdict = functools.cache(functools.partial(in_datasets.judge, context, table))

    def origins(self, ids: Tensor, of_a_shard: bool = True) -> list[Path]:
        """Of the ids that an op on one of the table's shards gets, or else of any integers."""
        paths = walk([Path(ids, of_a_shard and len(self._table.shards) > 1)], self._before)
        ends = (each for each in paths if not self._before(each))
        return list(map(self._ended, ends))

    def _ended(self, path: Path) -> Path:
        _, obstacle, offer = self.verdict(path.tensor)
        return path._replace(is_cut=path.tensor in self.operands, obstacle=obstacle, offer=offer)

    def late_feeder(self, tensor: Tensor, source: Tensor) -> str:
        """The initializer by which `source` reaches an iterator that a Session already ran."""
        is_outlet = self.crossings.get(tensor) is in_datasets
        return self.verdict(tensor).sources[source] if is_outlet else ""

    @property
    def is_direct(self) -> bool:
        """Whether the ids are only moved, by ops on plain tensors."""
        graph = self._graph
        moved = (tensor for tensor, sources in self.earlier.items() if sources)
        return all(key_flow.sources(graph, each) or key_flow.feeders(graph, each) for each in moved)

    def sources(self, tensor: Tensor) -> list[Tensor]:
        if tensor not in self.earlier:
            self.earlier[tensor] = self._moved_from(tensor)
            node = self._graph[tensor]
            if node.op in _ARITHMETIC and (at := self._ids_operand(node)) is not None:
                self.earlier[tensor], self.operands[tensor] = [node.inputs[at]], at
        return self.earlier[tensor]

    def _find_moved_from(self, tensor: Tensor) -> list[Tensor]:
        for crossing in CROSSINGS:
            if found := crossing.sources(self._context, self._table, tensor):
                self.crossings[tensor] = crossing
                return found
        return [node.inputs[at] for node, at in moves.entries(self._graph, tensor)]

    def _ids_operand(self, node: Node) -> int | None:
        """None for arithmetic that may merge the rows of one hash, or that mixes two."""
        if node.attr("T").type not in (INT32, INT64):
            return None
        values = [self.fixed(each) for each in node.inputs]
        if (values[0] is None) == (values[1] is None):
            left, right = map(self._hash_rank, node.inputs)
            return None if left == right or node.op in CLAMPS else int(right > left)
        at = int(values[1] is None)
        operand = np.asarray(values[1 - at])
        distinct = set(np.unique(operand).tolist())
        if node.op in SUMS:
            return at if 0 < operand.size <= _MAX_OFFSETS else None
        return at if len(distinct) == 1 or (node.op == "Mul" and distinct == {0, 1}) else None

    def _hash_rank(self, tensor: Tensor) -> int:
        """2 if it is computed from a string hash, 1 if from other buckets, and otherwise 0."""
        graph = self._graph

        def onward(each: Tensor) -> list[Tensor]:
            is_arithmetic = graph[each].op in _ARITHMETIC
            return list(graph[each].inputs) if is_arithmetic else self._moved_from(each)

        made = [each for each in walk([tensor], onward) if buckets.counts(graph, each) is not None]
        return max((1 + (graph[each].op in STRING_HASHES) for each in made), default=0)

    def _onward(self, path: Path) -> Iterator[Path]:
        node, sources = self._graph[path.tensor], self.sources(path.tensor)
        if path.tensor in self.operands:
            # In a loop, the same arithmetic would be done an unknown number of times.
            if not path.is_local and path.tensor not in path.steps:
                yield from self._before_arithmetic(path, node)
            return
        is_local = path.is_local and node.op != "TfraCompatRoute"
        feeders = [each.name for each, _ in key_flow.feeders(self._graph, path.tensor)]
        offsets = self._offsets_before(node, sources, path.offsets)
        for at, source in enumerate(sources):
            feeder = feeders[at] if feeders else self.late_feeder(path.tensor, source)
            yield path._replace(
                tensor=source,
                is_local=is_local,
                offsets=offsets[at],
                alone=source if len(sources) > 1 else path.alone,
                feeder=feeder or path.feeder,
            )

    def _before_arithmetic(self, path: Path, node: Node) -> Iterator[Path]:
        at = self.operands[path.tensor]
        other, value = node.inputs[1 - at], self.fixed(node.inputs[1 - at])
        ids, steps = node.inputs[at], (*path.steps, path.tensor)
        before = path._replace(tensor=ids, steps=steps, alone=ids)
        if node.op in SUMS:
            signs = (1, -1) if node.op == "Sub" else (1, 1)
            before = before._replace(scale=path.scale * signs[at])
            if value is None:
                yield before._replace(added=(*path.added, other))
            else:
                yield before._replace(offsets=path.offsets.plus(path.scale * signs[1 - at] * value))
        elif node.op == "Mul":
            is_open = path.has_open_mask or operands.is_open_mask(self._graph, other)
            yield before._replace(scale=path.scale * factor_of(value), has_open_mask=is_open)
        elif value is not None and path.offsets.shape == () and not path.added and path.scale > 0:
            row: float = path.scale * int(value.flat[0]) + path.offsets.values[0]
            row = min(max(row, path.least), path.most)
            yield before._replace(least=row) if node.op == "Maximum" else before._replace(most=row)

    def _offsets_before(self, node: Node, sources: list[Tensor], after: Offsets) -> list[Offsets]:
        # A dataset adds and removes only leading axes.
        is_outlet = node.op in ("Placeholder", *READERS)
        if not after.shape or is_outlet or node.op in _IN_PLACE:
            return [after] * len(sources)
        if node.op in ("ConcatV2", "Pack"):
            shapes = [self._graph.shape(each) for each in sources]
            rank = next((each.rank for each in shapes if each.rank is not None), None)
            is_pack = node.op == "Pack"
            axis = node.attr("axis").i if is_pack else self.fixed(node.inputs[-1])
            if axis is not None and (axis < 0 or rank is not None):
                axis = int(axis if axis < 0 else axis - rank - is_pack)
                if len(after.shape) < -axis or (not is_pack and after.shape[axis] == 1):
                    return [after] * len(sources)
                if is_pack and (len(sources) > 1 or after.shape[axis] == 1):
                    return [after.part(axis, at, None) for at in range(len(sources))]
                sizes = [each.rank and each.as_list()[axis] for each in shapes if not is_pack]
                if all(sizes) and sum(sizes) == after.shape[axis]:
                    return [after.part(axis, sum(sizes[:at]), n) for at, n in enumerate(sizes)]
        return [after.anywhere()] * len(sources)


def factor_of(value: np.ndarray | None) -> int:
    """What a product does to the ids that it keeps. A factor that a run computes is a mask."""
    return 1 if value is None or np.isin(value, (0, 1)).all() else int(value.flat[0])
