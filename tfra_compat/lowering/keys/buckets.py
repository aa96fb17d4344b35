"""The ops that put ids into buckets, and their forms without buckets.

The bucket count is raised to its largest multiple below 2^63, so a wide key modulo the declared
rows is its old bucket.
"""

from __future__ import annotations

from tfra_compat.graph import constants, functions, key_flow
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.graph.walk import walk

STRING_HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")


def wide_name(name: str) -> str:
    """The name of a node's clone, which carries whole hashes."""
    return derived_name(name, "wide")


def narrow_name(name: str) -> str:
    return name.removesuffix(wide_name(""))


def count(graph: Graph, tensor: Tensor) -> int | None:
    node = graph[tensor]
    is_hashed_cross = node.op == "SparseCross" and node.attr("hashed_output").b
    if node.op in STRING_HASHES or (is_hashed_cross and tensor.port == 1):
        return int(node.attr("num_buckets").i)
    if node.op == "SparseCrossHashed" and tensor.port == 1:
        return constants.integer(graph, graph.named_inputs(node)["num_buckets"])
    return constants.integer(graph, node.inputs[1]) if node.op == "FloorMod" else None


def removed(graph: Graph, node: Node, rows: int) -> Node:
    name = wide_name(node.name)
    widest = (2**63 - 1) // rows * rows
    if node.op == "FloorMod":
        return graph.make(name, "Cast", node.inputs[:1], node.device, DstT=INT64)
    if node.op == "SparseCrossHashed":
        old = graph.named_inputs(node)["num_buckets"]
        count = graph.add_constant(node, "buckets", widest, INT64, frame=old)
        return node.renamed(name).with_input(node.inputs.index(old), count)
    return node.renamed(name).with_attrs(num_buckets=widest)


def follows_a_hash(graph: Graph, name: str, rows: int) -> bool:
    """Whether the node's integers are computed from a string hash, in whatever way."""

    def is_hash(node: Node) -> bool:
        if node.op != "IteratorGetNext" and not functions.is_call(graph, node):
            return node.op in STRING_HASHES
        # The way into a body is not followed: a hash of the table's size there is sign enough.
        return any(
            each.op in STRING_HASHES and each.attr["num_buckets"].i == rows
            for function in graph.functions.values()
            for each in function.node_def
        )

    def onward(name: str) -> list[str]:
        inputs = () if graph[name].op in key_flow.SHAPE_OPS else graph[name].inputs
        return [each.node for each in inputs if graph.dtype(each) in (INT32, INT64)]

    return any(is_hash(graph[each]) for each in walk([name], onward))
