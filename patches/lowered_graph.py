"""The private graph that a Session really runs: the user's graph, lowered as it grows."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.folder_locks import Holds
from tfra_compat.graph.accesses import UPDATE_OPS
from tfra_compat.graph.graph import RunFeed
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.internals import c_api
from tfra_compat.lowering.fuse.fusion import REASON
from tfra_compat.lowering.incremental import IncrementalLowering
from tfra_compat.lowering.uses import checkpoint_uses
from tfra_compat.options import Options
from tfra_compat.patches import base_rows, look_ahead, saved_layouts
from tfra_compat.patches.claims import Claims
from tfra_compat.patches.detours import Detours, connect
from tfra_compat.patches.private_graph import PrivateGraph
from tfra_compat.patches.user_graph import UserGraph
from tfra_compat.patches.way_back import WayBack
from tfra_compat.records import TableRecord


class LoweredGraph:
    def __init__(self, graph: tf.Graph, options: Options) -> None:
        self.private = PrivateGraph()
        self.way_back = WayBack()
        self.detours = Detours()
        self.folders = Holds()
        self._saved_to: set[str] = set()
        self._trains = False
        self._user = UserGraph(graph, options)
        self._claims = Claims(graph, options)
        self._outlook = look_ahead.outlook_of(graph, options)
        self._lock = threading.Lock()
        self._version: int | None = None
        self._unfeedable: dict[str, str] = {}
        self._unfetchable: dict[str, str] = {}
        self._unfetchable_with: dict[str, dict[str, str]] = {}
        self._only_together: dict[tuple[str, ...], str] = {}
        self._never_together: dict[tuple[str, ...], str] = {}
        self._check_company = functools.lru_cache(256)(self._check_ops_of_run)
        self._feed_aliases: dict[str, list[Tensor]] = {}
        self._checkpoint_uses: dict[str, list[checkpoint_uses.CheckpointUse]] = {}
        self._tables_of_ids: set[str] = set()
        self._run_feeds: dict[str, RunFeed] = {}
        self._cuts = functools.lru_cache(256)(self._find_cuts)

    @property
    def lowering(self) -> IncrementalLowering:
        return self._user.lowering

    def add_node(self, node: Node) -> None:
        """Adds one that nothing else will take as an input."""
        with self._lock:
            versions = self._user.graph.graph_def_versions
            self.private.extend(tf.GraphDef(node=[node.to_proto()], versions=versions))

    def fed_with(self, name: str) -> list[Tensor]:
        """The tensors that get the value which is fed for this one."""
        return [Tensor.parse(name), *self._feed_aliases.get(name, ())]

    def explain(self) -> list[TableRecord]:
        with self._lock, self._user.graph._session_run_lock():
            self._user.read_new_ops()
            lowered = self._user.lowering.lower(dataclasses.replace(self._outlook))
            return self._claims.records(lowered.records)

    def catch_up(self, feeds: dict[Any, Any] | None = None) -> None:
        """Lowers and imports the ops that were added since the last call.

        `feeds` are those of the run that is about to start, by the references of its tensors.
        """
        graph, lowering = self._user.graph, self._user.lowering
        if self._version == graph.version:
            return
        with self._lock:
            with graph._session_run_lock():
                version = graph.version
                if self._version == version:
                    return
                self._user.read_new_ops()
            if (plain := lowering.plain_news()) is not None:
                plain.versions.CopyFrom(graph.graph_def_versions)
                self.private.extend(plain)
                lowering.settle_plain_news()
            else:
                self._lower(feeds or {})
            self._version = version

    def _lower(self, feeds: dict[Any, Any]) -> None:
        graph, lowering = self._user.graph, self._user.lowering
        named = {tensor.deref().name: value for tensor, value in feeds.items()}
        lowered = lowering.lower(dataclasses.replace(self._outlook, feeds=named))
        self._claims.take(lowered)
        news = lowering.news(lowered)
        news.versions.CopyFrom(graph.graph_def_versions)
        news.library.gradient.extend(self._user.gradient_functions)
        self.private.extend(news)
        lowering.settle(lowered)
        self._unfeedable.update(_by_name(lowered.graph.unfeedable))
        self._unfetchable.update(_by_name(lowered.graph.unfetchable))
        self._unfetchable_with.update(_by_name(lowered.graph.unfetchable_with))
        self._only_together.update(lowered.graph.only_together)
        self._never_together.update(lowered.graph.never_together)
        self._feed_aliases.update(_by_name(lowered.graph.feed_aliases))
        self.detours.update(lowered.graph)
        self._run_feeds.update(lowered.graph.run_feeds)
        self._checkpoint_uses = checkpoint_uses.find(lowered.graph, lowered.restores)
        self._trains = bool(lowered.graph.of_type(*UPDATE_OPS, "TfraCompatGpuUpdate"))
        self._tables_of_ids = {name for name, each in lowered.tables.items() if not each.wide}

    def check(self, feeds: Iterable[str], fetches: Iterable[str]) -> None:
        """Refuses tensors that would not have their stock meaning."""
        for verb, names, reasons in (
            ("fed", feeds, self._unfeedable),
            ("fetched", fetches, self._unfetchable),
        ):
            for name in names if reasons else ():
                if name in reasons:
                    raise ValueError(f"tfra_compat: {name} cannot be {verb}: {reasons[name]}")

    def _check_old_values(
        self, feeds: Sequence[str], fetches: Sequence[str], targets: Iterable[str]
    ) -> None:
        """Refuses a run that fetches a whole table as it was before an update of that run."""
        if self._only_together or self._never_together:
            self._check_company(tuple(feeds), (*fetches, *targets))
        old = [name for name in fetches if name in self._unfetchable_with]
        needed = self._user.lowering.executed(feeds, [*fetches, *targets]) if old else ()
        for name in old:
            for update, table in self._unfetchable_with[name].items():
                if update in needed:
                    raise ValueError(
                        f"tfra_compat: {name} needs all of the table '{table}' as it was before "
                        f"'{update}', and a hash table keeps no old copy. Fetch it in a run of "
                        f"its own, or keep the table static with exclude={re.escape(table)!r}"
                    )

    def _check_ops_of_run(self, feeds: tuple[str, ...], wanted: tuple[str, ...]) -> None:
        """Refuses a run in which an op on a whole table would miss the values that it needs."""
        needed = self._user.lowering.executed(feeds, wanted)
        for rules, must_part in ((self._only_together, False), (self._never_together, True)):
            for ops, table in rules.items():
                runs = {name.partition("|")[0] in needed for name in ops}
                if runs == ({True} if must_part else {True, False}):
                    how = "in separate runs" if must_part else "together"
                    raise ValueError(
                        f"tfra_compat: {', '.join(map(repr, ops))} work on the same values of the "
                        f"table '{table}', and a hash table keeps no old copy. Run them {how}, "
                        f"or keep the table static with exclude={re.escape(table)!r}"
                    )

    def prepare_run(
        self, feeds: dict[Any, Any], fetches: list[Any], targets: list[Any]
    ) -> dict[Any, Any]:
        """Checks a run's C API tensors, and returns all that must be fed."""
        fed, fetched = tuple(map(name_of, feeds)), tuple(map(name_of, fetches))
        targeted = tuple(map(c_api.TF_OperationName, targets))
        wanted = [*(name.partition(":")[0] for name in fetched), *targeted]
        values = dict(zip(fed, feeds.values()))
        if uses := list(checkpoint_uses.in_run(self._checkpoint_uses, wanted, values)):
            self._hold_folders(uses)
            self._claims.before_run(uses)
        self._claims.announce()
        self.check(fed, fetched)
        self._check_old_values(fed, fetched, targeted)
        more = {
            self.private.output(alias): value
            for name, value in values.items()
            for alias in self._feed_aliases.get(name, ())
        }
        if uses:
            self.way_back.before_run(uses)
            base_rows.warn_if_ungoverned(uses, self._tables_of_ids)
            chosen = saved_layouts.choose(uses)
            more.update((self.private.output(each), value) for each, value in chosen.items())
        if self._run_feeds or self._user.lowering.has_messages:
            idle = self._cuts(fed, (*fetched, *targeted))
            more.update((self.private.output(gate), empty) for gate, empty in idle.items())
        return {**feeds, **more} if more else feeds

    def _hold_folders(self, uses: Iterable[tuple[checkpoint_uses.CheckpointUse, str]]) -> None:
        """Those that it saves to. Until its first save, a trainer may save to any that it read."""
        for use, prefix in uses:
            if use.tables and (use.saves or self._trains):
                self.folders.add(os.path.dirname(prefix))
            if use.tables and use.saves:
                self._saved_to.add(os.path.dirname(prefix))
                self.folders.release(but=self._saved_to)

    def prepare_partial_run(self, feeds: dict[Any, Any], fetches: list[Any]) -> None:
        fetched = list(map(name_of, fetches))
        fed = list(map(name_of, feeds))
        self._check_fixed_feeds(fed, fetched)
        self._check_old_values(fed, fetched, ())
        if inside := self.detours.first_inside(fed):
            raise ValueError(f"tfra_compat: {inside} cannot be fed to partial_run: {REASON}")
        if self._user.lowering.has_messages and self._user.lowering.gates([], fetched, {}):
            raise ValueError(
                "tfra_compat: partial_run could wait for ever for lookups that travel to a "
                "parameter server together. install(fuse=False) sends them apart"
            )

    def prepare_callable(self, options: Any) -> dict[Tensor, np.ndarray]:
        """Checks a callable's options, and adds its detours. Returns what else it must feed."""
        links = options.tensor_connection
        fed, fetched = (
            tuple(str(Tensor.parse(name)) for name in names)
            for names in (
                [*options.feed, *(link.to_tensor for link in links)],
                [*options.fetch, *(link.from_tensor for link in links)],
            )
        )
        self._check_fixed_feeds(fed, fetched)
        self._check_old_values(fed, fetched, options.target)
        connect(options, self.detours.of_run(fed))
        return self._cuts(fed, (*fetched, *options.target))

    def _check_fixed_feeds(self, feeds: Sequence[str], fetches: Iterable[str]) -> None:
        self._claims.announce()
        self.check(feeds, fetches)
        for name in filter(self._feed_aliases.__contains__, feeds):
            raise ValueError(
                f"tfra_compat: {name} is the initial value of a swapped table. "
                "Feed it through Session.run or Variable.load"
            )

    def _find_cuts(
        self, feeds: tuple[str, ...], wanted: tuple[str, ...]
    ) -> dict[Tensor, np.ndarray]:
        """The values that stand in for what a run does not need."""
        lowering, cuts = self._user.lowering, {}
        needed = lowering.executed(feeds, wanted) if self._run_feeds else set()
        for feed in self._run_feeds.values():
            if feed.node in needed:
                cuts.update(feed.without_ops if needed.isdisjoint(feed.ops) else feed.with_ops)
        fed, detours = [*feeds, *map(str, cuts)], self.detours.of_run(feeds)
        for gate in lowering.gates(fed, wanted, detours) if lowering.has_messages else ():
            if not gate.is_needed:
                cuts[gate.tensor] = np.empty(0, tf.as_dtype(gate.dtype).as_numpy_dtype)
        return cuts


def _by_name(by_tensor: dict[Tensor, Any]) -> dict[str, Any]:
    return {str(tensor): value for tensor, value in by_tensor.items()}


def name_of(output: Any) -> str:
    return f"{c_api.TF_OperationName(output.oper)}:{output.index}"
