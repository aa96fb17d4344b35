"""Lowers a dense optimizer step to a sparse one, where the gradient is only a few scattered rows.

SGD and Adagrad leave a row whose gradient is zero as it is, and a table's Adam moves such rows by
itself. So these steps need not visit all rows, as `sweeps` would, and any storage can take them.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from tfra_compat.graph import bundles
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses import adam
from tfra_compat.lowering.uses.updates import RULES, column_uses, lower_rule

_EXACT = re.compile(r"(Resource)?Apply(GradientDescent|Adagrad|AdagradV2|Adam|AdamWithAmsgrad)")


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    graph = context.source
    for use in uses:
        node = graph[use.node]
        if use.direct and use.position == 0 and _EXACT.fullmatch(node.op) and has_rule(node):
            claimed = column_uses(context, table, node, uses)
            terms = _terms(graph, gradient_of(graph, node), node.name)
            if claimed and terms:
                yield Rewrite(claimed, functools.partial(_lower, context, table, node, terms))


def has_rule(update: Node) -> bool:
    return not (update.op.endswith("Adam") and update.attr("use_nesterov").b)


def gradient_of(graph: Graph, update: Node) -> Tensor:
    named = graph.named_inputs(update)
    return named.get("grad") or named["delta"]


def _terms(graph: Graph, tensor: Tensor, reader: str) -> list[Tensor]:
    """The scattered gradients that it sums, and the sums. Empty if others need any of them."""
    node = graph[tensor]
    others = [user for user, _ in graph.consumers(tensor) if user.name != reader]
    # Keras's custom gradient leaves an Identity that nothing reads.
    if any(each.op != "Identity" or graph.users(each.name) for each in others):
        return []
    if node.op == "UnsortedSegmentSum":
        return [tensor] if graph.shape(node.inputs[1]).rank == 1 else []
    if node.op not in ("AddN", "Identity", "IdentityN"):
        return []
    inputs = node.inputs[tensor.port :][:1] if node.op == "IdentityN" else node.inputs
    found = [_terms(graph, each, node.name) for each in inputs]
    return [*(term for each in found for term in each), tensor] if all(found) else []


def _lower(context: Context, table: Table, update: Node, terms: list[Tensor]) -> None:
    graph, nodes = context.graph, [context.source[each] for each in terms]
    scattered = [each for each in nodes if each.op == "UnsortedSegmentSum"]
    add = functools.partial(graph.add, update)
    ids, rows = scattered[0].inputs[1], scattered[0].inputs[0]
    frame = scattered[0].inputs[2]
    if len(scattered) > 1:
        wide = [
            add(f"ids_{number}", "Cast", each.inputs[1], DstT=INT64)
            for number, each in enumerate(scattered)
        ]
        ids = context.join(update, "ids", wide, frame)
        rows = context.join(update, "rows", [each.inputs[0] for each in scattered], frame)
    reason = f"the swapped table '{table.name}' takes its gradient as ids and rows"
    graph.retire(dict.fromkeys(each.name for each in nodes if each.op != "IdentityN"), reason)
    for tensor, node in zip(terms, nodes):
        if node.op == "IdentityN":
            bundles.take_out(graph, tensor, scattered[0].inputs[0])
            graph.unfeedable[tensor] = reason
    lowered = lower_update(context, table, update, ids, rows)
    graph.put(graph[lowered].with_attrs(sum_duplicates=True))


def lower_update(context: Context, table: Table, update: Node, ids: Tensor, rows: Tensor) -> str:
    """Applies a dense optimizer op's rule to some rows."""
    named, kind = context.source.named_inputs(update), update.op.rpartition("Apply")[2]
    if kind in RULES:
        return lower_rule(context, update, RULES[kind], ids, rows)
    columns = [named[key] for key in ("var", "m", "v", "vhat") if key in named]
    graph = context.graph
    if kind == "GradientDescent":
        # A rate in a ref variable is read when the update would have read it.
        rows = graph.put(graph[graph.add(update, "step", "Mul", rows, named["alpha"])], update)
        rule, scalars = "sub", []
    else:
        rule = adam.rule_name(table, "vhat" in named)
        scalars = adam.scalars_of_dense_op(graph, update, context.handle(columns[0]))
    return context.update(update, rule, columns, ids, rows, scalars)
