"""Finds the values that must keep their old rows through an update, which a table cannot do.

Stock TensorFlow takes the value of a variable at one op, and may use it much later. A table is read
where the value is used. That is the same only if no update can come between the two.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from tfra_compat.graph import functions
from tfra_compat.graph.graph import is_in_body
from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Aliases, Use
from tfra_compat.lowering.discover.tables import Obstacle, Table
from tfra_compat.lowering.discover.timeline import Timeline
from tfra_compat.lowering.uses import lookups


class Snapshots:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases, self._graph = aliases, aliases.graph
        self._timeline = Timeline(aliases)

    def obstacles(
        self, table: Table, uses: list[Use], rewrites: Iterable[Rewrite]
    ) -> Iterator[Obstacle]:
        graph = self._graph
        served_by = {use: rewrite for rewrite in rewrites for use in rewrite.uses}
        for use in uses:
            node = graph[use.node]
            if use.direct or node.op in lookups.SHAPE_OPS:
                continue
            rewrite, value = served_by.get(use), node.inputs[use.position]
            if rewrite and rewrite.keeps_order:
                continue
            used = (rewrite and rewrite.reads_at) or use.node
            # A rewrite that also writes sees to the order of its own ops.
            own = {each.node for each in rewrite.uses} if rewrite else set()
            for taken, writer in self._updates(value, use.node):
                is_foreign = writer not in own and taken != used
                if is_foreign and self._timeline.may_intervene(taken, writer, used, value):
                    reason = (
                        f"{graph.describe(used)} needs its rows as they were before "
                        f"{graph.describe(writer)}, and a hash table keeps no old copy. Make that "
                        "op wait for this one, or read the variable again after it"
                    )
                    yield Obstacle(reason, self._timeline.newest(used, writer))
                    break
        yield from self._of_awaited_values(table)

    def _of_awaited_values(self, table: Table) -> Iterator[Obstacle]:
        """An update that waits for a whole value says that the program wants those rows."""
        graph = self._graph
        values = (each for name in table.columns for each in self._snapshots.get(name, ()))
        for value in dict.fromkeys(values):
            waiting = [each.name for each in graph.users(value.node) if value.node in each.controls]
            updates = list(self._updates(value, value.node)) if waiting else []
            # Optimizers read a slot back after they update it, and group that read.
            if any(writer in graph[taken].controls for taken, writer in updates):
                continue
            for _, writer in updates:
                if any(each == writer or self._timeline.precedes(each, writer) for each in waiting):
                    reason = (
                        f"{graph.describe(writer)} waits for {graph.describe(value.node)}, which "
                        "keeps all its rows as they were before. Wait for a lookup instead"
                    )
                    yield Obstacle(reason, writer)

    def keep_fetches_apart(self, context: Context) -> None:
        """An update no longer waits for the whole values behind it, so no run may have both."""
        graph, retired = self._graph, context.graph.retired
        for value in context.values():
            alias = self._aliases.of[value]
            readers = [user.name for user, _ in graph.consumers(value) if user.name in retired]
            skipped = graph.descendants(readers, stop=lambda node: node.name not in retired)
            tensors = [each for name in skipped & retired for each in graph.outputs(graph[name])]
            for reader in [value.node] if alias.reads else readers:
                for taken, writer in self._updates(value, reader):
                    if not is_in_body(taken) and self._timeline.precedes(taken, writer):
                        for tensor in [*tensors, value] if alias.reads else tensors:
                            apart = context.graph.unfetchable_with.setdefault(tensor, {})
                            apart[writer.partition("|")[0]] = context.tables[alias.parts[0]].name

    @functools.cached_property
    def _snapshots(self) -> dict[str, list[Tensor]]:
        """By variable, the values of it that a Session could fetch."""
        found: dict[str, list[Tensor]] = {}
        for tensor, alias in self._aliases.of.items():
            if not is_in_body(tensor.node) and not functions.is_loop(self._graph[tensor]):
                for part in alias.parts if alias.reads else ():
                    found.setdefault(part, []).append(tensor)
        return found

    def _updates(self, value: Tensor, reader: str) -> Iterator[tuple[str, str]]:
        """The op that takes each part of the value, with each op that writes to that part."""
        alias = self._aliases.of[value]
        for part, taken in zip(alias.parts, alias.reads or [reader]):
            yield from ((taken, writer) for writer in self._timeline.writers(part))
