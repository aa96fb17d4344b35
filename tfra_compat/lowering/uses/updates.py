"""Lowers scatter ops and sparse optimizer ops to updates in place."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tfra_compat.graph import constants
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import RESOURCE, Node, Tensor
from tfra_compat.graph.patterns import match, only_feeds
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table


class Rule(NamedTuple):
    """A rule of kernels/table/rules.h, and which arguments of TensorFlow's op it takes."""

    name: str
    slots: str
    scalars: str
    flag: str | None = None


_FTRL = Rule("ftrl", "accum linear", "lr l1 l2 l2_shrinkage lr_power", "multiply_linear_by_lr")
# By the name of TensorFlow's op, less "Resource", "Sparse" and "Apply".
RULES = {
    "Adadelta": Rule("adadelta", "accum accum_update", "lr rho epsilon"),
    "Adagrad": Rule("adagrad", "accum", "lr", "update_slots"),
    "AdagradDA": Rule(
        "adagrad_da", "gradient_accumulator gradient_squared_accumulator", "lr l1 l2 global_step"
    ),
    "AdagradV2": Rule("adagrad_v2", "accum", "lr epsilon", "update_slots"),
    "CenteredRMSProp": Rule("centered_rms_prop", "mg ms mom", "lr rho momentum epsilon"),
    "Ftrl": _FTRL,
    "FtrlV2": _FTRL,
    "KerasMomentum": Rule("keras_momentum", "accum", "lr momentum", "use_nesterov"),
    "Momentum": Rule("momentum", "accum", "lr momentum", "use_nesterov"),
    "ProximalAdagrad": Rule("proximal_adagrad", "accum", "lr l1 l2"),
    "ProximalGradientDescent": Rule("proximal_sgd", "", "alpha l1 l2"),
    "RMSProp": Rule("rms_prop", "ms mom", "lr rho momentum epsilon"),
}
_SPARSE_APPLY = re.compile(r"(?:Resource)?SparseApply(\w+)")
_SCATTER = re.compile(r"(?:Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)")


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    graph = context.source
    for use in uses:
        node = graph[use.node]
        if not use.direct or use.position != 0:
            continue
        applies = _SPARSE_APPLY.fullmatch(node.op)
        if scatter := _SCATTER.fullmatch(node.op):
            yield Rewrite([use], functools.partial(_lower_scatter, context, node, scatter))
        elif applies and applies[1] in RULES:
            if claimed := column_uses(context, table, node, uses):
                named = graph.named_inputs(node)
                arguments = (node, RULES[applies[1]], named["indices"], named["grad"])
                yield Rewrite(claimed, functools.partial(lower_rule, context, *arguments))
        elif node.op in ASSIGNS and (scaled := match_scaling(context, node)):
            product, _ = scaled
            claimed = [use, *(each for each in uses if each.node == product.name)]
            lower = functools.partial(_lower_scaling, context, table, node, *scaled)
            yield Rewrite(claimed, lower, reads_at=node.name)


def column_uses(context: Context, table: Table, node: Node, uses: list[Use]) -> list[Use]:
    """The uses by an optimizer op, if all its variables are columns of one shard."""
    claimed = [use for use in uses if use.node == node.name and use.direct]
    ports = context.source.input_ports(node)
    variables = sum(port.arg.is_ref or port.dtype == RESOURCE for port in ports)
    shards = {table.columns[use.parts[0]] for use in claimed}
    return claimed if len(claimed) == variables and len(shards) == 1 else []


def _lower_scatter(context: Context, node: Node, scatter: re.Match[str]) -> None:
    variable, ids, operands = node.inputs
    rule = "assign" if scatter[2] == "Update" else scatter[2].lower()
    context.update(node, rule, [variable], ids, operands, (), nd=bool(scatter[1]))


def lower_rule(context: Context, node: Node, rule: Rule, ids: Tensor, gradient: Tensor) -> str:
    named = context.source.named_inputs(node)
    columns = [named[name] for name in ["var", *rule.slots.split()]]
    if rule is _FTRL and "l2_shrinkage" not in named:
        dtype, frame = node.attr("T").type, context.handle(columns[0])
        named["l2_shrinkage"] = context.graph.add_constant(node, "zero", 0, dtype, frame)
    scalars = [named[name] for name in rule.scalars.split()]
    flag = bool(rule.flag and node.attr(rule.flag).b)
    return context.update(node, rule.name, columns, ids, gradient, scalars, flag=flag)


def match_scaling(context: Context, assign: Node) -> tuple[Node, Tensor] | None:
    """The product and the factor of `assign(x, x * factor)`, by which optimizers decay a slot."""
    graph, aliases = context.source, context.aliases
    variable = aliases.variable_of(assign.inputs[0])
    for pattern in (("Mul", "value", "factor"), ("Mul", "factor", "value")):
        found = match(graph, assign.inputs[1], pattern)
        if (
            found
            and aliases.variable_of(found["value"]) == variable
            and _may_be_decay(graph, found["factor"])
            and only_feeds(graph, found.nodes, assign.name)
        ):
            return graph[assign.inputs[1]], found["factor"]
    return None


def _may_be_decay(graph: Graph, factor: Tensor) -> bool:
    value = constants.value_of(graph, factor)
    return graph.may_be_scalar(factor) and (value is None or bool(0 <= value < math.inf))


def _lower_scaling(
    context: Context, table: Table, assign: Node, product: Node, factor: Tensor
) -> None:
    context.graph.retire([product.name], f"the swapped table '{table.name}' is scaled in place")
    context.replace_effect(assign, "TfraCompatScale", context.handle(assign.inputs[0]), factor)
