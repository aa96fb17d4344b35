"""Chooses the sinks that become programs, and claims the uses that only they need."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator

from tfra_compat.graph import bundles
from tfra_compat.graph.families import ASSIGNS, is_training_op
from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Obstacle, StorageObstacle, Table, is_lookup
from tfra_compat.lowering.uses.sweeps import programs
from tfra_compat.lowering.uses.sweeps.schedule import Schedule, waiter
from tfra_compat.lowering.uses.sweeps.sinks import Sink, Sinks
from tfra_compat.lowering.uses.sweeps.terms import Term, parts_of

_EVEN = ("Abs", "Pow")


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite | Obstacle]:
    # A partition of one element could not be told from a scalar.
    if uses and math.prod(table.shards[-1].shape) > 1:
        yield from _Planner(context, table, uses).plan()


class _Planner:
    def __init__(self, context: Context, table: Table, uses: list[Use]) -> None:
        self._context, self._graph, self._table, self._uses = context, context.source, table, uses
        self._is_unused = functools.cache(self._find_if_unused)
        finder = Sinks(context, table, uses)
        self._sinks = list(filter(self._is_offered, finder.writes()))
        self._is_written = bool(self._sinks)
        statistics = list(filter(self._is_offered, finder.statistics(self._sinks)))
        # `regularizer=` leaves copies of its penalty that nothing reads, in every mode's graph.
        self._has_regularizer = any("/Regularizer/" in each.name for each in statistics)
        self._sinks += list(filter(self._is_wanted, statistics))

    def plan(self) -> Iterator[Rewrite | Obstacle]:
        yield from self._of_storage()
        while self._sinks:
            failures = self._leaks()
            if not failures:
                schedule = Schedule(self._context, self._table, self._sinks)
                failures = schedule.obstacles
            if not failures:
                yield self._rewrite(schedule)
                return
            # A statistic that is left out reads the declared rows, if the table allows that.
            yield from (obstacle for sink, obstacle in failures.items() if sink.targets)
            self._sinks = [sink for sink in self._sinks if sink not in failures]

    def _is_offered(self, sink: Sink) -> bool:
        readers = {use.node for use in self._uses}
        return all(each.reader in readers for each in sink.leaves("load"))

    def _is_wanted(self, statistic: Sink) -> bool:
        """Any other sum keeps the exact value that the declared rows give it."""
        graph = self._graph
        if self._is_unused(statistic.name):
            return False
        if statistic.leaves("scattered"):
            return True
        if not _is_penalty(statistic):
            return False
        if self._is_written or self._has_regularizer:
            return True
        later = graph.descendants([statistic.name])
        if not later.isdisjoint(self._model) or any(is_training_op(graph[e]) for e in later):
            return True
        return not self._table.options.keep_buckets and self._is_meant_for_a_loss(statistic, later)

    def _is_meant_for_a_loss(self, statistic: Sink, later: set[str]) -> bool:
        """Whether it looks like a regularizer, and not like a norm that someone watches.

        A graph that predicts often builds its penalties too, and `get_variable` tries out each
        regularizer once. Those must not cost the table its keys.
        """
        graph = self._graph
        if any(graph[each].op == "Sqrt" for each in later):
            return False
        factors = (e for each in parts_of(statistic.terms, "Mul") for e in each.operands)
        return (
            statistic.node.op == "L2Loss"
            or any(each.is_uniform for each in factors)
            or any(user.op == "Mul" for user, _ in graph.consumers(statistic.name))
        )

    @functools.cached_property
    def _model(self) -> set[str]:
        """All that is computed from looked-up rows."""
        variables = map(self._context.aliases.variables.__getitem__, self._table.columns)
        uses = (use for variable in variables for use in variable.uses)
        return self._graph.descendants(use.node for use in uses if is_lookup(self._graph, use))

    def _find_if_unused(self, name: str) -> bool:
        """TensorFlow also makes the gradients of constants, and Identity ops that nothing reads."""
        graph = self._graph

        def is_idle(each: str) -> bool:
            return graph[each].op == "Identity" or is_gradient(graph, each)

        def onward(each: str) -> list[str]:
            return [user.name for user, _ in graph.consumers(each)] if is_idle(each) else []

        return all(map(is_idle, walk([name], onward)))

    def _of_storage(self) -> Iterator[Obstacle]:
        storage = self._table.options.storage
        writes = [sink for sink in self._sinks if sink.targets]
        for write in writes if storage != "memory" else ():
            reason = (
                f"{self._graph.describe(write.name)} changes all its rows at every step, which "
                'only storage="memory" can do. Under a penalty, regularize="touched" changes only '
                "the rows in the batch"
            )
            self._sinks.remove(write)
            yield StorageObstacle(reason, write.name)

    def _consumers(self, sink: Sink) -> Iterator[Node]:
        """Of all that the sink computes from rows."""
        terms = (each for each in parts_of(sink.terms) if each.node and not each.is_uniform)
        for tensor in (*(each.tensor for each in terms), *map(Tensor, sink.partial_sums)):
            yield from (user for user, _ in self._graph.consumers(tensor))

    def _leaks(self) -> dict[Sink, Obstacle]:
        """The sinks that share a value with an op which needs it as a tensor."""
        graph, found = self._graph, {}
        served = {name for sink in self._sinks for name in (sink.name, *sink.nodes)}
        # What a Session already runs stays as it is, and a later op reads the declared rows.
        running = self._context.running if self._table.name in self._context.decided else ()
        for sink in (each for each in self._sinks if each.name not in running):
            for user in self._consumers(sink):
                if user.name not in served and not self._is_unused(user.name):
                    where = graph.describe(user.name)
                    reason = f"{where} needs the dense update of all its rows as one tensor"
                    found[sink] = Obstacle(reason, sink.name)
        return found

    def _rewrite(self, schedule: Schedule) -> Rewrite:
        graph, sinks = self._graph, self._sinks
        inside = {name for sink in sinks for name in sink.nodes}
        readers = [use.node for use in self._uses if not use.direct and self._is_written]
        beside = [*readers, *(user.name for sink in sinks for user in self._consumers(sink))]
        inside |= graph.descendants(filter(self._is_unused, beside))
        served = inside | {sink.name for sink in sinks}
        claimed = [use for use in self._uses if use.node in served]
        lower = functools.partial(self._lower, schedule, inside)
        return Rewrite(claimed, lower, keeps_order=True, whole_reads=tuple(self._loose_results()))

    def _loose_results(self) -> Iterator[str]:
        """An assignment that no op waits for is run by fetching its result, which has all rows."""
        graph, aliases = self._graph, self._context.aliases
        writes = [sink.name for sink in self._sinks if sink.targets]
        # Such as the one that clears an accumulator.
        resets = [
            use.node
            for use in self._uses
            if use.direct
            and graph[use.node].op in ASSIGNS
            and self._table.weights_of(use.parts[0]).name != use.parts[0]
            and use.node != f"{use.parts[0]}/Assign"
        ]
        for name in dict.fromkeys(writes + resets) if writes else ():
            later = graph.descendants([name], controls=True)
            results = sorted(each for each in later if Tensor(each) in aliases.of)
            if later <= {name, *results}:
                yield from results

    def _lower(self, schedule: Schedule, inside: set[str]) -> None:
        context, table, graph = self._context, self._table, self._context.graph
        reason = (
            f"the swapped table '{table.name}' computes it row by row. "
            f"exclude={re.escape(table.name)!r} keeps the table static"
        )
        passed = {
            each.tensor: each
            for sink in self._sinks
            for each in parts_of(sink.terms)
            if each.node and self._graph[each.node].op == "IdentityN"
        }
        graph.retire(sorted(inside - {each.node for each in passed}), reason)
        for tensor in sorted(passed):
            bundles.take_out(graph, tensor, self._stand_in(passed[tensor]))
            graph.unfeedable[tensor] = reason
        reads = {
            sink: programs.lower_statistic(context, table, sink)
            for sink in self._sinks
            if not sink.targets
        }
        for group in schedule.groups:
            sweep = programs.lower_writes(context, table, schedule, group)
            for write in group:
                for statistic in schedule.waits[write.name]:
                    name = waiter(write, statistic)
                    assert name
                    read = reads[statistic][write.span[0]]
                    graph.wait_for(sweep if name == write.name else name, [read])
            if len(group) > 1 and group[0].name not in context.running:
                graph.only_together[tuple(each.name for each in group)] = table.name
        graph.never_together.update(dict.fromkeys(sorted(schedule.apart), table.name))

    def _stand_in(self, gradient: Term) -> Tensor:
        """A small tensor of its type, from the same branch or loop."""
        graph, tensor = self._context.graph, gradient.tensor
        for each in parts_of([gradient], "scattered"):
            return self._graph[each.tensor].inputs[0]
        return graph.add_constant(self._graph[tensor], f"none_{tensor.port}", 0, self._table.dtype)


def _is_penalty(statistic: Sink) -> bool:
    """Whether it sums squares or magnitudes, for which the pool's mean is a close estimate."""
    return any(
        each.op in _EVEN or (each.op == "Mul" and not any(e.is_uniform for e in each.operands))
        for each in parts_of(statistic.terms)
    )
