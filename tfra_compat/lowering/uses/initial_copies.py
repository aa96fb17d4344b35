"""Finds the slots that start as a copy of their table, as a moving average does.

TensorFlow writes that as `cond(is_initialized(x), x.read_value, x.initial_value)`, and for a ref
variable nests two of those.
"""

from __future__ import annotations

from typing import NamedTuple

from tfra_compat.graph import families, functions
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table

_CHECKS = ("IsVariableInitialized", "VarIsInitializedOp")
_SWITCHES = ("RefSwitch", "Switch")
_HANDING_ON = ("Identity", "ReadVariableOp", *_SWITCHES)


class Copies(NamedTuple):
    """Of one variable."""

    source: str
    # The conditionals, which nothing else needs.
    nodes: set[str]
    # Each assignment, with the value that it takes while the source has none.
    assigns: list[Node]


def find(context: Context, table: Table, source: str) -> Copies | None:
    graph, aliases = context.source, context.aliases
    checks = [e.node for e in aliases.variables[source].uses if graph[e.node].op in _CHECKS]
    conditions = graph.descendants(checks, stop=lambda node: node.op not in ("Identity", *_CHECKS))
    guards = [
        node.name
        for node in map(graph.__getitem__, conditions)
        if node.op in (*families.CONDITIONALS, *_SWITCHES)
        and graph.skip_identities(node.inputs[node.op in _SWITCHES]).node in checks
    ]

    def is_an_end(node: Node) -> bool:
        return node.name not in guards and node.op not in ("Merge", *_HANDING_ON)

    reached = list(map(graph.__getitem__, sorted(graph.descendants(guards, stop=is_an_end))))
    nodes = {node.name for node in reached if not is_an_end(node)}
    assigns = []
    for node in filter(is_an_end, reached):
        target = node.inputs[0].node
        if node.op not in families.ASSIGNS or target == source or target not in table.columns:
            return None
        present, absent = (_chosen(context, node.inputs[1], nodes, each) for each in (True, False))
        if not present or not absent or aliases.variable_of(present) != source:
            return None
        if table.weights_of(target) is not table.weights_of(source) or absent in aliases.of:
            return None
        assigns.append(node.with_input(1, absent))
    calls = (graph[name] for name in guards if graph[name].op in families.CONDITIONALS)
    is_plain = all(_argument(context, call, 0, branch) for call in calls for branch in (0, 1))
    is_awaited = any(
        user.name not in nodes and name in user.controls
        for name in nodes
        for user in graph.users(name)
    )
    return Copies(source, nodes, assigns) if nodes and is_plain and not is_awaited else None


def _chosen(context: Context, tensor: Tensor, nodes: set[str], is_there: bool) -> Tensor | None:
    """What the conditionals give, if the source has a value or if it has none."""
    graph, node = context.source, context.source[tensor]
    if node.name not in nodes:
        return tensor
    if node.op in families.CONDITIONALS:
        given = _argument(context, node, tensor.port, branch=int(not is_there))
        return given and _chosen(context, given, nodes, is_there)
    if node.op in _SWITCHES:
        is_ours = graph[graph.skip_identities(node.inputs[1])].op in _CHECKS
        if not is_ours or tensor.port != is_there:
            return None
    found = (
        _chosen(context, each, nodes, is_there) for each in node.inputs[: 1 + (node.op == "Merge")]
    )
    return next(filter(None, found), None)


def _argument(context: Context, call: Node, port: int, branch: int) -> Tensor | None:
    """The input that a branch returns, if it does nothing else."""
    function = functions.callees(context.source, call)[branch]
    nodes, signature = {each.name: each for each in function.node_def}, function.signature
    if len(signature.output_arg) != 1 or any(each.op not in _HANDING_ON for each in nodes.values()):
        return None

    def earlier(name: str) -> list[str]:
        return [nodes[name].input[0].partition(":")[0]] if name in nodes else []

    *_, first = walk([function.ret[signature.output_arg[port].name].partition(":")[0]], earlier)
    return call.inputs[1 + [each.name for each in signature.input_arg].index(first)]


def retire(context: Context, table: Table, copies: Copies) -> None:
    """What waited for the conditionals must not wait for one of their branches."""
    names = sorted(copies.nodes)
    edges = (edge for name in names for edge in edges_of(context.source[name]))
    # To wait for a warm start would be to run it, and so to reset the table.
    outside = [
        edge
        for edge in edges
        if edge.node not in copies.nodes and context.source[edge].op != "RestoreV2"
    ]
    for name in names:
        context.graph.skip(name, outside)
    context.graph.order.cut.update(names)
    context.graph.retire(names, f"the swapped table '{table.name}' is copied row by row")


def then_copy(context: Context, assign: Node, source: str) -> None:
    """Follows the lowered assignment by a copy of the source, if that has a value by then."""
    graph, done = context.graph, context.graph[context.effect_name(assign)]
    first = graph.put(
        done.renamed(derived_name(assign.name, "initial")), context.source[assign.name]
    ).node
    is_there = graph.add(assign, "has_source", "TfraCompatIsInitialized", context.root(source))
    graph.wait_for(is_there.node, [first])
    skipped = graph.add(assign, "switch", "Switch", is_there, is_there)
    taken = graph.add(assign, "taken", "Identity", Tensor(skipped.node, 1))
    columns = [context.root(source), context.handle(assign.inputs[0])]
    attrs = {"program": ["load 0", "store 1 0"], "dtype": context.tables[source].dtype}
    copy = graph.add(assign, "copy", "TfraCompatSweep", columns, [], [], [], **attrs).node
    graph.wait_for(copy, [taken.node])
    copied = graph.add(assign, "copied", "Identity", taken)
    graph.wait_for(copied.node, [copy])
    either = graph.add(assign, "either", "Merge", [copied, skipped])
    graph.put(Node(done.name, "NoOp", (), (either.node, first), done.device, {}))
