"""Sees to it that each sink reads the rows that stock TensorFlow would have given it.

Stock keeps a value from the op that takes it to the op that uses it. A sink reads the table when it
runs, so no write may come between the two. A write that could is made to wait for a sum, and runs
in one program with another write.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

from tfra_compat.graph import families
from tfra_compat.graph.branches import Branches
from tfra_compat.graph.graph import enclosing_calls, is_in_body
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.order import edges_of, is_barrier
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Obstacle, Table
from tfra_compat.lowering.discover.timeline import Timeline
from tfra_compat.lowering.uses.sweeps.sinks import Sink
from tfra_compat.lowering.uses.sweeps.terms import Term


class Schedule:
    """Nothing but `obstacles` holds unless that is empty.

    Attributes:
      groups: The writes that run as one program, in their order.
      waits: By write, the statistics that it must wait for.
      apart: Pairs of ops that no run may have both of, such as the steps of two optimizers.
      obstacles: By the sink that cannot be served.
    """

    def __init__(self, context: Context, table: Table, sinks: list[Sink]) -> None:
        self._context, self._graph, self._table = context, context.source, table
        self._timeline, self._branches = Timeline(context.aliases), Branches(context.source)
        self._writes = {sink.name: sink for sink in sinks if sink.targets}
        self._group_of = {name: [sink] for name, sink in self._writes.items()}
        self.waits: dict[str, dict[Sink, None]] = collections.defaultdict(dict)
        self.apart: set[tuple[str, str]] = set()
        self.obstacles: dict[Sink, Obstacle] = {}
        conflicts = dict.fromkeys(each for sink in sinks for each in self._conflicts(sink))
        for sink, write in conflicts:
            if sink.targets:
                self._join(sink, write)
        for sink, write in conflicts:
            if sink not in self._group_of[write.name]:
                self._separate(sink, write)
        groups = {id(group): group for group in self._group_of.values()}
        self.groups = [self._in_order(group) for group in groups.values()]
        for group in self.groups:
            if len(group) > 1 and not self._can_join(group):
                self._refuse(group[-1], group[0].name)

    def reads(self, leaf: Term, span: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """The variables that a leaf reads for those partitions, and the op that takes each."""
        alias = self._context.aliases.of.get(leaf.tensor)
        if not alias or (leaf.op == "scalar" and alias.reads):
            return
        for part, taken in zip(alias.parts, alias.reads or [leaf.reader]):
            if leaf.op == "scalar" or self._table.weights_of(part).name in span:
                yield part, taken

    def precedes(self, first: str, last: str) -> bool:
        return self._timeline.precedes(first, last, across_rounds=False)

    def _conflicts(self, sink: Sink) -> Iterator[tuple[Sink, Sink]]:
        """The sink, with each write that could come between a value and its use."""
        timeline = self._timeline
        for leaf in (*sink.leaves("load"), *sink.leaves("scalar")):
            for variable, taken in self.reads(leaf, sink.span):
                for writer in timeline.writers(variable):
                    write, is_kept = self._writes.get(writer), taken != sink.name
                    if is_kept and timeline.outdates(taken, writer, leaf.tensor):
                        self._refuse(sink, writer)
                    elif writer == sink.name:
                        continue
                    elif is_kept and timeline.may_intervene(taken, writer, sink.name, leaf.tensor):
                        if write:
                            yield sink, write
                        else:
                            self._refuse(sink, writer)
                    elif write and not sink.targets and self._comes_first(sink, leaf, write):
                        self.waits[writer][sink] = None

    def _comes_first(self, statistic: Sink, leaf: Term, write: Sink) -> bool:
        # The way from one to the other may be through a gradient that is no longer computed.
        if self.precedes(statistic.name, write.name):
            return self._place(statistic) == self._place(write)
        # On a ref variable a penalty races with the step. It is meant to come first.
        shares_the_read = any(each.tensor == leaf.tensor for each in write.leaves("load"))
        return (
            shares_the_read
            and not statistic.leaves("scattered")
            and self._can_wait(write, statistic)
        )

    def _place(self, sink: Sink) -> object:
        return _body_of(sink.name), self._branches.around(Tensor(sink.name))

    def _join(self, one: Sink, other: Sink) -> None:
        if self._is_late(one, other) or self._are_rivals(one, other):
            return
        if self._meet(one, other) or (self._is_last(one) and self._is_last(other)):
            joined = list(dict.fromkeys(self._group_of[one.name] + self._group_of[other.name]))
            self._group_of.update((each.name, joined) for each in joined)

    def _separate(self, sink: Sink, write: Sink) -> None:
        """For a conflict that no program holds both sides of."""
        if sink.targets:
            steps = self._group_of[sink.name]
        else:
            # The norm that clips a gradient belongs to that gradient's step.
            later = (each for each in self._writes.values() if self.precedes(sink.name, each.name))
            steps = list(later) if sink.leaves("scattered") else []
        others = self._group_of[write.name]
        if any(self._are_rivals(one, other) for one in steps for other in others):
            self.apart.add((sink.name, write.name))
        elif not sink.targets and self._can_wait(write, sink):
            self.waits[write.name][sink] = None
        elif self._is_late(sink, write):
            self.apart.add((sink.name, write.name))
        else:
            self._refuse(sink, write.name)

    def _is_late(self, one: Sink, other: Sink) -> bool:
        """Whether a Session was running one before the other was added."""
        return (one.name in self._context.running) != (other.name in self._context.running)

    def _meet(self, one: Sink, other: Sink) -> bool:
        """Whether some op runs both."""
        after = self._timeline.after
        return not after(one.name, True).isdisjoint(after(other.name, True))

    def _are_rivals(self, one: Sink, other: Sink) -> bool:
        written = (set(map(self._context.aliases.variable_of, e.targets)) for e in (one, other))
        return bool(set.intersection(*written)) and not self._meet(one, other)

    def _is_last(self, write: Sink) -> bool:
        later = self._timeline.after(write.name, True) - {write.name}
        return not is_in_body(write.name) and all(
            Tensor(e) in self._context.aliases.of for e in later
        )

    def _can_wait(self, write: Sink, statistic: Sink) -> bool:
        """Whether that would make the write need no more feeds, and run no more effects."""
        graph = self._graph

        def is_pure(name: str) -> bool:
            op = graph[name].op
            return op == "ReadVariableOp" or not (is_barrier(op) or op == "Placeholder")

        def earlier(name: str) -> list[str]:
            return [edge.node for edge in edges_of(graph[name])] if is_pure(name) else []

        def is_in_time(name: str) -> bool:
            return is_pure(name) or self.precedes(name, write.name)

        # No control edge can enter a v1 loop.
        loops = (
            {each for each in self._branches.around(Tensor(sink.name)) if each[1] == -1}
            for sink in (write, statistic)
        )
        return (
            waiter(write, statistic) is not None
            and len(set(map(bool, loops))) == 1
            and (write.name in self._context.running) <= (statistic.name in self._context.running)
            and not self.precedes(write.name, statistic.name)
            and all(map(is_in_time, walk([statistic.name], earlier)))
        )

    def _in_order(self, group: list[Sink]) -> list[Sink]:
        def place(sink: Sink) -> tuple[int, str]:
            return sum(self.precedes(each.name, sink.name) for each in group), sink.name

        return sorted(group, key=place)

    def between(self, group: list[Sink]) -> set[str]:
        """The writes, and all that runs after one of them and before another or its statistics."""
        graph = self._graph
        names = [each.name for each in group]
        later = set().union(*(self._timeline.after(name, False) for name in names))

        def earlier(name: str) -> list[str]:
            edges = (edge.node for edge in edges_of(graph[name]))
            found = (*edges, *(each.name for each in self.waits.get(name, ())))
            return [
                each for each in found if each in later and not families.ends_a_round(graph[each])
            ]

        return set(walk(names, earlier))

    def _can_join(self, group: list[Sink]) -> bool:
        aliases = self._context.aliases
        places = {(each.span, self._place(each)) for each in group}
        own = {name for each in group for name in (each.name, *each.nodes)}
        return len(places) == 1 and all(
            self._graph[name].op == "NoOp"
            or aliases.variable_of(Tensor(name)) in self._table.columns
            for name in self.between(group) - own
        )

    def _refuse(self, sink: Sink, writer: str) -> None:
        describe = self._graph.describe
        reason = (
            f"{describe(sink.name)} needs values as they were before {describe(writer)}, and a "
            "hash table keeps no old copy. Make that op wait for this one, or read the variable "
            "again after it"
        )
        self.obstacles.setdefault(sink, Obstacle(reason, self._timeline.newest(sink.name, writer)))


def waiter(write: Sink, statistic: Sink) -> str | None:
    """The write, or the call around it, that is in one function with the statistic."""
    around = (write.name, *enclosing_calls(write.name))
    return next((name for name in around if _body_of(name) == _body_of(statistic.name)), None)


def _body_of(name: str) -> str:
    return name.rpartition("|")[0]
