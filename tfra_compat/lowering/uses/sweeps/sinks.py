"""The ops in which arithmetic on a whole table ends: writes, sums and histograms."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping

from tfra_compat.graph.branches import Branches
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses.sweeps.terms import ONE, Parser, Term, compute, inputs_of, parts_of
from tfra_compat.lowering.uses.updates import RULES, column_uses

_DENSE_APPLY = re.compile(r"(?:Resource)?Apply(\w+)")
_INCREMENT = re.compile(r"Assign(Add|Sub)(VariableOp)?")
_REDUCTIONS = ("Mean", "Sum")


@dataclasses.dataclass(frozen=True, eq=False)
class Sink:
    node: Node
    # The partitions that it works on, by their weights.
    span: tuple[str, ...]
    terms: tuple[Term, ...]
    # The variables that it writes. Each gets the term at its place, unless there is a rule.
    targets: tuple[Tensor, ...] = ()
    # The optimizer whose rule takes the one term as its gradient.
    rule: str = ""
    # For a sum: what it is divided by, its rank, and the partial sums that it adds up.
    divisor: int = 1
    rank: int = 0
    partial_sums: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.node.name

    def leaves(self, op: str) -> list[Term]:
        return list(parts_of(self.terms, op))

    @functools.cached_property
    def nodes(self) -> set[str]:
        """The user's ops whose work it does."""
        return {each.node for each in parts_of(self.terms) if each.node} | {*self.partial_sums}


class Sinks:
    def __init__(self, context: Context, table: Table, uses: list[Use]) -> None:
        self._context, self._graph, self._table, self._uses = context, context.source, table, uses
        self.parser = Parser(context.aliases, table)

    def writes(self) -> Iterator[Sink]:
        for use in self._uses:
            if use.direct and use.position == 0:
                span = (self._table.weights_of(use.parts[0]).name,)
                sink = self._write(self._graph[use.node], span)
                if sink and all(self.parser.fits(each, span) for each in sink.terms):
                    yield sink

    def _write(self, node: Node, span: tuple[str, ...]) -> Sink | None:
        graph, parse = self._graph, functools.partial(self.parser.parse, reader=node)
        target = node.inputs[0]
        if node.op in ASSIGNS:
            # Without either it is an initial value, which a variable can get before it has one.
            value = parse(node.inputs[1])
            is_update = value and not value.is_uniform and self._has_shape(node.inputs[1], span)
            return Sink(node, span, (value,), (target,)) if value and is_update else None
        if increment := _INCREMENT.fullmatch(node.op):
            old, change = parse(target), parse(node.inputs[1])
            if not old or not change or not self._has_shape(node.inputs[1], span):
                return None
            return Sink(node, span, (compute(increment[1], old, change),), (target,))
        applies = _DENSE_APPLY.fullmatch(node.op)
        if not applies or not column_uses(self._context, self._table, node, self._uses):
            return None
        named, kind = graph.named_inputs(node), applies[1]
        given = named.get("grad") or named["delta"]
        gradient = parse(given)
        if not gradient or not self._has_shape(given, span):
            return None
        variables = {name: each for name, each in named.items() if self._is_column(each, given)}
        is_adam = kind in ("Adam", "AdamWithAmsgrad") and not node.attr("use_nesterov").b
        if kind in RULES or is_adam:
            return Sink(node, span, (gradient,), tuple(variables.values()), kind)
        terms = {name: term for name, each in named.items() if (term := parse(each))}
        new = _step(kind, terms, gradient) if len(terms) == len(named) else {}
        return (
            Sink(node, span, tuple(new.values()), tuple(map(named.__getitem__, new)))
            if new
            else None
        )

    def _is_column(self, tensor: Tensor, gradient: Tensor) -> bool:
        variable = self._context.aliases.variable_of(tensor)
        return tensor != gradient and variable in self._table.columns

    def _has_shape(self, tensor: Tensor, span: tuple[str, ...]) -> bool:
        shape = self._context.aliases.variables[span[0]].shape
        return bool(self.parser.shape(tensor).is_compatible_with(shape))

    def statistics(self, writes: Iterable[Sink]) -> Iterator[Sink]:
        """The sums and histograms of what is computed from the table, or from its gradients."""
        graph = self._graph
        spans = {each.tensor: sink.span for sink in writes for each in sink.leaves("scattered")}
        readers = [use.node for use in self._uses if not use.direct and self._table.holds(use)]
        starts = [*readers, *(user.name for each in spans for user, _ in graph.consumers(each))]

        def onward(name: str) -> Iterator[str]:
            node = graph[name]
            if node.op == "IdentityN" or not self._is_one_value(node):
                for user, position in graph.consumers(name):
                    if node.op in _REDUCTIONS or self.parser.parse(user.inputs[position], user):
                        yield user.name

        def is_on_the_way(name: str) -> bool:
            return graph[name].op in _REDUCTIONS or bool(inputs_of(graph[name], 0))

        for name in sorted(walk(starts, lambda name: onward(name) if is_on_the_way(name) else ())):
            if sink := self.statistic(graph[name], spans):
                yield sink

    def _is_one_value(self, node: Node) -> bool:
        return bool(self.parser.shape(Tensor(node.name)).num_elements() == 1)

    def statistic(self, node: Node, spans: Mapping[Tensor, tuple[str, ...]]) -> Sink | None:
        is_histogram = node.op == "HistogramSummary"
        is_sum = node.op in (*_REDUCTIONS, "EuclideanNorm", "L2Loss") and self._is_one_value(node)
        if not is_histogram and not is_sum:
            return None
        chain = [node]
        while chain[-1].op in _REDUCTIONS and self._graph[chain[-1].inputs[0]].op in _REDUCTIONS:
            chain.append(self._graph[chain[-1].inputs[0]])
        term = self.parser.parse(chain[-1].inputs[is_histogram], chain[-1])
        scattered = [each.tensor for each in parts_of([term], "scattered")] if term else []
        if not term or (is_histogram and not scattered):
            return None
        if not term.span and self._is_nested(node):
            return None
        span = term.span or next((spans[each] for each in scattered if each in spans), ())
        divisor = math.prod(map(self._divisor, chain))
        if not span or not self.parser.fits(term, span) or not 0 < divisor < 2**63:
            return None
        if node.op in ("EuclideanNorm", "L2Loss"):
            term = term * term
        partial_sums = tuple(each.name for each in chain[1:])
        rank = self.parser.shape(Tensor(node.name)).rank or 0
        return Sink(node, span, (term,), divisor=divisor, rank=rank, partial_sums=partial_sums)

    def _is_nested(self, node: Node) -> bool:
        """In a loop or a function, only a load brings a handle to the table."""
        around = Branches(self._graph).around(node.inputs[0])
        return is_in_body(node.name) or any(outcome == -1 for _, outcome in around)

    def _divisor(self, node: Node) -> int:
        """0 if it is not known."""
        if node.op != "Mean":
            return 2 if node.op == "L2Loss" else 1
        before, after = (self.parser.shape(each) for each in (node.inputs[0], Tensor(node.name)))
        return int((before.num_elements() or 0) // (after.num_elements() or math.inf))


def _step(kind: str, given: Mapping[str, Term], g: Term) -> dict[str, Term]:
    """The new values under an optimizer op that has no rule, by the names of its arguments."""
    w = given["var"]
    if kind == "GradientDescent":
        return {"var": w - g * given["alpha"]}
    if kind in ("Adam", "AdaMax"):
        beta1, beta2, epsilon = given["beta1"], given["beta2"], given["epsilon"]
        m, v = given["m"] + (g - given["m"]) * (ONE - beta1), given["v"]
        rate = given["lr"] / (ONE - given["beta1_power"])
        if kind == "AdaMax":
            v = compute("Maximum", beta2 * v, compute("Abs", g))
            return {"var": w - rate * (m / (v + epsilon)), "m": m, "v": v}
        # With Nesterov's momentum.
        v = v + (g * g - v) * (ONE - beta2)
        rate = rate * compute("Sqrt", ONE - given["beta2_power"])
        step = (g * (ONE - beta1) + beta1 * m) * rate / (compute("Sqrt", v) + epsilon)
        return {"var": w - step, "m": m, "v": v}
    if kind in ("AddSign", "PowerSign"):
        m = given["m"] * given["beta"] + g * (ONE - given["beta"])
        agreement = given["sign_decay"] * (compute("Sign", g) * compute("Sign", m))
        if kind == "AddSign":
            scale = given["alpha"] + agreement
        else:
            scale = compute("Exp", given["logbase"] * agreement)
        return {"var": w - given["lr"] * scale * g, "m": m}
    return {}
