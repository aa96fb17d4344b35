"""Lowers Adam's sparse step, which TensorFlow writes as ops on the whole table, to one update.

m <- m * beta1;  m[ids] += g * (1 - beta1)
v <- v * beta2;  v[ids] += g * g * (1 - beta2)
vhat <- max(vhat, v)                              (AMSGrad, which then divides by vhat)
weights -= rate * m / (sqrt(v) + epsilon)
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from tfra_compat.graph import families
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.patterns import Match, Pattern, extend_match, match, only_feeds
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses.updates import match_scaling

_STEP = ("RealDiv", ("Mul", "rate", "m"), ("Add|AddV2", ("Sqrt", "divisor"), "epsilon"))
_SCALARS = ("rate", "m_decay", "v_decay", "m_share", "v_share", "epsilon")


def rule_name(table: Table, amsgrad: bool) -> str:
    return ("lazy_" if table.options.lazy_adam else "") + ("amsgrad" if amsgrad else "adam")


def scalars_of_dense_op(
    graph: Graph, apply: Node, frame: Tensor, merged: Container[str] = ()
) -> list[Tensor]:
    """The scalars of the sparse step that does what ApplyAdam would."""
    named = graph.named_inputs(apply)
    one = graph.add_constant(apply, "one", 1, apply.attr("T").type, frame)
    # Powers of beta in ref variables are read when the op would have read them.
    graph.put(graph[one], apply, merged=merged)

    def complement(name: str) -> Tensor:
        return graph.add(apply, f"one_minus_{name}", "Sub", one, named[name])

    root = graph.add(apply, "root", "Sqrt", complement("beta2_power"))
    product = graph.add(apply, "product", "Mul", named["lr"], root)
    rate = graph.add(apply, "rate", "RealDiv", product, complement("beta1_power"))
    betas = ("beta1", "beta2")
    return [rate, *(named[name] for name in betas), *map(complement, betas), named["epsilon"]]


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    for use in uses:
        node = context.source[use.node]
        if use.direct and node.op in ("AssignSub", "AssignSubVariableOp"):
            step = _Step(context, table, node)
            if step.matches():
                inside = {node.name, *step.found.nodes, *(each.name for each in step.effects)}
                claimed = [each for each in uses if each.node in inside]
                yield Rewrite(claimed, step.lower, reads_at=node.name)


class _Step:
    def __init__(self, context: Context, table: Table, last: Node) -> None:
        self.context, self.table, self.last = context, table, last
        self.source = context.source
        self.found = Match()
        self.effects: list[Node] = []
        self.variables = {"weights": last.inputs[0]}

    def matches(self) -> bool:
        graph, found = self.source, self.found
        if not extend_match(graph, self.last.inputs[1], _STEP, found):
            return False
        second_moment = self._match_maximum() or found["divisor"]
        if not (
            self._match_moment("m", found["m"], ("Mul", "g", "m_share"))
            and self._match_moment("v", second_moment, ("Mul", ("Mul", "g", "g"), "v_share"))
        ):
            return False
        names = [self.context.aliases.variable_of(each) for each in self.variables.values()]
        shards = {self.table.columns.get(name or "") for name in names}
        ids = graph.skip_identities(found["ids"])
        return (
            len(set(names)) == len(names)
            and len(shards) == 1
            # With repeated ids, the squares of their gradients would be summed.
            and (graph[ids].op, ids.port) == ("Unique", 0)
            and all(graph.may_be_scalar(found[name]) for name in _SCALARS)
            and only_feeds(graph, found.nodes, self.last.name, *(e.name for e in self.effects))
            and self._is_uninterrupted()
        )

    def _parts(self) -> set[str]:
        return {*self.found.nodes, *(each.name for each in self.effects)}

    def _is_uninterrupted(self) -> bool:
        """Whether no other op has to run after one part of the step and before another."""
        graph, parts = self.source, self._parts()
        starts = (each.name for each in self.effects)
        later = graph.descendants(starts, True, families.ends_a_round)
        later = {name for name in later if not families.ends_a_round(graph[name])}

        def earlier(name: str) -> list[str]:
            return [edge.node for edge in edges_of(graph[name]) if edge.node in later]

        between = set(walk([self.last.name], earlier)) - parts - {self.last.name}
        variable_of = self.context.aliases.variable_of
        return all(variable_of(Tensor(name)) in self.table.columns for name in between)

    def _writer(self, value: Tensor, ops: frozenset[str] | tuple[str, ...]) -> Node | None:
        """The op that `value` is the result of: itself for a ref, or what a read waits for."""
        variable = self.context.aliases.variable_of(value)
        node = self.source[value]
        return self._among([node.name, *node.controls], variable, ops) if variable else None

    def _among(
        self, names: list[str], variable: str | None, ops: frozenset[str] | tuple[str, ...]
    ) -> Node | None:
        nodes = (self.source[name] for name in names if self.source[name].op in ops)
        variable_of = self.context.aliases.variable_of
        return next((node for node in nodes if variable_of(node.inputs[0]) == variable), None)

    def _match_maximum(self) -> Tensor | None:
        assign = self._writer(self.found["divisor"], ASSIGNS)
        found = assign and match(self.source, assign.inputs[1], ("Maximum", "vhat", "v"))
        variable_of = self.context.aliases.variable_of
        if not assign or not found or variable_of(found["vhat"]) != variable_of(assign.inputs[0]):
            return None
        self.found.nodes += found.nodes
        self.effects.append(assign)
        self.variables["vhat"] = assign.inputs[0]
        return found["v"]

    def _match_moment(self, name: str, value: Tensor, addend: Pattern) -> bool:
        scatter = self._writer(value, ("ScatterAdd", "ResourceScatterAdd"))
        variable = self.context.aliases.variable_of(value)
        decay = scatter and self._among(list(scatter.controls), variable, ASSIGNS)
        scaled = decay and match_scaling(self.context, decay)
        if not scatter or not decay or not scaled:
            return False
        product, self.found.tensors[f"{name}_decay"] = scaled
        self.found.nodes.append(product.name)
        self.effects += [decay, scatter]
        self.variables[name] = decay.inputs[0]
        return all(
            extend_match(self.source, *pair, self.found)
            for pair in zip(scatter.inputs[1:], ("ids", addend))
        )

    def lower(self) -> None:
        context, found = self.context, self.found
        order = [name for name in ("weights", "m", "v", "vhat") if name in self.variables]
        columns = [self.variables[name] for name in order]
        rule = rule_name(self.table, "vhat" in order)
        context.graph.retire(found.nodes, f"Adam updates the table '{self.table.name}' in one op")
        inputs = (found["ids"], found["g"], [found[name] for name in _SCALARS])
        update = context.update(self.last, rule, columns, *inputs, merged=self._parts())
        for effect in self.effects:
            done = effect._replace(controls=(update,))
            context.replace_effect(done, "NoOp", merged=self._parts())
