"""Tells tables that are keyed by ids what to do with an id outside their declared rows.

Only the process that holds a table knows whether it has a GPU, and only a restore knows how the
table was trained. So where the user has not chosen, the kernels do: see kernels/table/id_range.h.
"""

from __future__ import annotations

import functools

import tensorflow.compat.v1 as tf

from tfra_compat.graph.families import is_training_op
from tfra_compat.internals import get_registered_kernels_for_op
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table, is_lookup


def lower(context: Context) -> None:
    graph = context.graph
    tables = {name: table for name, table in context.swapped.items() if name not in context.wide}
    for table in tables.values():
        # Who says that negative ids are real keys does not pad with large ones.
        mode = table.options.out_of_range or ("key" if table.options.negative_ids else "")
        on_gpu = not mode and _stock_prefers_gpu(context, table)
        why = "" if mode else context.outlook.needs(table.name).declared_rows
        attrs = {"out_of_range": mode, "stock_prefers_gpu": on_gpu, "why_bounded": why}
        for name in table.columns:
            graph.put(graph[context.root(name)].with_attrs(**attrs))
    for route in graph.of_type("TfraCompatRoute"):
        routed = tables.get(route.attr("table_name").s.decode())
        if routed and routed.options.out_of_range == "error":
            negative = not routed.options.negative_ids
            graph.put(route.with_attrs(refuses_large_ids=True, refuses_negative_ids=negative))


def _stock_prefers_gpu(context: Context, table: Table) -> bool:
    """Whether TensorFlow would place a lookup on a GPU, if its task has one."""
    graph = context.source
    uses = [use for shard in table.shards for use in shard.uses]
    # An update runs where the variable is, so one that only a CPU can do keeps the variable there.
    updates = (graph[use.node] for use in uses if use.direct)
    is_on_cpu = any(_is_cpu(shard.node.device) for shard in table.shards) or any(
        is_training_op(node) and not _has_gpu_kernel(node.op, table.dtype) for node in updates
    )
    for use in uses:
        if is_lookup(graph, use):
            node = graph[use.node]
            # A gather from the variable's value may run elsewhere, on a copy.
            is_beside = use.direct or bool(node.colocation())
            if not (is_on_cpu if is_beside else _is_cpu(node.device)):
                return True
    return False


def _is_cpu(device: str) -> bool:
    return bool(tf.DeviceSpec.from_string(device).device_type == "CPU")


@functools.cache
def _has_gpu_kernel(op: str, dtype: int) -> bool:
    return any(
        kernel.device_type == "GPU"
        and all(
            dtype in each.allowed_values.list.type for each in kernel.constraint if each.name == "T"
        )
        for kernel in get_registered_kernels_for_op(op).kernel
    )
