"""The tensors on a table's way that need twins, and which twins those are."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterable

from tfra_compat.graph import key_flow
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import moves
from tfra_compat.lowering.keys.fields import Fields
from tfra_compat.lowering.keys.moves import Access
from tfra_compat.lowering.keys.origins import Way


class Flow:
    """The way of one table's ids, from the hashes that it removes and from its guards.

    Attributes:
      recipes: By tensor, all that its twin depends on. Tables with equal ones share that twin.
      regrouped: Those that change in place, and later also the tensors that they are handed on to.
      ends: The inputs that read regrouped tensors without handing them on.
    """

    def __init__(self, graph: Graph, table: Table, way: Way, fields: Fields) -> None:
        self._graph, self.table, self.way, self.fields = graph, table, way, fields
        self.ends: list[Access] = []
        self.later: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
        later = self.later
        for tensor, sources in way.earlier.items():
            for source in sources:
                # A twin keeps its name when its iterator gets a further dataset.
                if not way.late_feeder(tensor, source):
                    later[source].append(tensor)
        self.recipes: dict[Tensor, set[str]] = {}
        causes = [(each, sorted(kept)) for each, kept in fields.removed.items()]
        for start, how in (*causes, *fields.guards.items()):
            for tensor in walk([start], later.__getitem__):
                self.recipes.setdefault(tensor, set()).add(f"{start} {how} {table.rows}")
        regrouping = [e for e in self.recipes if self.earlier(e) and moves.regroups(graph, e)]
        self.regrouped = set(walk(regrouping, later.__getitem__))

    def earlier(self, tensor: Tensor) -> list[Tensor]:
        """Its sources that need twins."""
        return [each for each in self.way.earlier.get(tensor, ()) if each in self.recipes]

    def is_crossed(self, tensor: Tensor) -> bool:
        """Whether its twin is made by changing an op, which a running Session cannot do."""
        is_call = tensor not in self.regrouped and moves.is_at_a_call(self._graph, tensor)
        return (is_call or tensor in self.way.crossings) and bool(self.earlier(tensor))

    def keep_only(self, ids: Iterable[Tensor]) -> None:
        """Forgets the tensors that lead to none of these."""
        kept = set(walk(ids, self.earlier))
        self.recipes = {each: recipe for each, recipe in self.recipes.items() if each in kept}
        self.regrouped &= kept

    @property
    def feeders(self) -> list[Access]:
        """The inputs by which ids enter the accumulators on the way."""
        taken = sorted(filter(self.recipes.__contains__, self.regrouped))
        return [feeder for each in taken for feeder in key_flow.feeders(self._graph, each)]

    def role(self, tensor: Tensor) -> str:
        """The last part of the twin's name, which is the same in each lowering of a graph."""
        # The outputs of one clone share it.
        is_clone = tensor in self.recipes and not self.is_crossed(tensor)
        words = [*sorted(self.recipes.get(tensor, ())), "" if is_clone else str(tensor.port)]
        return "wide_" + hashlib.sha256(repr(words).encode()).hexdigest()[:12]

    def twin_name(self, tensor: Tensor) -> str:
        return derived_name(tensor.node, self.role(tensor))

    def agrees_with(self, other: Flow) -> bool:
        """Whether the other table wants the same keys in the tensors that this one regroups."""
        shared = (each for each in self.regrouped if each in other.way.earlier)
        return all(
            self.recipes[each] == other.recipes.get(each) for each in shared if each in self.recipes
        )
