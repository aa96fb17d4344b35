"""The ops that work on each row of a tensor by itself, and their forms for any number of rows."""

from __future__ import annotations

import numpy as np

from tfra_compat.graph import constants
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.discover.tables import whole_name
from tfra_compat.lowering.restate.draft import Draft

# By op, the input that is the incoming gradient.
ACTIVATION_GRADIENTS = {
    **dict.fromkeys(["EluGrad", "LeakyReluGrad", "Relu6Grad", "ReluGrad", "SeluGrad"], 0),
    **dict.fromkeys(["SoftplusGrad", "SoftsignGrad"], 0),
    **dict.fromkeys(["ReciprocalGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad"], 1),
}
# A check of all rows is not a check of some.
_ELEMENTWISE = (ELEMENTWISE - {"CheckNumerics"}) | {
    *ACTIVATION_GRADIENTS,
    *("Cos", "Div", "Elu", "Erf", "Expm1", "LeakyRelu", "Log1p", "LogicalAnd", "LogicalNot"),
    *("LogicalOr", "MulNoNan", "OnesLike", "Reciprocal", "Relu6", "Round", "Selu", "Sin"),
    *("Softplus", "Softsign", "ZerosLike"),
}
_ALONG_THE_LAST_AXIS = ("BiasAdd", "LogSoftmax", "Softmax")
_REDUCTIONS = ("EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum")
_RESHAPING = ("ExpandDims", "Reshape", "Squeeze")


def by_row(draft: Draft, node: Node) -> list[int] | None:
    """The inputs of which each row of the result needs only the same row. Others serve all rows."""
    graph = draft.graph
    shape = draft.shape(Tensor(node.name)) if len(graph.output_ports(node)) == 1 else None
    # One row cannot be told from a broadcast.
    if not shape or shape[0] < 2 or 0 in shape or not node.inputs:
        return None
    shapes = [draft.shape(each) for each in node.inputs]
    if node.op in _ELEMENTWISE:
        if None in shapes:
            return None
        # Select alone lines a shorter input up with the first axis.
        return [
            at
            for at, each in enumerate(shapes)
            if each and each[0] == shape[0] and (len(each) == len(shape) or node.op == "Select")
        ]
    if not shapes[0] or shapes[0][0] != shape[0]:
        return None
    if node.op == "ConcatV2":
        # A checkpoint holds such partitions as columns of one tensor, which no table can be.
        parts = (draft.aliases.variable_of(each) or "" for each in node.inputs)
        is_split_by_columns = any(whole_name(each) != each for each in parts)
        is_inner = all(each and each[0] == shape[0] for each in shapes[:-1])
        return list(range(len(shapes) - 1)) if is_inner and not is_split_by_columns else None
    if node.op in _REDUCTIONS:
        keeps_rows = sums_rows(draft, node) is False
    elif node.op == "MatMul":
        keeps_rows = not node.attr("transpose_a").b
    elif node.op in _ALONG_THE_LAST_AXIS:
        keeps_rows = len(shape) > 1
    elif node.op == "BroadcastTo":
        keeps_rows = len(shapes[0]) == len(shape)
    else:
        keeps_rows = node.op in (*_RESHAPING, "Slice", "Tile")
    return [0] if keeps_rows else None


def clone(draft: Draft, node: Node, role: str, operands: dict[int, Tensor], ids: Tensor) -> Tensor:
    """What an op that `by_row` accepted gives for the rows `operands`, one for each of `ids`."""
    scope, shape = draft.scope(node, role, ids), draft.shape(Tensor(node.name))
    assert shape
    inputs = [operands.get(at, each) for at, each in enumerate(node.inputs)]
    op = node.op
    if op in _RESHAPING:
        op, inputs = "Reshape", [inputs[0], scope.constant("shape", [-1, *shape[1:]])]
    elif op == "BroadcastTo":
        multiples = np.floor_divide(shape, draft.shape(node.inputs[0]) or ()).tolist()
        op, inputs = "Tile", [inputs[0], scope.constant("multiples", multiples)]
    elif op == "Slice":
        inputs[2] = scope.constant("size", [-1, *shape[1:]], draft.graph.dtype(inputs[1]))
    name = derived_name(node.name, role)
    if node.op in (*_RESHAPING, "BroadcastTo"):
        made = draft.graph.make(name, op, inputs, node.device).with_controls(node.controls)
    else:
        made = node.twin(name)._replace(inputs=tuple(inputs))
    return draft.shaped(draft.graph.put(made), [None, *shape[1:]])


def sums_rows(draft: Draft, reduction: Node) -> bool | None:
    """Whether it reduces the first axis. None if only a run can tell."""
    graph, axes = draft.graph, reduction.inputs[1]
    shape = draft.shape(reduction.inputs[0])
    if not shape:
        return None
    if graph[axes].op == "BroadcastGradientArgs":
        operand = constants.value_of(graph, graph[axes].inputs[axes.port])
        if operand is None or shape[0] < 2:
            return None
        return bool(len(operand) < len(shape) or operand[0] == 1)
    values = constants.value_of(graph, axes)
    return None if values is None else bool((values % len(shape) == 0).any())


def first_row(draft: Draft, node: Node) -> int | None:
    """Where a slice of whole rows starts. For a StridedSliceGrad, that of its StridedSlice."""
    graph = draft.graph
    is_gradient = node.op == "StridedSliceGrad"
    if node.op not in ("Slice", "StridedSlice", "StridedSliceGrad"):
        return None
    given, result = (
        draft.shape(node.inputs[-1 if is_gradient else 0]),
        draft.shape(Tensor(node.name)),
    )
    if not given or not result or given[1:] != result[1:] or 0 in (*given, *result):
        return None
    if node.op == "Slice":
        return _start_of_slice(graph, node.inputs[1])
    begin, strides = (constants.value_of(graph, node.inputs[at]) for at in (1, 3))
    masks = [node.attr(f"{each}_mask").i for each in ("ellipsis", "new_axis", "shrink_axis")]
    if begin is None or strides is None or any(masks) or not len(begin) or (strides != 1).any():
        return None
    start = None if node.attr("begin_mask").i & 1 else int(begin[0])
    return slice(start, None).indices(max(given[0], result[0]))[0]


def _start_of_slice(graph: Graph, begin: Tensor) -> int | None:
    if graph[begin].op != "ConcatOffset":
        value = constants.value_of(graph, begin)
        return None if value is None else int(value[0])
    axis, *shapes = graph[begin].inputs
    earlier = [constants.value_of(graph, each) for each in shapes[: begin.port]]
    if constants.integer(graph, axis) != 0 or any(each is None for each in earlier):
        return None
    return sum(int(each[0]) for each in earlier if each is not None)
