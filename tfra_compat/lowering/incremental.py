"""Lowers a graph that grows, for one Session."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph, Hints, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.walk import walk
from tfra_compat.internals import FunctionDef
from tfra_compat.lowering import outcome, pipeline
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.outlook import Needs, Outlook
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.lowering.fuse import transfers
from tfra_compat.lowering.plain_nodes import PlainNodes
from tfra_compat.options import Options


class IncrementalLowering:
    def __init__(self, options: Options, hints: Hints) -> None:
        self._options = options
        self._graph = Graph(hints)
        # The stock nodes that have not been handed out yet.
        self._protos: dict[str, tf.NodeDef] = {}
        # As the Session has them.
        self._nodes: dict[str, Node] = {}
        self.has_messages = False
        self._functions: set[str] = set()
        self._tables: dict[str, Choice] = {}
        self._regrouped: set[Tensor] = set()
        self._plain = PlainNodes(self._graph, self._nodes)

    @property
    def source(self) -> Graph:
        """The user's graph, to read."""
        return self._graph

    @property
    def running(self) -> Mapping[str, Node]:
        return self._nodes

    def has(self, name: str) -> bool:
        return name in self._graph.nodes

    def add(self, nodes: Iterable[tf.NodeDef], functions: Iterable[FunctionDef]) -> None:
        self._graph.functions.update((each.signature.name, each) for each in functions)
        for proto in nodes:
            self._protos[proto.name] = proto
            self._graph.load(Node.parse(proto))

    def lower(self, outlook: Outlook) -> outcome.Lowered:
        """Lowers all that was added, keeping what `settle` was told."""
        context = Context(
            self._graph, self._options, self._tables, self._nodes, self._regrouped, outlook
        )
        return outcome.lowered(pipeline.run(context, pipeline.SESSION))

    def plain_news(self) -> tf.GraphDef | None:
        """The nodes that are not settled yet, if lowering would leave all of them as they are."""
        is_known = self._nodes and self._functions.issuperset(self._graph.functions)
        if not (is_known and self._plain.are_all(map(self._graph.__getitem__, self._protos))):
            return None
        return tf.GraphDef(node=self._protos.values())

    def settle_plain_news(self) -> None:
        self._nodes.update((name, self._graph[name]) for name in self._protos)
        self._protos.clear()

    def decide(self, outlook: Outlook | None = None) -> Context:
        """Lowers only until every table's decision is known, and as if nothing had run."""
        context = Context(self._graph, self._options, outlook=outlook)
        return pipeline.run(context, pipeline.DECISIONS)

    def needs(self) -> dict[str, Needs]:
        return outcome.needs(self.decide())

    def news(self, lowered: outcome.Lowered) -> tf.GraphDef:
        """The nodes and functions that are not settled yet."""
        graph, news = lowered.graph, tf.GraphDef()
        names = [name for name in graph.nodes if name not in self._nodes and not is_in_body(name)]
        # Import takes the first node that is ready, so with ours first the user's keep their order.
        # TensorFlow numbers conditionals in that order, and Horovod pairs ops by those numbers.
        names.sort(key=self.has)
        news.node.extend(
            graph[name].to_proto() if name in graph.changed else self._protos[name]
            for name in names
        )
        news.library.function.extend(
            function for name, function in graph.functions.items() if name not in self._functions
        )
        return news

    def settle(self, lowered: outcome.Lowered) -> None:
        """Records that a Session now runs `lowered`."""
        for name, node in lowered.graph.nodes.items():
            self._nodes.setdefault(name, node)
        self.has_messages = self.has_messages or bool(
            lowered.graph.of_type("TfraCompatUnpackMessage")
        )
        self._functions.update(lowered.graph.functions)
        self._tables.update(lowered.tables)
        self._regrouped = lowered.regrouped
        self._plain.note(lowered)
        self._protos.clear()

    def executed(self, feeds: Iterable[str], wanted: Iterable[str]) -> set[str]:
        """The user's nodes that a run executes. `wanted` names tensors and nodes."""
        graph, fed = self._graph, set(map(Tensor.parse, feeds))

        def earlier(name: str) -> list[str]:
            return [edge.node for edge in edges_of(graph[name]) if edge not in fed]

        return set(walk((Tensor.parse(name).node for name in wanted), earlier))

    def gates(
        self, feeds: Iterable[str], wanted: Iterable[str], detours: Mapping[Tensor, Tensor]
    ) -> list[transfers.Gate]:
        """The gates of the messages that a run sends. `wanted` names tensors and nodes."""
        items = (Tensor.parse(name) if ":" in name else name for name in wanted)
        return transfers.gates(self._nodes, set(map(Tensor.parse, feeds)), items, detours)
