"""What a table's decision needs beyond its own graph: its checkpoint, and the job's other modes.

Training may store only what the other graphs of its job can restore. A checkpoint that is already
past that point outranks them, since it has to go on resuming.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, SavedTable
from tfra_compat.checkpoints.key_fields import KeyField
from tfra_compat.graph import constants
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.patterns import restored_value
from tfra_compat.lowering.discover.tables import Table


class Needs(NamedTuple):
    """Why a graph cannot use every checkpoint of a variable. Empty where it can."""

    # It cannot use rows that are keyed by whole hashes.
    buckets: str = ""
    # It cannot use rows beyond the declared ones.
    declared_rows: str = ""
    # By partition strategy, why it cannot use a table that was split by the other one.
    mod: str = ""
    div: str = ""
    # How it makes keys, if it removes the buckets: each field, with the mode that has it.
    fields: tuple[tuple[str, KeyField], ...] = ()

    def beside(self, other: Needs, mode: str) -> Needs:
        """With those of another mode added. The first reason for each need stays."""
        pairs = zip(self[:-1], other[:-1])
        buckets, rows, mod, div = (old or (new and f"in {mode}, {new}") for old, new in pairs)
        fields = (*self.fields, *((mode, each) for _, each in other.fields))
        return Needs(buckets, rows, mod, div, fields)


@dataclasses.dataclass(frozen=True)
class Outlook:
    """The functions are slow, and are called only if a decision depends on them."""

    # What the job's other graphs need of a variable, by its name.
    needs: Callable[[str], Needs] = lambda name: Needs()
    # The checkpoint that the job resumes from, which a worker knows without restoring it.
    resumed: Callable[[], str | None] = lambda: None
    # The names of tensors that the program is known to fetch.
    outputs: Container[str] = ()
    # The ops that `input_fn` made. An export has others in their place, which no graph shows yet.
    inputs: Container[str] = ()
    # Of the run that the graph is lowered for, by tensor name. A Saver feeds its checkpoint.
    feeds: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def has_lost_buckets(self, graph: Graph, table: Table) -> bool:
        saved = self.saved(graph, table)
        return saved is not None and saved.wide

    def saved(self, graph: Graph, table: Table) -> SavedTable | None:
        """The rows that the table starts from, if they were saved as a table."""
        for prefix, name in self._sources(graph, table):
            # The restore will say what is wrong with a damaged checkpoint.
            with contextlib.suppress(tf.errors.OpError, ValueError):
                checkpoint = self._open(prefix)
                if name in checkpoint.table_names:
                    return checkpoint.table(name)
                if name in checkpoint.static_names:
                    return None
        return None

    @functools.cached_property
    def _open(self) -> Callable[[str], Checkpoint]:
        """Reads each index once. Every lowering has an Outlook of its own, so none goes stale."""
        return functools.cache(Checkpoint)

    def _sources(self, graph: Graph, table: Table) -> Iterator[tuple[str, str]]:
        """Checkpoints and the table's name in each. A resumed job ignores its warm start."""
        restores = list(_restores(graph, table))
        for prefix, name in restores:
            if str(prefix) in self.feeds:
                yield _text(self.feeds[str(prefix)]), name
        if resumed := self.resumed():
            yield resumed, table.name
        for prefix, name in restores:
            if (fixed := constants.value_of(graph, prefix)) is not None:
                yield _text(fixed), name


def _restores(graph: Graph, table: Table) -> Iterator[tuple[Tensor, str]]:
    """For each op that restores the table's first partition, the path and the name it reads."""
    for node in (graph[use.node] for use in table.shards[0].uses if use.direct):
        if node.op in ASSIGNS and (found := restored_value(graph, node)):
            value, _ = found
            prefix, names, _ = graph[value].inputs
            if (listed := constants.value_of(graph, names)) is not None:
                yield prefix, _text(listed[value.port])


def _text(value: Any) -> str:
    return str(tf.compat.as_str_any(np.asarray(value, object).item()))
