"""Turns the patches on and off, and holds the options that they run under."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.native import storages
from tfra_compat.options import Options
from tfra_compat.patches import (
    by_value,
    checkpoint_reader,
    cluster,
    export,
    ledger,
    look_ahead,
    lookups,
    monitoring,
    removed,
    report,
    session,
    slim,
    warm_start,
    way_back,
)
from tfra_compat.patches.lowered_graph import LoweredGraph
from tfra_compat.records import TableRecord

_GROUP = "tables"
_options = Options.create()


def install(options: Options) -> None:
    global _options
    for _, table_options in options.tables:
        storages.prepare(table_options.storage)
    if not is_installed():
        with removed.brought_back():
            ledger.apply(_GROUP, _patches())
        report.start()
    else:
        report.warn_of_dropped_options(_options, options)
    _options = options


def _patches() -> list[ledger.Patch]:
    return [
        *session.patches(lambda: _options),
        *lookups.patches(lambda: _options),
        *look_ahead.patches(),
        *by_value.patches(),
        *slim.patches(),
        *export.patches(lambda: _options),
        *checkpoint_reader.patches(),
        *warm_start.patches(),
        *way_back.patches(),
        *cluster.patches(),
        *monitoring.patches(),
    ]


def uninstall() -> None:
    ledger.undo(_GROUP)


def current_options() -> Options:
    return _options


def is_installed() -> bool:
    return _GROUP in ledger.active()


def explain(graph: tf.Graph | None) -> list[TableRecord]:
    graph = tf.get_default_graph() if graph is None else graph
    if not isinstance(graph, tf.Graph):
        raise TypeError(f"explain takes a tf.Graph, not {graph!r}")
    if lowered := session.running(graph):
        return lowered.explain()
    records = LoweredGraph(graph, _options).explain()
    if is_installed() and not session.runs_unswapped(graph):
        return records
    reason = session.OPENED_TOO_EARLY if is_installed() else "install() was not called"
    return [TableRecord(each.name, False, False, reason, each.mode) for each in records]
