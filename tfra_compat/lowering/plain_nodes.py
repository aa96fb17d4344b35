"""Tells the new nodes that no pass would look at, so that a Session can import them as they are.

Many scripts add an op before each run, as in `session.run(tf.argmax(logits))`. To lower the whole
graph again for each would take longer than the run. A *plain* node only computes, or reads or
writes a variable that is no table, and has no input that lowering must know the readers of.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from tfra_compat.graph import families
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node
from tfra_compat.graph.order import is_barrier
from tfra_compat.internals import op_def_registry
from tfra_compat.lowering.outcome import Lowered

_READS = ("IsVariableInitialized", "ReadVariableOp", "VarIsInitializedOp")
_WRITES = {
    *families.ASSIGNS,
    "AssignAdd",
    "AssignAddVariableOp",
    "AssignSub",
    "AssignSubVariableOp",
}
_CHECKPOINT_OPS = ("Restore", "RestoreSlice", "RestoreV2", "Save", "SaveSlices", "SaveV2")
# They can make a table, or get the figures of one.
_SOUGHT = {*families.LOOKUP_OPS, "MergeSummary", "OneHot"}


class PlainNodes:
    """Judges additions to the user's `graph`, whose older nodes a Session has as `running`."""

    def __init__(self, graph: Graph, running: Mapping[str, Node]) -> None:
        self._graph, self._running = graph, running
        self._columns: set[str] = set()
        self._flagged: set[str] = set()
        self._old_values: set[str] = set()
        self._watched: set[str] | None = None

    def note(self, lowered: Lowered) -> None:
        graph = lowered.graph
        self._columns.update(name for each in lowered.tables.values() for name in each.columns)
        self._old_values.update(each.node for each in graph.unfetchable_with)
        tensors = (*graph.unfetchable, *lowered.regrouped)
        self._flagged.update(graph.retired, (each.node for each in tensors))
        self._watched = None

    def are_all(self, nodes: Iterable[Node]) -> bool:
        nodes = list(nodes)
        if not all(_may_be_plain(each.op) for each in nodes):
            return False
        if self._watched is None:
            self._watched = self._flagged | self._behind_tables()
        return all(map(self._is_plain, nodes))

    def _behind_tables(self) -> set[str]:
        """All that follows from a whole table, a save or a restore. Looked-up rows do not."""
        graph = self._graph

        def is_lookup(node: Node) -> bool:
            return node.op in families.LOOKUP_OPS and self._is_edited(node.name)

        roots = [name for name in self._columns if name in graph.nodes]
        whole = graph.descendants(roots, controls=True, stop=is_lookup)
        others = [each.name for each in graph.of_type(*_CHECKPOINT_OPS)]
        others += [name for name in self._old_values if name in graph.nodes]
        later = graph.descendants(others, controls=True)
        return {name for name in whole if not is_lookup(graph[name])} | later

    def _is_edited(self, name: str) -> bool:
        return name in self._running and self._running[name] is not self._graph[name]

    def _is_plain(self, node: Node) -> bool:
        assert self._watched is not None
        sources = [*(each.node for each in node.inputs), *node.controls]
        # What waits for an edited node may have to wait for the one that now does its work.
        return self._watched.isdisjoint(sources) and not any(map(self._is_edited, node.controls))


@functools.cache
def _may_be_plain(op: str) -> bool:
    if op in _READS or op in _WRITES:
        return True
    if op in _SOUGHT or op.startswith("TfraCompat") or is_barrier(op):
        return False
    definition = op_def_registry.get(op)
    # A variable is stateful, and may be a slot.
    return not definition.is_stateful and not any("func" in each.type for each in definition.attr)
