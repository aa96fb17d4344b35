"""Serves what still reads a swapped table's whole value, or waits for it, after the rewrites."""

from __future__ import annotations

from typing import Any

from tfra_compat.graph import families, functions
from tfra_compat.graph.graph import derived_name, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.order import CONTROL
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.aliases import Kind


def read_declared_rows(context: Context) -> None:
    """Gives each value the declared rows. They are read only if something still needs them."""
    values = context.values()
    for tensor in values:
        node, alias = context.source[tensor], context.aliases.of[tensor]
        if node.op in ("RefEnter", "RefSwitch"):
            context.graph.put(context.graph[tensor]._replace(op=node.op.removeprefix("Ref")))
        elif node.op == "ReadVariableOp" or (
            _is_live(context, tensor) and (alias.kind is Kind.REF or node.op == "Identity")
        ):
            _read_whole(context, node._replace(controls=()), tensor)
    for tensor in (each for each in values if _is_live(context, each)):
        device = context.device(context.aliases.of[tensor].parts[0])
        for user, position in context.graph.consumers(tensor):
            if families.is_entrance(user):
                continue
            name = derived_name(user.name, f"whole_{position}")
            stock = context.source.nodes.get(user.name, user)
            # Of a Merge's inputs, only one ever arrives.
            inputs = () if user.op.endswith("Merge") else stock.inputs
            read = Node(name, "", inputs, _preconditions(context, user), device, {})
            whole = _read_whole(context, read, tensor)
            context.graph.rewire(user.name, position, whole)
            if functions.is_call(context.graph, user):
                context.arguments.add(whole)
                context.graph.skip(name, [tensor, *(Tensor(e, CONTROL) for e in user.controls)])


def _preconditions(context: Context, node: Node) -> tuple[str, ...]:
    """A ref is read when the node's other inputs are ready."""
    others = [
        each
        for each in node.inputs
        if each not in context.aliases.of and each.node in context.source.nodes
    ]
    if not others or node.op.endswith("Merge"):
        return node.controls
    # Through a data edge, because a control edge would run the op behind a fed tensor.
    return (*node.controls, context.graph.add(node, "inputs", "IdentityN", others).node)


def _is_live(context: Context, value: Tensor) -> bool:
    """The value of a ref is no snapshot: an op sees the rows as they are when it runs."""
    alias = context.aliases.of[value]
    return len(alias.parts) == 1 and not alias.reads and not is_in_body(value.node)


def _read_whole(context: Context, node: Node, alias: Tensor) -> Tensor:
    table = context.tables[context.aliases.of[alias].parts[0]]
    attrs: dict[str, Any] = {"dtype": table.dtype, "row_shape": table.row_shape}
    return context.graph.replace(node, "TfraCompatReadDeclaredRows", context.handle(alias), **attrs)


def wait_for_handles(context: Context) -> None:
    """Makes control edges wait for the handle behind a value, instead of reading it."""
    graph, values = context.graph, context.values()
    # Each handle made here may itself wait for another value.
    while awaited := [tensor for tensor in values if _is_awaited(context, tensor)]:
        for tensor in awaited:
            node = context.source[tensor]
            ready = [
                graph.add(node, f"ready_{number}", "Identity", handle, device="").node
                for number, handle in enumerate(context.handles(tensor))
            ]
            graph.move_control_edges(node.name, ready)


def _is_awaited(context: Context, tensor: Tensor) -> bool:
    waiting = (user for user in context.graph.users(tensor.node) if tensor.node in user.controls)
    return any(waiting) and not functions.is_loop(context.source[tensor])


def close_functions(context: Context) -> None:
    """Turns the bodies that were edited back into functions. Later passes cannot edit a body."""
    functions.collapse(context.graph, {*context.values(), *context.arguments})
