"""Which ops hand ids on unchanged."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from tfra_compat.graph import families, functions, marks
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.graph.walk import walk

# By op, the type attribute of the inputs and outputs that carry the ids.
_CARRIERS = {
    **dict.fromkeys(
        [
            "BroadcastTo",
            "CollectiveGather",
            "CollectiveGatherV2",
            "ConcatV2",
            "DynamicPartition",
            "EnsureShape",
            "Enter",
            "ExpandDims",
            "Fill",
            "HorovodAllgather",
            "Identity",
            "Merge",
            "Pack",
            "Pad",
            "PadV2",
            "PreventGradient",
            "RaggedTensorToTensor",
            "RaggedTensorToSparse",
            "Reshape",
            "ReverseSequence",
            "ReverseV2",
            "Roll",
            "Select",
            "SelectV2",
            "Slice",
            "Snapshot",
            "SparseConcat",
            "SparseFillEmptyRows",
            "SparseReorder",
            "SparseSlice",
            "SparseSplit",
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
    "RaggedGather": "Tvalues",
    **dict.fromkeys(["Gather", "GatherNd", "GatherV2"], "Tparams"),
    **dict.fromkeys(["TfraCompatRoute", "TfraCompatSortedUnique"], "Tids"),
}
_ACCUMULATOR_COUNTERS = ("AccumulatorNumAccumulated", "AccumulatorSetGlobalStep")
SHAPE_OPS = ("Rank", "Shape", "Size")
REGROUPING_OPS = frozenset(
    [
        # Their other outputs depend on which ids are equal, or on the ids' own values.
        *("TfraCompatRoute", "TfraCompatSortedUnique", "Unique", "UniqueV2"),
        # These may meet other tasks, and a clone would do so a second time.
        *families.COLLECTIVE_GATHERS,
        *families.CONDITIONALS,
    ]
)

_by_branches: weakref.WeakKeyDictionary[Graph, dict[tuple[str, ...], dict[int, int]]]
_by_branches = weakref.WeakKeyDictionary()


def carried_inputs(graph: Graph, node: Node) -> list[int]:
    """The inputs whose elements the op passes on."""
    if (pairs := _one_to_one(graph, node)) is not None:
        return list(pairs)
    if node.op == "PlaceholderWithDefault" and marks.HIDES_CONSTANT_IDS not in node.attrs:
        return []
    attr = _CARRIERS.get(node.op)
    ports = graph.input_ports(node) if attr else []
    return [index for index, port in enumerate(ports) if port.arg.type_attr == attr]


def carried_outputs(graph: Graph, node: Node, position: int) -> list[Tensor]:
    """Where the elements of one input go."""
    if position not in carried_inputs(graph, node):
        return []
    if pairs := _one_to_one(graph, node):
        return [Tensor(node.name, pairs[position])]
    ports = enumerate(graph.output_ports(node))
    return [Tensor(node.name, at) for at, port in ports if port.arg.type_attr == _CARRIERS[node.op]]


def sources(graph: Graph, tensor: Tensor) -> list[int]:
    """The inputs of its node that a tensor's elements come from."""
    node = graph[tensor]
    return [at for at in carried_inputs(graph, node) if tensor in carried_outputs(graph, node, at)]


def source_tensors(graph: Graph, tensor: Tensor) -> list[Tensor]:
    return [graph[tensor].inputs[at] for at in sources(graph, tensor)]


def origins(graph: Graph, ids: Tensor) -> Iterator[Tensor]:
    """All the tensors that the ids passed through."""

    def onward(tensor: Tensor) -> list[Tensor]:
        fed = (node.inputs[at] for node, at in feeders(graph, tensor))
        return [*source_tensors(graph, tensor), *fed]

    return walk([ids], onward)


def _one_to_one(graph: Graph, node: Node) -> dict[int, int] | None:
    """The output of each carried input, for the ops that keep their inputs apart."""
    if node.op == "Cast":
        return {0: 0} if is_id_cast(node) else {}
    # The members of a group share one type, so none can change its own.
    is_group = node.op == "HorovodGroupedAllgather" and node.attr("T").type == INT64
    if node.op == "IdentityN" or is_group:
        return {at: at for at in range(len(node.inputs))}
    if node.op not in families.CONDITIONALS:
        return None
    known = _by_branches.setdefault(graph, {})
    branches = tuple(each.signature.name for each in functions.callees(graph, node))
    if branches not in known:
        known[branches] = _through_branches(graph, node)
    return known[branches]


def _through_branches(graph: Graph, call: Node) -> dict[int, int]:
    """The int64 inputs that both branches only hand on, to the same output. They need no edit."""
    bodies = Graph(graph.hints)
    bodies.functions = graph.functions
    # Under names of their own, in case the call takes one tensor twice.
    given = [Tensor("", at) for at in range(len(call.inputs))]
    functions.expand(bodies, call._replace(inputs=tuple(given)))
    pairs = {}
    for at in range(1, len(given)):
        arguments = [node for node in bodies.users("") if node.inputs == (given[at],)]
        results = {_only_result(bodies, argument) for argument in arguments}
        if len(results) == 1 and (result := results.pop()) is not None:
            pairs[at] = result
    return pairs


def _only_result(bodies: Graph, argument: Node) -> int | None:
    if argument.attrs["T"].type != INT64:
        return None
    start = Tensor(argument.name)
    reached, pending, results = {start}, [start], []
    while pending:
        for node, position in bodies.consumers(pending.pop()):
            if node.op == "_Retval":
                results.append(functions.result_of(node).port)
            elif node.op not in SHAPE_OPS:
                outputs = carried_outputs(bodies, node, position)
                if not outputs or node.op == "Cast":
                    return None
                pending += set(outputs) - reached
                reached.update(outputs)
    is_unmixed = all(
        each in reached for tensor in reached - {start} for each in source_tensors(bodies, tensor)
    )
    return results[0] if is_unmixed and len(results) == 1 else None


def feeders(graph: Graph, tensor: Tensor) -> list[tuple[Node, int]]:
    """For the ids that leave a sparse accumulator, the inputs by which they all entered it."""
    take = graph[tensor]
    if take.op != "SparseAccumulatorTakeGradient" or tensor.port != 0:
        return []
    accumulator = graph[take.inputs[0]]
    # With a number of rows, it refuses the ids beyond them.
    is_bounded = any(dim.size >= 0 for dim in accumulator.attr("shape").shape.dim[:1])
    if accumulator.op != "SparseConditionalAccumulator" or is_bounded:
        return []
    found = []
    for node, _ in graph.consumers(accumulator.name):
        if node.op == "SparseAccumulatorApplyGradient":
            found.append((node, 2))
        elif node.name != take.name and node.op not in _ACCUMULATOR_COUNTERS:
            return []
    return found


def enqueued(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """For a tensor that leaves a queue or a staging area, those that were put in."""
    take = graph[tensor]
    if take.op.startswith("QueueDequeue"):
        users = (user for user, _ in graph.consumers(take.inputs[0]))
        return [x.inputs[1 + tensor.port] for x in users if x.op.startswith("QueueEnqueue")]
    puts = graph.of_type("Stage") if take.op in ("Unstage", "StagePeek") else []
    same = (x for x in puts if all(x.attr(a) == take.attr(a) for a in ("shared_name", "dtypes")))
    return [each.inputs[tensor.port] for each in same]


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
    return node.with_attrs(**{port.arg.type_attr: INT64}) if port.arg.type_attr else node
