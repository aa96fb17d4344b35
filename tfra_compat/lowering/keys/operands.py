"""What a graph shows about the integers that are mixed with a hash: offsets, masks, plain ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfra_compat.graph import constants, functions, key_flow
from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import BOOL, Node, Tensor
from tfra_compat.graph.walk import walk

_MAX_RANGE = 1 << 22
_FILLS = ("InitializeTableV2", "LookupTableImportV2", "InitializeTableFromTextFileV2")
# As the `value_index` of a vocabulary file.
_LINE_NUMBER = -1


def _cumulative_sum(node: Node, values: np.ndarray, axis: np.ndarray) -> np.ndarray | None:
    sums = np.cumsum(values, int(axis)) - values * node.attr("exclusive").b
    return None if node.attr("reverse").b else sums


def _range(node: Node, start: np.ndarray, end: np.ndarray, step: np.ndarray) -> np.ndarray | None:
    return np.arange(start, end, step) if abs(end - start) <= _MAX_RANGE else None


_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Add", "AddV2"], lambda node, left, right: left + right),
    **dict.fromkeys(["Cast", "Enter", "Identity"], lambda node, values: values),
    "ConcatV2": lambda node, *values: np.concatenate(values[:-1], int(values[-1])),
    "Cumsum": _cumulative_sum,
    "ExpandDims": lambda node, values, axis: np.expand_dims(values, int(axis.item())),
    "Mul": lambda node, left, right: left * right,
    "Pack": lambda node, *values: np.stack(values, node.attr("axis").i),
    "Range": _range,
    "Reshape": lambda node, values, shape: values.reshape(shape),
    "Sub": lambda node, left, right: left - right,
}


def fixed(graph: Graph, tensor: Tensor) -> np.ndarray | None:
    """The value of an integer tensor that is the same in every run."""
    tensor = outside(graph, tensor)
    node = graph[tensor]
    if node.op == "LookupTableSizeV2":
        size = _vocabulary_size(graph, node)
        return None if size is None else np.array(size, np.int64)
    if node.op not in _FOLDED or (node.op == "Cast" and not key_flow.is_id_cast(node)):
        value = constants.value_of(graph, tensor)
        return value.astype(np.int64) if value is not None and value.dtype.kind == "i" else None
    inputs = []
    for each in node.inputs:
        inputs.append(fixed(graph, each))
        if inputs[-1] is None:
            return None
    value = _FOLDED[node.op](node, *inputs)
    return None if value is None else np.asarray(value)


def operand(graph: Graph, tensor: Tensor) -> np.ndarray | None:
    """Likewise for an operand of elementwise arithmetic, where one value can stand for a fill."""
    node = graph[tensor]
    if node.op in ("OnesLike", "ZerosLike"):
        return np.array(node.op == "OnesLike", np.int64)
    return fixed(graph, node.inputs[1] if node.op == "Fill" else tensor)


def outside(graph: Graph, tensor: Tensor) -> Tensor:
    """The same value, before it entered branches, functions and loops that leave it as it is."""
    node = graph[tensor]
    if node.op == "_Arg":
        call = graph[enclosing_calls(node.name)[0]]
        if functions.is_loop(call):
            places = [at for at, each in enumerate(call.inputs) if each == node.inputs[0]]
            if not all(functions.loop_invariant_result(graph, call, at) for at in places):
                return tensor
    is_entrance = node.op in ("_Arg", "Enter", "Identity", "Switch")
    return outside(graph, node.inputs[0]) if is_entrance else tensor


def is_open_mask(graph: Graph, tensor: Tensor) -> bool:
    """Whether only a run can tell that this factor holds nothing but zeros and ones."""
    if operand(graph, tensor) is not None:
        return False

    def earlier(each: Tensor) -> list[Tensor]:
        node = graph[each]
        if node.op == "Sub" and constants.integer(graph, node.inputs[0]) == 1:
            return [node.inputs[1]]
        return list(node.inputs) if node.op == "Mul" else key_flow.source_tensors(graph, each)

    def is_a_flag(each: Tensor) -> bool:
        if graph[each].op == "Cast":
            return bool(graph[each].attr("SrcT").type == BOOL)
        value = fixed(graph, each)
        return value is not None and bool(np.isin(value, (0, 1)).all())

    return not all(earlier(each) or is_a_flag(each) for each in walk([tensor], earlier))


def bounds(graph: Graph, tensor: Tensor) -> tuple[int, int] | None:
    """The least and the greatest value of plain ids, if the op that makes them sets these."""
    node = graph[tensor]
    if node.op == "Bucketize":
        return 0, len(node.attr("boundaries").list.f)
    if node.op == "Cast" and node.attr("SrcT").type == BOOL:
        return 0, 1
    if node.op == "LookupTableFindV2":
        return _vocabulary_bounds(graph, node)
    value = fixed(graph, tensor)
    return (int(value.min()), int(value.max())) if value is not None and value.size else None


def vocabulary_of(graph: Graph, tensor: Tensor) -> Tensor | None:
    """The lookup table that gives this tensor, as the ids of words or as its size."""
    node = graph[outside(graph, tensor)]
    is_read = node.op in ("LookupTableFindV2", "LookupTableSizeV2")
    return outside(graph, node.inputs[0]) if is_read else None


def is_size(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is the number of words in a vocabulary."""
    return graph[outside(graph, tensor)].op == "LookupTableSizeV2"


def _filler(graph: Graph, read: Node) -> Node | None:
    """The one op that fills the vocabulary that `read` reads."""
    handle = outside(graph, read.inputs[0])
    fills = [node for node, _ in graph.consumers(handle) if node.op in _FILLS]
    return fills[0] if graph[handle].op == "HashTableV2" and len(fills) == 1 else None


def _vocabulary_size(graph: Graph, read: Node) -> int | None:
    fill = _filler(graph, read)
    if fill and fill.op == "InitializeTableFromTextFileV2":
        size, by_line = fill.attr("vocab_size").i, fill.attr("value_index").i == _LINE_NUMBER
        return int(size) if size > 0 and by_line else None
    # A word cannot have two ids, so if the ids all differ, the words do.
    ids = fixed(graph, fill.inputs[2]) if fill else None
    return ids.size if ids is not None and np.unique(ids).size == ids.size else None


def _vocabulary_bounds(graph: Graph, find: Node) -> tuple[int, int] | None:
    fill, default = _filler(graph, find), fixed(graph, find.inputs[2])
    if not fill or default is None:
        return None
    if fill.op != "InitializeTableFromTextFileV2":
        found = bounds(graph, fill.inputs[2])
    elif size := _vocabulary_size(graph, find):
        found = int(fill.attr("offset").i), int(fill.attr("offset").i) + size - 1
    else:
        return None
    # A negative default is replaced or dropped before a lookup.
    ids = [*found, *default[default >= 0].tolist()] if found else None
    return (min(ids), max(ids)) if ids else None
