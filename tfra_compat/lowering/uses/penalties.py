"""Applies a whole-table L1 or L2 penalty to the rows of the batch: regularize="touched".

A penalty makes TensorFlow compute a dense gradient. That expression is cloned for the rows that the
lookups touched, and the update becomes sparse. The penalty itself covers those rows only in a run
that trains. In any other it covers the table, so that an evaluation can compare models.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.graph import families
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.graph import Graph, RunFeed, derived_name
from tfra_compat.graph.nodes import BOOL, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table, is_lookup
from tfra_compat.lowering.uses import densified
from tfra_compat.lowering.uses.row_wise import RowWise
from tfra_compat.lowering.uses.sweeps import programs
from tfra_compat.lowering.uses.sweeps.sinks import Sinks
from tfra_compat.lowering.uses.updates import RULES, column_uses

_DENSE_APPLY = re.compile(
    rf"(?:Resource)?Apply({'|'.join(RULES)}|Adam|AdamWithAmsgrad|GradientDescent)"
)


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    graph = context.source
    readers = [graph[use.node] for use in uses if not use.direct and table.holds(use)]
    penalties = {each.name: each for reader in readers for each in _penalties(graph, reader)}
    if penalties and table.options.regularize == "touched":
        penalised = _Penalised(context, table, uses, list(penalties.values()))
        # Where nothing trains by it, `sweeps` gives the whole penalty.
        if penalised.updates:
            yield Rewrite(penalised.claimed, penalised.lower)


def _penalties(graph: Graph, reader: Node) -> Iterator[Node]:
    if reader.op == "L2Loss":
        yield reader
    elif reader.op in ("Abs", "Pow", "Square") or (
        reader.op == "Mul" and reader.inputs[0] == reader.inputs[1]
    ):
        for user, position in graph.consumers(reader.name):
            if user.op == "Sum" and position == 0 and graph.has_one_element(Tensor(user.name)):
                yield user


def _role(names: Iterable[str]) -> str:
    return "rows_" + hashlib.sha256(repr(list(names)).encode()).hexdigest()[:8]


class _Penalised:
    """A table's penalties, and the updates that their gradients made dense."""

    def __init__(self, context: Context, table: Table, uses: list[Use], penalties: list[Node]):
        self.context, self.table = context, table
        self.source = graph = context.source
        self.expressions = expressions = RowWise(context)
        self.lookups = [
            graph[use.node] for shard in table.shards for use in shard.uses if is_lookup(graph, use)
        ]
        finder = Sinks(context, table, uses)
        self.sums = {node.name: each for node in penalties if (each := finder.statistic(node, {}))}
        self.penalties = [
            node
            for node in penalties
            if node.name in self.sums
            and expressions.include(node.inputs[0], expressions.span(node.inputs[0]))
        ]
        self.updates = [graph[use.node] for use in uses if self._includes_update(use, uses)]
        self.statistics = list(self._statistics())
        ends = {node.name for node in (*self.penalties, *self.updates)}
        ends |= {node.name for node, _ in self.statistics} | expressions.bundles
        inside = expressions.nodes
        # Keras's custom gradient leaves an Identity that nothing reads.
        users = (user for name in inside for user in graph.users(name))
        ends |= {
            user.name for user in users if user.op == "Identity" and not graph.users(user.name)
        }
        self.claimed = [
            use
            for use in uses
            # A node that others read too still needs the whole table.
            if graph.descendants([use.node], stop=lambda node: node.name not in inside)
            <= inside | ends
        ]

    def _includes_update(self, use: Use, uses: list[Use]) -> bool:
        node, expressions = self.source[use.node], self.expressions
        if not (use.direct and use.position == 0 and _DENSE_APPLY.fullmatch(node.op)):
            return False
        gradient = densified.gradient_of(self.source, node)
        return bool(
            column_uses(self.context, self.table, node, uses)
            and densified.has_rule(node)
            and expressions.span(gradient) == use.parts
            and expressions.scattered(gradient)
            and expressions.include(gradient, use.parts)
        )

    def _statistics(self) -> Iterator[tuple[Node, int]]:
        """The norms that clip the gradient, and its histograms."""
        graph, expressions = self.source, self.expressions

        def has_no_rows(node: Node) -> bool:
            if node.name in expressions.bundles:
                return False
            return node.op not in ELEMENTWISE or graph.has_one_element(Tensor(node.name))

        for name in sorted(graph.descendants(expressions.nodes, stop=has_no_rows)):
            node = graph[name]
            position = int(node.op == "HistogramSummary")
            if position or (node.op in ("L2Loss", "Sum") and graph.has_one_element(Tensor(name))):
                tensor = node.inputs[position]
                span = expressions.span(tensor)
                if span and expressions.scattered(tensor) and expressions.include(tensor, span):
                    yield node, position

    def lower(self) -> None:
        graph, expressions = self.context.graph, self.expressions
        reported = [name for penalty in self.penalties for name in self._lower_penalty(penalty)]
        for node, position in self.statistics:
            graph.rewire(node.name, position, self._touched_rows(node.inputs[position], node)[1])
        for update in self.updates:
            rows = self._touched_rows(densified.gradient_of(self.source, update), update)
            lowered = densified.lower_update(self.context, self.table, update, *rows)
            # The loss reports the penalty of the rows as they were before the step.
            graph.wait_for(lowered, reported)
        expressions.retire(f"the penalty on '{self.table.name}' covers the rows in the batch")

    def _lower_penalty(self, penalty: Node) -> list[str]:
        """Returns the ops that read the batch's rows."""
        context, expressions = self.context, self.expressions
        terms = alias = penalty.inputs[0]
        if alias not in context.aliases.of:
            alias = self.source[terms].inputs[0]
        lookups = self._lookups_in_loss(penalty) if self._is_unconditional(alias) else []
        ids = {
            part: [e.inputs[1] for e in lookups if context.aliases.variable_of(e.inputs[0]) == part]
            for part in expressions.span(terms)
        }
        programs.lower_statistic(context, self.table, self.sums[penalty.name])
        if not all(ids.values()):
            return []
        pieces, reads, frame = [], [], context.handles(alias)[0]
        for part, own in ids.items():
            rows = expressions.choose(penalty, _role([penalty.name, part]), part, own, frame)
            pieces.append(expressions.restrict(terms, rows, penalty))
            reads += expressions.reads[rows.role]
        of_batch = penalty.renamed(derived_name(penalty.name, "of_batch"))
        joined = context.join(penalty, "terms", pieces, frame)
        self._choose_by_run(penalty, context.graph.put(of_batch.with_input(0, joined), penalty))
        return reads

    def _choose_by_run(self, penalty: Node, of_batch: Tensor) -> None:
        """A Session feeds the sum that a run does not need, which is then not computed."""
        graph, total = self.context.graph, Tensor(penalty.name)
        of_table = graph.put(graph[total].renamed(derived_name(penalty.name, "of_table")))
        no = graph.add_constant(penalty, "no", False, BOOL)
        trains = graph.add(penalty, "trains", "PlaceholderWithDefault", no, shape=[])
        graph.replace(graph[total], "SelectV2", trains, of_batch, of_table)
        # Where a step only waits for the penalty, Grappler would have it run the op that is fed.
        graph.relay(penalty.name, 2, graph.add(penalty, "kept_apart", "Merge", [of_table]))
        dtype = tf.as_dtype(graph.dtype(total)).as_numpy_dtype
        zero = np.zeros([1] * self.sums[penalty.name].rank, dtype)
        updates = frozenset(each.name.partition("|")[0] for each in self.updates)
        graph.run_feeds[penalty.name] = RunFeed(
            penalty.name, updates, {trains: np.array(True), of_table: zero}, {of_batch: zero}
        )

    def _lookups_in_loss(self, penalty: Node) -> list[Node]:
        """The lookups that every loss with this penalty has. Others would need other inputs."""
        graph = self.source
        ends = {name for name in graph.descendants([penalty.name]) if not graph.consumers(name)}
        reach = {each.name: ends & graph.descendants([each.name]) for each in self.lookups}
        losses = set().union(*reach.values())
        chosen = [each for each in self.lookups if losses and reach[each.name] == losses]
        usable = (self._is_unconditional(e.inputs[0]) and not e.op.endswith("Nd") for e in chosen)
        return chosen if all(usable) else []

    def _is_unconditional(self, alias: Tensor) -> bool:
        node = self.source[alias]
        while node.inputs and not families.is_entrance(node):
            node = self.source[node.inputs[0]]
        return not node.inputs

    def _touched_rows(self, gradient: Tensor, reader: Node) -> tuple[Tensor, Tensor]:
        """The ids that the lookups' gradients name, and the dense gradient's rows there."""
        expressions = self.expressions
        scattered = expressions.scattered(gradient)
        [part] = expressions.span(gradient)
        ids = list(dict.fromkeys(node.inputs[1] for node in scattered))
        role = _role(node.name for node in scattered)
        rows = expressions.choose(scattered[0], role, part, ids, frame=scattered[0].inputs[2])
        return rows.ids, expressions.restrict(gradient, rows, reader)
