"""Takes nodes out of a graph. A call and its bodies stay or go together."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable

from tfra_compat.graph import functions
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.walk import walk

_SOURCES = ("Placeholder", "PlaceholderWithDefault", "TfraCompatFind", "VarHandleOp", "VariableV2")


def outermost(name: str) -> str:
    """The node, or the call of the graph itself that it is nested in."""
    return name.partition("|")[0]


def ancestors(graph: Graph, names: Iterable[str], fed: Container[Tensor] = ()) -> set[str]:
    """`names`, and all that must run for them when the tensors in `fed` are given."""

    def needs(name: str) -> list[str]:
        node = graph[name]
        return [*(each.node for each in node.inputs if each not in fed), *node.controls]

    return set(walk(names, needs))


def dependents(graph: Graph, names: Iterable[str]) -> set[str]:
    """The nodes outside any body that cannot run without these."""

    def users(name: str) -> list[str]:
        return [each.name for each in graph.users(name) if not is_in_body(each.name)]

    return set(walk(map(outermost, names), users))


def remove(graph: Graph, names: Collection[str], keep: Container[str]) -> None:
    """Also removes the constant expressions that only these nodes used, such as initial values."""
    of_model = dependents(graph, (node.name for node in graph.of_type(*_SOURCES)))
    pending = ancestors(graph, names) - of_model
    graph.remove([name for name in graph.nodes if outermost(name) in names])
    while unused := [
        name
        for name in pending
        if name in graph.nodes and name not in keep and not graph.users(name)
    ]:
        graph.remove(unused)
        pending.difference_update(unused)


def forget_dead_bodies(graph: Graph) -> None:
    """Lowering leaves behind the nodes that it found a function no longer to need."""
    bodies: dict[str, set[str]] = {}
    dead: set[str] = set()
    for name in sorted(graph.nodes, key=lambda name: name.count("|")):
        if not is_in_body(name):
            continue
        call, branch, local = name.rsplit("|", 2)
        if call not in dead and (body := f"{call}|{branch}") not in bodies:
            function = functions.callees(graph, graph[call])[int(branch)]
            bodies[body] = {each.name for each in function.node_def}
        is_port = graph[name].op == "_Arg" or local.startswith("#")
        if call in dead or not (is_port or local in bodies[f"{call}|{branch}"]):
            dead.add(name)
    graph.remove(dead)
