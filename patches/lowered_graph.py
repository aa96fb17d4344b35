"""The private graph that a Session really runs: the user's graph, lowered as it grows."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import c_api
from tfra_compat.lowering.nodes import Tensor
from tfra_compat.options import Options
from tfra_compat.patches import report
from tfra_compat.patches.private_graph import PrivateGraph
from tfra_compat.patches.user_graph import UserGraph
from tfra_compat.records import TableRecord


class LoweredGraph:
    def __init__(self, graph: tf.Graph, options: Options) -> None:
        self.private = PrivateGraph()
        self._user = UserGraph(graph, options)
        self._options = options
        self._lock = threading.Lock()
        self._version: int | None = None
        self._unfeedable: dict[str, str] = {}
        self._unfetchable: dict[str, str] = {}
        self._feed_aliases: dict[str, list[Tensor]] = {}

    def explain(self) -> list[TableRecord]:
        with self._lock, self._user.graph._session_run_lock():
            self._user.read_new_ops()
            return self._user.lowering.lower().records

    def catch_up(self) -> None:
        """Lowers and imports the ops that were added since the last call."""
        graph, lowering = self._user.graph, self._user.lowering
        if self._version == graph.version:
            return
        with self._lock:
            with graph._session_run_lock():
                version = graph.version
                if self._version == version:
                    return
                self._user.read_new_ops()
            lowered = lowering.lower()
            report.announce(lowered.records, self._options)
            if self._options.strict and lowered.failures:
                lines = "".join(f"\n  {each.name}: {each.reason}" for each in lowered.failures)
                raise ValueError(f"tfra_compat: strict=True, and these tables stay static:{lines}")
            news = lowering.news(lowered)
            news.versions.CopyFrom(graph.graph_def_versions)
            news.library.gradient.extend(self._user.gradient_functions)
            self.private.extend(news)
            lowering.settle(lowered)
            self._unfeedable.update(_by_name(lowered.graph.unfeedable))
            self._unfetchable.update(_by_name(lowered.graph.unfetchable))
            self._feed_aliases.update(_by_name(lowered.graph.feed_aliases))
            self._version = version

    def check(self, feeds: Iterable[str], fetches: Iterable[str]) -> None:
        """Refuses tensors that would not have their stock meaning."""
        for verb, names, reasons in (
            ("fed", feeds, self._unfeedable),
            ("fetched", fetches, self._unfetchable),
        ):
            for name in names if reasons else ():
                if name in reasons:
                    raise ValueError(f"tfra_compat: {name} cannot be {verb}: {reasons[name]}")

    def prepare_run(self, feeds: dict[Any, Any], fetches: list[Any]) -> dict[Any, Any]:
        """Checks a run's C API tensors, and returns all that must be fed."""
        names = list(map(_name_of, feeds))
        self.check(names, map(_name_of, fetches))
        aliased = {
            self.private.output(alias): value
            for name, value in zip(names, feeds.values())
            for alias in self._feed_aliases.get(name, ())
        }
        return {**feeds, **aliased} if aliased else feeds

    def prepare_callable(self, options: Any) -> None:
        feeds = [*options.feed, *(each.to_tensor for each in options.tensor_connection)]
        names = [str(Tensor.parse(name)) for name in feeds]
        self.check(names, (str(Tensor.parse(name)) for name in options.fetch))
        for name in filter(self._feed_aliases.__contains__, names):
            raise ValueError(
                f"tfra_compat: {name} is the initial value of a swapped table. "
                "Feed it through Session.run or Variable.load"
            )


def _by_name(by_tensor: dict[Tensor, Any]) -> dict[str, Any]:
    return {str(tensor): value for tensor, value in by_tensor.items()}


def _name_of(output: Any) -> str:
    return f"{c_api.TF_OperationName(output.oper)}:{output.index}"
