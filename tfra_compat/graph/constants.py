"""The values that a graph fixes before it runs."""

from __future__ import annotations

import copy
import math
import operator

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor, dims_of

# Adagrad's initial value is a Const of the table's whole shape, which must never be expanded.
_MAX_CONSTANT_SIZE = 1 << 20
_FOLDED = {
    "Add": operator.add,
    "AddV2": operator.add,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
}


def value_of(graph: Graph, tensor: Tensor) -> np.ndarray | None:
    """The value of a small constant expression."""
    node = graph[graph.skip_identities(tensor)]
    if node.op in _FOLDED:
        left = value_of(graph, node.inputs[0])
        right = None if left is None else value_of(graph, node.inputs[1])
        return None if right is None else np.asarray(_FOLDED[node.op](left, right))
    if node.op != "Const":
        return None
    proto = node.attr("value").tensor
    if not proto.tensor_shape.dim and len(proto.int_val or proto.int64_val) == 1:
        # The common case, at a tenth of the cost.
        dtype = tf.as_dtype(proto.dtype).as_numpy_dtype
        return np.array((proto.int_val or proto.int64_val)[0], dtype)
    size = math.prod(dims_of(proto.tensor_shape) or ())
    return tf.make_ndarray(proto) if size <= _MAX_CONSTANT_SIZE else None


def is_fixed(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is an expression of the kind that `value_of` takes, of whatever size."""
    node = graph[graph.skip_identities(tensor)]
    if node.op in _FOLDED:
        return all(is_fixed(graph, each) for each in node.inputs)
    return node.op == "Const"


def integer(graph: Graph, tensor: Tensor) -> int | None:
    value = value_of(graph, tensor)
    is_integer = value is not None and value.size == 1 and value.dtype.kind == "i"
    return int(value.item()) if value is not None and is_integer else None


def uniform_value(node: Node) -> np.ndarray | None:
    """The one value that fills a Const, of whatever size."""
    proto = node.attr("value").tensor
    if node.op != "Const" or 0 in (dims_of(proto.tensor_shape) or ()):
        return None
    if not proto.tensor_content:
        # The last of the listed values repeats to fill the shape.
        listed = [len(value) for field, value in proto.ListFields() if "_val" in field.name]
        proto = copy.deepcopy(proto)
        proto.tensor_shape.CopyFrom(tf.TensorShape([max([1, *listed])]).as_proto())
    values = tf.make_ndarray(proto).reshape(-1)
    return values[:1].reshape(()) if (values == values[0]).all() else None


def is_zero(graph: Graph, tensor: Tensor) -> bool:
    """Whether all its elements are, whatever its shape."""
    node = graph[graph.skip_identities(tensor)]
    if node.op == "Fill":
        return is_zero(graph, node.inputs[1])
    return node.op == "ZerosLike" or bool(uniform_value(node) == 0)
