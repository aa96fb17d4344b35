"""Where a forward pass keeps a tensor for its gradient: a v1 loop's stack, a branch's optional."""

from __future__ import annotations

from tfra_compat.graph import functions
from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.graph.walk import walk

# By the op that takes a tensor out, the op that puts it in and the input by which that gets it.
_PUTS = {"StackPopV2": ("StackPushV2", 1), "OptionalGetValue": ("OptionalFromValue", 0)}
_PASSING = ("Enter", "Identity", "Switch")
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
    if take.op == "OptionalGetValue":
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
    result = graph.skip_identities(argument.inputs[0])
    forward, backward = graph[result], graph[enclosing_calls(argument.name)[0]]
    if not _branch_alike(graph, forward, backward):
        return None
    functions.expand(graph, forward)
    retval = functions.results(graph, forward, result.port)[_branch_of(argument)]
    put = graph[graph.skip_identities(retval.inputs[0])]
    return put if put.op == "OptionalFromValue" else None


def _unwrappers(graph: Graph, put: Node) -> list[Node]:
    """Empty unless they are all that can see what is in it."""
    forward = graph[(enclosing_calls(put.name) or [put.name])[0]]

    def onward(tensor: Tensor) -> list[Tensor]:
        found = []
        for node, position in graph.consumers(tensor):
            if node.op == "_Retval" and enclosing_calls(node.name)[0] == forward.name:
                found.append(functions.result_of(node))
            elif _branch_alike(graph, forward, node):
                functions.expand(graph, node)
                found.append(
                    Tensor(functions.arguments(graph, node, position)[_branch_of(put)].name)
                )
            elif node.op != "_Arg" and (node.op != "ZerosLike" or graph.users(node.name)):
                found.append(Tensor(node.name))
        return [] if graph[tensor].op == "OptionalGetValue" else found

    if forward.op not in _BRANCHINGS or len(put.inputs) != 1:
        return []
    unwrappers = []
    for node in map(graph.__getitem__, walk([Tensor(put.name)], onward)):
        if node.op == "OptionalGetValue":
            unwrappers.append(node)
        elif node.op not in ("Identity", "_Arg") and node.name not in (put.name, forward.name):
            return []
    return unwrappers


def _branch_alike(graph: Graph, one: Node, other: Node) -> bool:
    if one.op not in _BRANCHINGS or other.op not in _BRANCHINGS:
        return False
    return graph.skip_identities(one.inputs[0]) == graph.skip_identities(other.inputs[0])
