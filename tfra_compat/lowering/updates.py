"""Lowers scatter ops and sparse optimizer ops to updates in place."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tfra_compat.lowering import constants
from tfra_compat.lowering.aliases import Use
from tfra_compat.lowering.columns import Columns, Rewrite
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.nodes import RESOURCE, Node, Tensor
from tfra_compat.lowering.patterns import ASSIGNS, match, only_feeds
from tfra_compat.lowering.tables import Table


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


def plan(columns: Columns, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    graph = columns.source
    for use in uses:
        node = graph[use.node]
        if not use.direct or use.position != 0:
            continue
        applies = _SPARSE_APPLY.fullmatch(node.op)
        if scatter := _SCATTER.fullmatch(node.op):
            yield Rewrite([use], functools.partial(_lower_scatter, columns, node, scatter))
        elif applies and applies[1] in RULES:
            if claimed := column_uses(columns, table, node, uses):
                named = graph.named_inputs(node)
                arguments = (node, RULES[applies[1]], named["indices"], named["grad"])
                yield Rewrite(claimed, functools.partial(lower_rule, columns, *arguments))
        elif node.op in ASSIGNS and (scaled := match_scaling(columns, node)):
            product, _ = scaled
            claimed = [use, *(each for each in uses if each.node == product.name)]
            lower = functools.partial(_lower_scaling, columns, table, node, *scaled)
            yield Rewrite(claimed, lower, reads_at=node.name)


def column_uses(columns: Columns, table: Table, node: Node, uses: list[Use]) -> list[Use]:
    """The uses by an optimizer op, if all its variables are columns of one shard."""
    claimed = [use for use in uses if use.node == node.name and use.direct]
    ports = columns.source.input_ports(node)
    variables = sum(port.arg.is_ref or port.dtype == RESOURCE for port in ports)
    shards = {table.columns[use.parts[0]] for use in claimed}
    return claimed if len(claimed) == variables and len(shards) == 1 else []


def _lower_scatter(columns: Columns, node: Node, scatter: re.Match[str]) -> None:
    variable, ids, operands = node.inputs
    rule = "assign" if scatter[2] == "Update" else scatter[2].lower()
    inputs = ([columns.handle(variable)], ids, operands, ())
    columns.replace_effect(node, "TfraCompatUpdate", *inputs, rule=rule, nd=bool(scatter[1]))


def lower_rule(columns: Columns, node: Node, rule: Rule, ids: Tensor, gradient: Tensor) -> str:
    named = columns.source.named_inputs(node)
    handles = [columns.handle(named[name]) for name in ["var", *rule.slots.split()]]
    if rule is _FTRL and "l2_shrinkage" not in named:
        dtype = node.attr("T").type
        named["l2_shrinkage"] = columns.graph.add_constant(node, "zero", 0, dtype, handles[0])
    scalars = [named[name] for name in rule.scalars.split()]
    flag = bool(rule.flag and node.attr(rule.flag).b)
    inputs = (handles, ids, gradient, scalars)
    return columns.replace_effect(node, "TfraCompatUpdate", *inputs, rule=rule.name, flag=flag)


def match_scaling(columns: Columns, assign: Node) -> tuple[Node, Tensor] | None:
    """The product and the factor of `assign(x, x * factor)`, by which optimizers decay a slot."""
    graph, aliases = columns.source, columns.aliases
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
    columns: Columns, table: Table, assign: Node, product: Node, factor: Tensor
) -> None:
    columns.graph.retire([product.name], f"the swapped table '{table.name}' is scaled in place")
    columns.replace_effect(assign, "TfraCompatScale", columns.handle(assign.inputs[0]), factor)
