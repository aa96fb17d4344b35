"""Parses a tensor of a table's shape into what it computes for one element."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import tensorflow.compat.v1 as tf

from tfra_compat.graph import constants
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.nodes import BOOL, TABLE_DTYPES, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import Table

_NO_TENSOR = Tensor("")


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An instruction of kernels/table/program.h, or "same" for one that hands its operand on."""

    op: str
    operands: tuple[Term, ...] = ()
    # The user's tensor that it stands for. For a "load" or a "scalar", the op that takes that.
    tensor: Tensor = _NO_TENSOR
    reader: str = ""
    number: float = 0
    # The user's op whose work it does.
    node: str = ""
    # The partitions whose rows it lines up with, by their weights. Empty if it loads none.
    span: tuple[str, ...] = ()
    is_uniform: bool = True

    def __add__(self, other: Term) -> Term:
        return compute("Add", self, other)

    def __sub__(self, other: Term) -> Term:
        return compute("Sub", self, other)

    def __mul__(self, other: Term) -> Term:
        return compute("Mul", self, other)

    def __truediv__(self, other: Term) -> Term:
        return compute("RealDiv", self, other)


def compute(op: str, *operands: Term) -> Term:
    span = next((each.span for each in operands if each.span), ())
    return Term(op, operands, span=span, is_uniform=all(each.is_uniform for each in operands))


def parts_of(terms: Iterable[Term], op: str | None = None) -> Iterator[Term]:
    """The terms and all their operands, or those with one `op`."""
    return (each for each in walk(terms, lambda term: term.operands) if op in (None, each.op))


ZERO, ONE = Term("number", number=0), Term("number", number=1)

_NATIVE = (
    *("Abs", "Add", "DivNoNan", "Equal", "Exp", "Greater", "GreaterEqual", "IsFinite", "IsInf"),
    *("IsNan", "Log", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "Pow", "RealDiv", "Select"),
    *("Sign", "Sqrt", "Sub", "Tanh"),
)
_ARITHMETIC: dict[str, Callable[..., Term]] = {
    **{op: functools.partial(compute, op) for op in _NATIVE},
    **dict.fromkeys(["Cast", "Identity", "Snapshot", "StopGradient"], lambda a: a),
    **dict.fromkeys(["AddN", "AddV2"], lambda first, *others: sum(others, first)),
    "ClipByValue": lambda a, low, high: compute("Maximum", compute("Minimum", a, high), low),
    "Less": lambda a, b: compute("Greater", b, a),
    "LessEqual": lambda a, b: compute("GreaterEqual", b, a),
    "LogicalAnd": lambda a, b: a * b,
    "LogicalNot": lambda a: ONE - a,
    "LogicalOr": functools.partial(compute, "Maximum"),
    "NotEqual": lambda a, b: ONE - compute("Equal", a, b),
    "Reciprocal": lambda a: ONE / a,
    "Relu": lambda a: compute("Maximum", a, ZERO),
    "Rsqrt": lambda a: ONE / compute("Sqrt", a),
    "SelectV2": functools.partial(compute, "Select"),
    "Square": lambda a: a * a,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
}
# By op, the input whose values it repeats or picks from.
_REARRANGING = {"BroadcastTo": 0, "ExpandDims": 0, "Fill": 1, "Reshape": 0, "Slice": 0, "Tile": 0}
_FILLS = {"OnesLike": ONE, "ZerosLike": ZERO}


def inputs_of(node: Node, port: int) -> tuple[Tensor, ...]:
    """The inputs from which an output may be computed element by element."""
    if node.op == "IdentityN":
        return (node.inputs[port],)
    if node.op in _REARRANGING:
        return (node.inputs[_REARRANGING[node.op]],)
    return node.inputs if node.op in _ARITHMETIC else ()


class Parser:
    def __init__(self, aliases: Aliases, table: Table) -> None:
        self._aliases, self._graph, self._table = aliases, aliases.graph, table
        self._of_output = functools.cache(self._parse_output)
        self.shape = functools.cache(self._infer_shape)

    def parse(self, tensor: Tensor, reader: Node) -> Term | None:
        """None unless each element depends only on the same element of the table's variables."""
        alias, columns = self._aliases.of.get(tensor), self._table.columns
        if alias and all(part in columns for part in alias.parts):
            span = tuple(self._table.weights_of(part).name for part in alias.parts)
            return Term("load", tensor=tensor, reader=reader.name, span=span, is_uniform=False)
        if self.shape(tensor).num_elements() == 1:
            return Term("scalar", tensor=tensor, reader=reader.name)
        return None if alias else self._of_output(tensor)

    def fits(self, term: Term, span: tuple[str, ...]) -> bool:
        """Whether the term has an element for each of those partitions'."""
        shape = self._aliases.variables[span[0]].shape
        return term.span in ((), span) and all(
            len(span) == 1 and self.shape(each.tensor).is_compatible_with(shape)
            for each in parts_of([term], "scattered")
        )

    def _parse_output(self, tensor: Tensor) -> Term | None:
        node = self._graph[tensor]
        term = self._translate(tensor, node) if self._keeps_precision(tensor) else None
        return term and dataclasses.replace(compute("same", term), tensor=tensor, node=node.name)

    def _keeps_precision(self, tensor: Tensor) -> bool:
        dtype, own = self._graph.dtype(tensor), self._table.dtype
        is_wider = dtype in TABLE_DTYPES and tf.as_dtype(dtype).size > tf.as_dtype(own).size
        return dtype == own or is_wider or (dtype == BOOL and self._graph[tensor].op != "Cast")

    def _translate(self, tensor: Tensor, node: Node) -> Term | None:
        if node.op == "UnsortedSegmentSum":
            is_alike = self._graph.dtype(tensor) == self._table.dtype
            return Term("scattered", tensor=tensor, is_uniform=False) if is_alike else None
        if node.op == "Const":
            value = constants.uniform_value(node)
            is_number = value is not None and math.isfinite(value)
            return Term("number", number=float(value or 0)) if is_number else None
        if node.op in _FILLS:
            return _FILLS[node.op]
        inputs = inputs_of(node, tensor.port)
        operands = [term for each in inputs if (term := self.parse(each, node))]
        if not operands or len(operands) < len(inputs):
            return None
        if node.op == "IdentityN":
            return operands[0]
        if node.op in _REARRANGING:
            return self._rearranged(node, operands[0])
        term = _ARITHMETIC[node.op](*operands)
        # An operand that is broadcast would meet other elements than its own.
        lines_up = all(
            each.is_uniform or self.shape(given).is_compatible_with(self.shape(tensor))
            for each, given in zip(operands, inputs)
        )
        lines_up = lines_up and (not term.span or all(self.fits(e, term.span) for e in operands))
        return term if lines_up else None

    def _rearranged(self, node: Node, term: Term) -> Term | None:
        graph = self._graph
        if term.is_uniform:
            return term
        if node.op == "Reshape":
            return term if self.shape(Tensor(node.name)).is_fully_defined() else None
        # The gradient of a concatenation.
        if node.op == "Slice" and graph[node.inputs[1]].op == "ConcatOffset" and term.span:
            offsets, part = graph[node.inputs[1]], node.inputs[1].port
            shapes = [self._aliases.variables[each].shape for each in term.span]
            given = [constants.value_of(graph, each) for each in offsets.inputs[1:]]
            if shapes == [None if each is None else tuple(each) for each in given]:
                return dataclasses.replace(compute("same", term), span=(term.span[part],))
        return None

    def _infer_shape(self, tensor: Tensor) -> tf.TensorShape:
        """TensorFlow's shapes are not known inside a function."""
        graph, node = self._graph, self._graph[tensor]
        if alias := self._aliases.of.get(tensor):
            first, *others = (self._aliases.variables[part] for part in alias.parts)
            if others and first.shape:
                rows = sum(each.shape[0] for each in (first, *others) if each.shape)
                return tf.TensorShape([rows, *first.shape[1:]])
            return tf.TensorShape(first.node.attr("shape").shape)
        known = graph.shape(tensor)
        if known.rank is not None:
            return known
        if node.op == "L2Loss":
            return tf.TensorShape([])
        if node.op in ("_Arg", "IdentityN"):
            return self.shape(node.inputs[tensor.port])
        if node.op in ELEMENTWISE or node.op in _ARITHMETIC:
            return functools.reduce(tf.broadcast_static_shape, map(self.shape, node.inputs))
        if node.op in ("Mean", "Sum"):
            shape, axes = self.shape(node.inputs[0]), constants.value_of(graph, node.inputs[1])
            if shape.rank and axes is not None:
                reduced, keeps = {axis % shape.rank for axis in axes.flat}, node.attr("keep_dims").b
                sizes = enumerate(shape.as_list())
                return tf.TensorShape(
                    [1 if at in reduced else n for at, n in sizes if keeps or at not in reduced]
                )
        return known
