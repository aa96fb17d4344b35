"""The ops that only move ids, within a graph and into and out of its loops and functions.

`graph/key_flow.py` knows those that take and give plain tensors. Here are the ones that control
flow adds: arguments and results, loop variables, the lists of a v2 loop, and the stashes of
`stashes.py`.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.graph import functions, key_flow
from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.lowering.keys import stashes

Access = tuple[Node, int]

_VARIANT: int = tf.variant.as_datatype_enum
# By op, the inputs and the outputs that hold ids, and the attribute that has the type of an id.
_CONTAINERS: dict[str, tuple[tuple[int, ...], tuple[int, ...], str]] = {
    "EmptyTensorList": ((), (0,), "element_dtype"),
    "TensorListReserve": ((), (0,), "element_dtype"),
    "TensorListFromTensor": ((0,), (0,), "element_dtype"),
    "TensorListGetItem": ((0,), (0,), "element_dtype"),
    "TensorListSetItem": ((0, 2), (0,), "element_dtype"),
    "TensorListPushBack": ((0, 1), (0,), "element_dtype"),
    "TensorListPopBack": ((0,), (0, 1), "element_dtype"),
    "TensorListStack": ((0,), (0,), "element_dtype"),
    "TensorListConcatV2": ((0,), (0,), "element_dtype"),
    "Exit": ((0,), (0,), "T"),
    "NextIteration": ((0,), (0,), "T"),
}
# They ask a container only for what does not change with its ids.
_QUESTIONS = ("TensorListElementShape", "TensorListLength")


def entries(graph: Graph, tensor: Tensor) -> list[Access]:
    """The inputs whose elements the tensor holds. They may be inputs of other ops than its own."""
    node = graph[tensor]
    if own := key_flow.sources(graph, tensor):
        return [(node, at) for at in own]
    if node.op in _CONTAINERS:
        return [(node, at) for at in _CONTAINERS[node.op][0]]
    if stashed := stashes.puts(graph, node):
        return stashed
    if node.op == "_Arg" and _can_enter(graph, call := graph[enclosing_calls(node.name)[0]]):
        return _loop_inputs(graph, call, functions.position_of(graph, node))
    if not _can_enter(graph, node):
        return key_flow.feeders(graph, tensor)
    functions.expand(graph, node)
    if functions.is_loop(node):
        return _loop_inputs(graph, node, tensor.port)
    return [(each, 0) for each in functions.results(graph, node, tensor.port)]


def exits(graph: Graph, node: Node, position: int) -> list[Tensor]:
    """Where the elements of an input go, but for accumulators."""
    if own := key_flow.carried_outputs(graph, node, position):
        return own
    if node.op in _CONTAINERS:
        inputs, outputs, _ = _CONTAINERS[node.op]
        return [Tensor(node.name, port) for port in outputs if position in inputs]
    if taken := stashes.takes(graph, node, position):
        return taken
    if node.op == "_Retval" and _can_enter(graph, call := graph[enclosing_calls(node.name)[0]]):
        result = functions.result_of(node)
        if not functions.is_loop(call):
            return [] if key_flow.sources(graph, result) else [result]
        # The other result of a loop is its condition.
        return exits(graph, call, result.port) if node.attrs["T"].type != tf.bool else []
    if not _can_enter(graph, node):
        return []
    functions.expand(graph, node)
    inside = [Tensor(each.name) for each in functions.arguments(graph, node, position)]
    return [*inside, Tensor(node.name, position)] if functions.is_loop(node) else inside


def is_at_a_call(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is an argument or a result that the call would need a twin of."""
    node = graph[tensor]
    is_end = node.op == "_Arg" or functions.is_call(graph, node)
    return is_end and not key_flow.sources(graph, tensor)


def regroups(graph: Graph, tensor: Tensor) -> bool:
    """Whether its op cannot be cloned, and has to change in place."""
    op = graph[tensor].op
    if op in key_flow.REGROUPING_OPS:
        return bool(key_flow.sources(graph, tensor))
    return bool(stashes.puts(graph, graph[tensor]) or key_flow.feeders(graph, tensor))


def is_harmless(graph: Graph, node: Node) -> bool:
    """Whether it gives the same for keys as for buckets."""
    # A gradient starts from zeros for all that its forward pass gives, needed or not.
    is_unused = node.op == "ZerosLike" and not graph.users(node.name)
    return is_unused or node.op in key_flow.SHAPE_OPS or node.op in _QUESTIONS


def is_container(graph: Graph, tensor: Tensor) -> bool:
    return graph.dtype(tensor) == _VARIANT


def is_empty(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is a container with no ids yet, or a constant with none."""
    node = graph[tensor]
    if node.op == "Const":
        return bool(graph.shape(tensor).num_elements() == 0)
    return node.op in _CONTAINERS and not _CONTAINERS[node.op][0]


def with_keys(graph: Graph, node: Node, position: int, keys: Tensor, stock: Node) -> Node:
    """The op with a twin as one of its inputs. `stock` is the same op before any edit."""
    if is_container(graph, stock.inputs[position]):
        is_typed_by_ids = node.op in _CONTAINERS and _CONTAINERS[node.op][2] != "T"
        return (of_int64(node) if is_typed_by_ids else node).with_input(position, keys)
    if node.op in _CONTAINERS:
        return of_int64(node).with_input(position, keys)
    return key_flow.with_int64_input(graph, node, position, keys)


def of_int64(node: Node) -> Node:
    """An op on a container, for int64 elements."""
    attr = _CONTAINERS[node.op][2]
    # An outer loop keeps the lists of an inner one in a list.
    return node if node.attr(attr).type == _VARIANT else node.with_attrs(**{attr: INT64})


def retype(graph: Graph, tensor: Tensor) -> None:
    """For a regrouped tensor whose op does not take the ids itself."""
    node = graph[tensor]
    stashes.retype(graph, node)
    if node.op == "_Arg":
        call = graph[enclosing_calls(node.name)[0]]
        node = node.with_input(0, call.inputs[functions.position_of(graph, node)])
        graph.put(node if is_container(graph, tensor) else node.with_attrs(T=INT64))
    elif is_at_a_call(graph, tensor) and "Tout" in node.attrs and not is_container(graph, tensor):
        dtypes = list(node.attr("Tout").list.type)
        dtypes[tensor.port] = INT64
        graph.put(node.with_attrs(Tout=dtypes))


def _can_enter(graph: Graph, call: Node) -> bool:
    """A call of a function by its name has no types of its own to change, and XLA no strings."""
    if not functions.is_call(graph, call) or call.op in graph.functions:
        return False
    compiled = [call.attr("_XlaMustCompile").b]
    compiled += [
        each.attr["_XlaMustCompile"].b
        for each in functions.callees(graph, call)
        if "_XlaMustCompile" in each.attr
    ]
    return not any(compiled)


def _loop_inputs(graph: Graph, call: Node, position: int) -> list[Access]:
    again = functions.results(graph, call, position) if functions.is_loop(call) else []
    return [(call, position), *((each, 0) for each in again)]
