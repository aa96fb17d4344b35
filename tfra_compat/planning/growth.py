"""Reads the rows and the memory of a Session's tables, and adds no op to the user's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import Tensor
from tfra_compat.internals import BaseSession
from tfra_compat.patches.lowered_graph import LoweredGraph
from tfra_compat.records import COUNTS


class Size(NamedTuple):
    rows: int = 0
    bytes: int = 0


class Gauge:
    def __init__(self, lowered: LoweredGraph) -> None:
        private = lowered.private
        # A shard is named after its weights, and counts its slots too.
        shards = [
            node
            for node in private.graph.as_graph_def().node
            if node.op == "TfraCompatColumn" and node.attr["shared_name"] == node.attr["shard_name"]
        ]
        counters = [
            tf.NodeDef(name=derived_name(e.name, "gauge"), op="TfraCompatCounters", input=[e.name])
            for e in shards
        ]
        private.extend(tf.GraphDef(node=counters, versions=private.graph.graph_def_versions))
        self._outputs = [private.output(Tensor(each.name)) for each in counters]
        self._tables = [each.attr["table_name"].s.decode() for each in shards]

    def read(self, session: BaseSession) -> dict[str, Size]:
        sizes: dict[str, Size] = {}
        if self._outputs:
            session._extend_graph()
            values = BaseSession._call_tf_sessionrun(session, None, {}, self._outputs, [], None)
            for name, counts in zip(self._tables, values):
                rows, size = (int(counts[COUNTS.index(each)]) for each in Size._fields)
                others = sizes.get(name, Size())
                sizes[name] = Size(others.rows + rows, others.bytes + size)
        return sizes


def new_rows_per_step(sizes: Sequence[Size]) -> float | None:
    """Over the last quarter of the steps. `sizes` has the table's after each."""
    span = min(max(1, len(sizes) // 4), len(sizes) - 1)
    return (sizes[-1].rows - sizes[-1 - span].rows) / span if span > 0 else None
