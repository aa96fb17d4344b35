"""Marks the lookups and updates of tables in Redis, so that they wait on threads of their own."""

from __future__ import annotations

from tfra_compat.graph import accesses
from tfra_compat.lowering.core.context import Context


def mark(context: Context) -> None:
    remote = {name for name, table in context.swapped.items() if table.options.storage.is_redis}
    if not remote:
        return
    for node, _, table in accesses.row_accesses(context.graph):
        if table in remote:
            context.graph.put(node.with_attrs(remote=True))
