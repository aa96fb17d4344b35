"""Marks the lookups and updates of tables in Redis, so that they wait on threads of their own."""

from __future__ import annotations

from tfra_compat.lowering import accesses
from tfra_compat.lowering.columns import Columns


def mark(columns: Columns) -> None:
    remote = {table.name for table in columns.tables.values() if table.options.storage.is_redis}
    if not remote:
        return
    for node, _, table in accesses.row_accesses(columns.graph):
        if table in remote:
            columns.graph.put(node.with_attrs(remote=True))
