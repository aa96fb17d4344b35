"""Where a forward pass keeps a tensor for its gradient: a v1 loop's stack, a branch's optional."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from tfra_compat.graph import functions
from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.graph.walk import walk

# By the op that takes a tensor out, the op that puts it in and the input by which that gets it.
_PUTS = {"StackPopV2": ("StackPushV2", 1), "OptionalGetValue": ("OptionalFromValue", 0)}
_PASSING = ("Enter", "Identity", "Switch")
_HOLDING = ("Identity", "OptionalFromValue", "TensorListPopBack", "TensorListPushBack", "_Arg")
_VARIANT: int = tf.variant.as_datatype_enum
_BRANCHINGS = ("Case", "If", "StatelessCase", "StatelessIf")


def puts(graph: Graph, take: Node) -> list[tuple[Node, int]]:
    """The inputs whose tensors `take` gives back. Empty for any other op."""
    if take.op == "StackPopV2":
        found = _on_the_stack(graph, take, "StackPushV2")
    elif take.op == "OptionalGetValue":
        put = _wrapper(graph, take)
        found = [put] if put and _unwrappers(graph, put) else []
    else:
        return []
    return [(each, _PUTS[take.op][1]) for each in found]


def takes(graph: Graph, put: Node, position: int) -> list[Tensor]:
    if (put.op, position) not in _PUTS.values():
        return []
    is_push = put.op == "StackPushV2"
    found = _on_the_stack(graph, put, "StackPopV2") if is_push else _unwrappers(graph, put)
    return [Tensor(each.name) for each in found]


def retype(graph: Graph, take: Node) -> None:
    """Once int64 is put in."""
    if take.op == "OptionalGetValue" and graph.dtype(Tensor(take.name)) != _VARIANT:
        graph.put(take.with_attrs(output_types=[INT64]))
    elif take.op == "StackPopV2":
        for each in (take, graph[_stack_of(graph, take)]):
            graph.put(each.with_attrs(elem_type=INT64))


def _stack_of(graph: Graph, node: Node) -> Tensor:
    handle = node.inputs[0]
    while graph[handle].op in _PASSING:
        handle = graph[handle].inputs[0]
    return handle


def _on_the_stack(graph: Graph, node: Node, op: str) -> list[Node]:
    """The ops of one kind on the stack that `node` uses."""
    stack = _stack_of(graph, node)

    def onward(name: str) -> list[str]:
        is_handle = graph[name].op in (*_PASSING, "StackV2")
        return [user.name for user, at in graph.consumers(name) if at == 0] if is_handle else []

    users = map(graph.__getitem__, walk([stack.node], onward))
    return [each for each in users if each.op == op and graph[stack].op == "StackV2"]


def _branch_of(node: Node) -> int:
    return int(node.name.rsplit("|", 2)[1])


def _wrapper(graph: Graph, take: Node) -> Node | None:
    """All branches share an output for their optionals. A gradient takes the same branch."""
    argument = graph[graph.skip_identities(take.inputs[0])]
    if argument.op != "_Arg" or len(take.attr("output_types").list.type) != 1:
        return None
    result = _in_forward_pass(graph, argument.inputs[0])
    forward, backward = graph[result], graph[enclosing_calls(argument.name)[0]]
    if not _branch_alike(graph, forward, backward):
        return None
    functions.expand(graph, forward)
    retval = functions.results(graph, forward, result.port)[_branch_of(argument)]
    put = graph[graph.skip_identities(retval.inputs[0])]
    return put if put.op == "OptionalFromValue" else None


def _in_forward_pass(graph: Graph, tensor: Tensor) -> Tensor:
    """What a tensor stands for, past the lists and optionals of the calls around it."""
    tensor = graph.skip_identities(tensor)
    node, earlier = graph[tensor], None
    if node.op == "_Arg":
        call = graph[enclosing_calls(node.name)[0]]
        position = functions.position_of(graph, node)
        if not functions.is_loop(call) or functions.loop_invariant_result(graph, call, position):
            earlier = node.inputs[0]
    elif functions.is_loop(node):
        functions.expand(graph, node)
        if functions.loop_invariant_result(graph, node, tensor.port):
            earlier = node.inputs[tensor.port]
    elif node.op == "OptionalGetValue" and (put := _wrapper(graph, node)):
        earlier = put.inputs[0]
    elif (node.op, tensor.port) == ("TensorListPopBack", 1):
        earlier = _pushed(graph, graph[graph.skip_identities(node.inputs[0])])
    return _in_forward_pass(graph, earlier) if earlier else tensor


def _pushed(graph: Graph, argument: Node) -> Tensor | None:
    """The tensor whose values fill a list that a gradient's loop gets."""
    result = _in_forward_pass(graph, argument.inputs[0]) if argument.op == "_Arg" else None
    if not result or not functions.is_loop(graph[result]):
        return None
    [retval] = functions.results(graph, graph[result], result.port)
    push = graph[graph.skip_identities(retval.inputs[0])]
    return push.inputs[1] if push.op == "TensorListPushBack" else None


def _unwrappers(graph: Graph, put: Node) -> list[Node]:
    """Empty unless they are all that can see what is in it."""

    holders, unwrappers = set[str](), []

    def onward(tensor: Tensor) -> Iterator[Tensor]:
        if graph[tensor].op == "OptionalGetValue" and (wrapper := _wrapper(graph, graph[tensor])):
            if wrapper.name == put.name:
                unwrappers.append(graph[tensor])
            # One in another branch gets what that branch put in.
            if wrapper.name == put.name or wrapper.name not in holders:
                return
        holders.add(tensor.node)
        for node, position in graph.consumers(tensor):
            if node.op == "_Retval":
                yield functions.result_of(node)
            elif functions.is_call(graph, node):
                functions.expand(graph, node)
                yield from (
                    Tensor(each.name) for each in functions.arguments(graph, node, position)
                )
            elif node.op not in ("_Arg", "ZerosLike", "TensorListElementShape", "TensorListLength"):
                yield from graph.outputs(node) or [Tensor(node.name)]

    if not enclosing_calls(put.name) or len(put.inputs) != 1:
        return []
    for tensor in walk([Tensor(put.name)], onward):
        node = graph[tensor]
        is_known = node.op == "OptionalGetValue" and _wrapper(graph, node)
        if not (is_known or node.op in _HOLDING or functions.is_call(graph, node)):
            return []
    return unwrappers


def _branch_alike(graph: Graph, one: Node, other: Node) -> bool:
    if one.op not in _BRANCHINGS or other.op not in _BRANCHINGS:
        return False
    return _in_forward_pass(graph, one.inputs[0]) == _in_forward_pass(graph, other.inputs[0])
