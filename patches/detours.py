"""Runs the stock ops of fused chains, for the runs that feed a tensor inside one.

A callable can connect one tensor in place of another, and is otherwise a run like any other: it
shares the Session's variables, iterators and random state. So the other runs pay nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Tensor
from tfra_compat.internals import CallableOptions, c_api, c_api_util
from tfra_compat.patches.ledger import require_names


def require_internals() -> None:
    require_names(c_api, ["TF_GetBuffer", "TF_SessionMakeCallable", "TF_SessionRunCallable"])


class Detours:
    def __init__(self) -> None:
        # The C API's Session, once that is open.
        self.c_session: Any = None
        self._inside: set[str] = set()
        self._detours: dict[Tensor, Tensor] = {}
        # By their options. Like what a Session prepares for a run, they last until it is closed.
        self._callables: dict[bytes, int] = {}

    def update(self, graph: Graph) -> None:
        # Other threads may be reading it.
        self._detours = {**graph.detours, **self._detours}
        self._inside.update(map(str, graph.inside_fusions))

    def first_inside(self, feeds: Iterable[str]) -> str | None:
        return next(filter(self._inside.__contains__, feeds), None) if self._inside else None

    def of_run(self, feeds: Iterable[str]) -> Mapping[Tensor, Tensor]:
        """By output of a fused op, the tensor that a run with these feeds takes instead."""
        return self._detours if self.first_inside(feeds) else {}

    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        targets: Sequence[str],
        options: Any,
        metadata: Any,
    ) -> Any:
        """`options` and `metadata` are buffers of the C API, or None."""
        wanted = CallableOptions(feed=feeds, fetch=fetches, target=targets)
        if options:
            wanted.run_options.ParseFromString(c_api.TF_GetBuffer(options))
        connect(wanted, self._detours)
        key = wanted.SerializeToString()
        if key not in self._callables:
            with c_api_util.tf_buffer(key) as buffer:
                self._callables[key] = c_api.TF_SessionMakeCallable(self.c_session, buffer)
        values = tuple(feeds.values())
        return c_api.TF_SessionRunCallable(self.c_session, self._callables[key], values, metadata)


def connect(options: Any, detours: Mapping[Tensor, Tensor]) -> None:
    for fused, stock in detours.items():
        options.tensor_connection.add(from_tensor=str(stock), to_tensor=str(fused))
