"""Which ops hand ids on unchanged, and where a table's ids come from."""

from __future__ import annotations

from collections.abc import Iterator

from tfra_compat.lowering import functions, marks
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import INT32, INT64, Node, Tensor

# By op, the type attribute of the inputs and outputs that carry the ids.
_CARRIERS = {
    **dict.fromkeys(
        [
            "ConcatV2",
            "DynamicPartition",
            "EnsureShape",
            "Enter",
            "ExpandDims",
            "Fill",
            "Identity",
            "Pack",
            "PreventGradient",
            "RaggedTensorToTensor",
            "Reshape",
            "ReverseV2",
            "Select",
            "SelectV2",
            "Slice",
            "Snapshot",
            "SparseFillEmptyRows",
            "SparseReorder",
            "SparseSlice",
            "SparseToDense",
            "Split",
            "SplitV",
            "Squeeze",
            "StopGradient",
            "StridedSlice",
            "Switch",
            "Tile",
            "Transpose",
            "Unique",
            "UniqueV2",
            "Unpack",
        ],
        "T",
    ),
    "PlaceholderWithDefault": "dtype",
    **dict.fromkeys(["Gather", "GatherNd", "GatherV2"], "Tparams"),
    **dict.fromkeys(["TfraCompatRoute", "TfraCompatSortedUnique"], "Tids"),
}
# Their other outputs depend on which ids are equal, or on the ids' own values.
REGROUPING_OPS = frozenset({"TfraCompatRoute", "TfraCompatSortedUnique", "Unique", "UniqueV2"})


def carried_inputs(graph: Graph, node: Node) -> list[int]:
    """The inputs whose elements the op passes on."""
    if node.op == "Cast":
        return [0] if is_id_cast(node) else []
    if node.op == "PlaceholderWithDefault" and marks.HIDES_CONSTANT_IDS not in node.attrs:
        return []
    if node.op == "IdentityN":
        return list(range(len(node.inputs)))
    attr = _CARRIERS.get(node.op)
    ports = graph.input_ports(node) if attr else []
    return [index for index, port in enumerate(ports) if port.arg.type_attr == attr]


def carried_outputs(graph: Graph, node: Node, position: int) -> list[Tensor]:
    """Where the elements of one input go."""
    if position not in carried_inputs(graph, node):
        return []
    if node.op in ("Cast", "IdentityN"):
        return [Tensor(node.name, position)]
    ports = enumerate(graph.output_ports(node))
    return [Tensor(node.name, at) for at, port in ports if port.arg.type_attr == _CARRIERS[node.op]]


def sources(graph: Graph, tensor: Tensor) -> list[int]:
    """The inputs of its node that a tensor's elements come from."""
    node = graph[tensor]
    return [at for at in carried_inputs(graph, node) if tensor in carried_outputs(graph, node, at)]


def is_id_cast(node: Node) -> bool:
    return {node.attr("SrcT").type, node.attr("DstT").type} <= {INT32, INT64}


def with_int64_input(graph: Graph, node: Node, position: int, tensor: Tensor) -> Node:
    node = node.with_input(position, tensor)
    if node.op == "Cast":
        return node.with_attrs(SrcT=INT64, DstT=INT64)
    port = graph.input_ports(node)[position]
    if port.arg.type_list_attr:
        dtypes = list(node.attr(port.arg.type_list_attr).list.type)
        dtypes[port.offset] = INT64
        return node.with_attrs(**{port.arg.type_list_attr: dtypes})
    return node.with_attrs(**{port.arg.type_attr: INT64})


def ids_position(node: Node) -> int | None:
    """The input by which a table op gets its ids."""
    if node.op == "TfraCompatFind":
        return 1
    return node.attr("N").i if node.op == "TfraCompatUpdate" else None


def row_accesses(graph: Graph) -> Iterator[tuple[Node, int, str]]:
    """Each op on rows, the position of its ids, and the name of its table."""
    for name in list(graph.changed):
        node = graph[name]
        if (position := ids_position(node)) is not None:
            column = graph[node.inputs[0]]
            tensor = node.inputs[0]
            while column.op != "TfraCompatColumn":
                tensor = column.inputs[tensor.port if functions.is_loop(column) else 0]
                column = graph[tensor]
            yield node, position, column.attr("table_name").s.decode()
