"""The user's graph while it is being restated."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph import families
from tfra_compat.graph.graph import Hints, derived_name, is_in_body
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import Obstacle

Shape = tuple[int, ...]


class Slices(NamedTuple):
    """A gradient as a list of ids, which may repeat, and a row for each."""

    ids: Tensor
    rows: Tensor


class _WithShapes:
    def __init__(self, hints: Hints) -> None:
        self.shapes: dict[Tensor, tf.TensorShape] = {}
        self._shape = hints.shape
        self.source_line, self.global_step = hints.source_line, hints.global_step

    def shape(self, tensor: Tensor) -> tf.TensorShape:
        return self.shapes[tensor] if tensor in self.shapes else self._shape(tensor)


class Draft:
    """Matching is done on `source`, and edits on `graph`.

    Attributes:
      variables: Those for whose sake something was edited.
      superseded: Nodes of a table's size, whose work is now also done for a few rows.
      obstacles: By variable, the ops that were added too late to be served.
    """

    def __init__(self, aliases: Aliases, running: Container[str], left_alone: Container[str]):
        self.aliases, self.source, self.running = aliases, aliases.graph, running
        self.graph = self.source.fork()
        self.graph.hints = self._hints = _WithShapes(self.source.hints)
        self._left_alone = left_alone
        self.variables: set[str] = set()
        self.superseded: set[str] = set()
        self.obstacles: list[tuple[str, Obstacle]] = []

    def may_edit(self, name: str, variables: Collection[str]) -> bool:
        """What a Session already runs must come out as it did then, edited or not."""
        if self.is_running(name):
            return _receipt(name, variables) in self.running
        return not any(each in self._left_alone for each in variables)

    def is_running(self, name: str) -> bool:
        return name.partition("|")[0] in self.running

    def record_edit(self, name: str, variables: Collection[str]) -> None:
        self.variables.update(variables)
        self.graph.put(self.graph.make(_receipt(name, variables), "NoOp", []))

    def shape(self, tensor: Tensor) -> Shape | None:
        shape = self.graph.shape(tensor)
        return tuple(shape.as_list()) if shape.is_fully_defined() else None

    def shaped(self, tensor: Tensor, shape: Sequence[int | None] | tf.TensorShape) -> Tensor:
        """Tells later passes the shape of a new tensor."""
        self._hints.shapes[tensor] = tf.TensorShape(shape)
        return tensor

    def scope(self, near: Node, role: str, frame: Tensor) -> Scope:
        return Scope(self, near, role, frame)

    @functools.cached_property
    def has_v1_loops(self) -> bool:
        return any(map(families.enters_a_loop, self.source.nodes.values()))


def _receipt(name: str, variables: Collection[str]) -> str:
    return derived_name(name.partition("|")[0], f"restated_{digest((name, sorted(variables)))}")


def digest(names: object) -> str:
    return hashlib.sha256(repr(names).encode()).hexdigest()[:8]


class Scope:
    """Adds nodes that serve `near`, in the loop that `frame` is in."""

    def __init__(self, draft: Draft, near: Node, role: str, frame: Tensor) -> None:
        self._draft, self._graph = draft, draft.graph
        self._near, self._role, self._frame = near, role, frame

    def add(self, role: str, op: str, *inputs: Any, **attrs: Any) -> Tensor:
        return self._graph.add(self._near, f"{self._role}/{role}", op, *inputs, **attrs)

    def constant(self, role: str, value: Any, dtype: int = INT32) -> Tensor:
        frame = None
        if self._draft.has_v1_loops and not is_in_body(self._near.name):
            frame = self.add("frame", "Identity", self._frame)
        return self._graph.add_constant(self._near, f"{self._role}/{role}", value, dtype, frame)

    def reshape(self, role: str, tensor: Tensor, row_shape: Sequence[int]) -> Tensor:
        """Into any number of rows."""
        shape = self.constant(f"{role}/shape", [-1, *row_shape])
        return self._draft.shaped(self.add(role, "Reshape", tensor, shape), [None, *row_shape])

    def concat(self, role: str, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        return self.add(role, "ConcatV2", list(tensors), self.constant(f"{role}/axis", 0))

    def shape_of_rows(self, ids: Tensor, row_shape: Sequence[int]) -> Tensor:
        sizes = [self.add("ids_shape", "Shape", ids), self.constant("row_shape", list(row_shape))]
        return self.concat("rows_shape", sizes)

    def joined(self, pieces: Sequence[Slices], row_shape: Shape, dtype: int) -> Slices:
        """One list with int64 ids, which is empty if there are no pieces."""
        if pieces:
            wide = [
                self.add(f"ids_{number}", "Cast", each.ids, DstT=INT64)
                for number, each in enumerate(pieces)
            ]
            ids = self.concat("ids", wide)
            rows = self.concat("rows", [each.rows for each in pieces])
        else:
            ids = self.constant("ids", [], INT64)
            none = self.constant("none", [0, *row_shape])
            rows = self.add("rows", "Fill", none, self.constant("zero", 0, dtype))
        return Slices(self._draft.shaped(ids, [None]), self._draft.shaped(rows, [None, *row_shape]))

    def dense_inputs(self, slices: Slices, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the UnsortedSegmentSum by which TensorFlow would make the gradient dense."""
        return slices.rows, slices.ids, self.constant("count", shape[0], INT64)
