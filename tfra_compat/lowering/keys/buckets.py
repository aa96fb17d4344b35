"""The ops that put ids into buckets, and their twins, which hold `bucket + declared rows * rest`.

`rest` is what the buckets leave of the value: `value // buckets`, reduced to keep keys below 2^63.
`checkpoints/key_fields.py` computes the same without a graph.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np

from tfra_compat.checkpoints.key_fields import MODULO, STRING_HASHES, laps
from tfra_compat.graph import constants, functions, key_flow
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.keys import operands
from tfra_compat.lowering.keys.twins import Twin

_WIDE = re.compile(r"/TfraCompat/wide_[0-9a-f]+$")
# Rows for padding and for special tokens.
_SPARE_ROWS = 2


def narrow_name(name: str) -> str:
    """The node that this one is the twin of, or its own name."""
    return _WIDE.sub("", name)


def counts(graph: Graph, tensor: Tensor) -> np.ndarray | None:
    """How many buckets it has. A modulo may have another number for each column."""
    node, found = graph[tensor], None
    is_hashed_cross = node.op == "SparseCross" and node.attr("hashed_output").b
    if node.op in STRING_HASHES or (is_hashed_cross and tensor.port == 1):
        found = np.array(node.attr("num_buckets").i, np.int64)
    elif node.op == "SparseCrossHashed" and tensor.port == 1 and salt(graph, node) is not None:
        found = operands.fixed(graph, graph.named_inputs(node)["num_buckets"])
    elif node.op == MODULO:
        found = operands.fixed(graph, node.inputs[1])
    return found if found is not None and found.size and found.min() > 0 else None


def salt(graph: Graph, node: Node) -> tuple[int, ...] | None:
    """What a hash depends on, beside its value."""
    if node.op == "SparseCrossHashed":
        inputs = graph.named_inputs(node)
        strong, key = (constants.value_of(graph, inputs[each]) for each in ("strong_hash", "salt"))
        return None if strong is None or key is None else (int(strong), *key.tolist())
    return (node.attr("hash_key").i,) if node.op == "SparseCross" else (*node.attr("key").list.i,)


def remove(twin: Twin, rows: int, kept: Collection[int]) -> Tensor:
    """`kept` has the bucket counts of the columns that stay as they are."""
    graph, tensor, node = twin.graph, twin.tensor, twin.node
    count = counts(graph, tensor)
    assert count is not None
    fills = bool((count == rows).all())
    if node.op == MODULO:
        if fills:
            return twin.finish("Cast", node.inputs[0], DstT=INT64)
        value = twin.as_int64("value", node.inputs[0])
        buckets = twin.constant("buckets", count)
        limits = twin.constant("laps", np.where(np.isin(count, list(kept)), 1, laps(rows)))
        rest = twin.add("rest", "FloorMod", twin.add("all", "FloorDiv", value, buckets), limits)
        above = twin.add("above", "Mul", rest, twin.constant("rows", rows))
        return twin.finish("AddV2", twin.add("bucket", "FloorMod", value, buckets), above)

    widest, name = int(count) * laps(rows), twin.name if fills else f"{twin.name}/whole"
    if node.op == "SparseCrossHashed":
        old = graph.named_inputs(node)["num_buckets"]
        clone = node.with_input(node.inputs.index(old), twin.constant("widest", widest, old))
    else:
        clone = node.with_attrs(num_buckets=widest)
    whole = twin.frame = Tensor(graph.put(clone.renamed(name), node).node, tensor.port)
    if fills:
        return whole
    # The whole hash is `bucket + buckets * rest`.
    rest = twin.add("rest", "FloorDiv", whole, twin.constant("buckets", count))
    more = twin.add("more", "Mul", rest, twin.constant("spare_rows", rows - count))
    return twin.finish("AddV2", whole, more)


def follows_a_hash(graph: Graph, name: str, rows: int) -> bool:
    """Whether the node's integers are computed from a string hash, in whatever way."""

    def is_hash(node: Node) -> bool:
        if node.op != "IteratorGetNext" and not functions.is_call(graph, node):
            return node.op in STRING_HASHES
        # The way into a body is not followed: a hash of about the table's size is sign enough.
        return any(
            each.op in STRING_HASHES and rows - _SPARE_ROWS <= each.attr["num_buckets"].i <= rows
            for function in graph.functions.values()
            for each in function.node_def
        )

    def onward(name: str) -> list[str]:
        inputs = () if graph[name].op in key_flow.SHAPE_OPS else graph[name].inputs
        return [each.node for each in inputs if graph.dtype(each) in (INT32, INT64)]

    return any(is_hash(graph[each]) for each in walk([name], onward))
