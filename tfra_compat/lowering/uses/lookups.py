"""Lowers the ops that read rows, and those that only ask about a variable."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from tfra_compat.graph import families
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table, is_lookup
from tfra_compat.lowering.restate import segments

_SAVED_FOR_GRADIENT = ("_Arg", "OptionalGetValue", "StackPopV2", "TensorListPopBack")
SHAPE_OPS = ("Rank", "Shape", "Size", "VariableShape", "OnesLike", "ZerosLike")


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    for use in uses:
        node = context.source[use.node]
        if is_lookup(context.source, use):
            lower = _lower_lookup
        elif node.op in SHAPE_OPS and table.holds(use):
            lower = _lower_shape
        elif node.op in ("VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead"):
            lower = _lower_state
        else:
            continue
        yield Rewrite([use], functools.partial(lower, context, table, node))


def _lower_lookup(context: Context, table: Table, node: Node) -> None:
    graph = context.graph
    params, ids = node.inputs[:2]
    attrs: dict[str, Any] = {"dtype": table.dtype, "row_shape": table.row_shape}
    attrs["nd"] = node.op.endswith("Nd")
    if node.op.startswith("Resource"):
        graph.replace(node, "TfraCompatFind", params, ids, **attrs)
        return
    if node.op in families.SEGMENT_OPS:
        ids = graph.add(node, "ids", "TfraCompatSortedUnique", ids)
    parts = context.aliases.of[params].parts
    if len(parts) == 1:
        # The op itself may be on a worker, and only the rows should go there.
        handle, device = context.handle(params), context.device(parts[0])
        rows = graph.add(node, "rows", "TfraCompatFind", handle, ids, device=device, **attrs)
    else:
        rows = _find_in_concatenation(context, table, node, ids)
    if node.op in families.SEGMENT_OPS:
        combine = node.with_input(0, rows).with_input(1, Tensor(ids.node, 1))
        graph.put(combine.with_attrs(Tidx=INT32))
    else:
        graph.replace(node, "Identity", rows)


def _find_in_concatenation(context: Context, table: Table, node: Node, ids: Tensor) -> Tensor:
    graph = context.graph
    add = functools.partial(graph.add, node)
    parts = context.aliases.of[node.inputs[0]].parts
    handles = context.handles(node.inputs[0])
    part_rows = [context.aliases.variables[part].shape[0] for part in parts]
    options = [context.tables[part].options for part in parts]
    route = add(
        "route",
        "TfraCompatRouteConcatenated",
        ids,
        part_rows=part_rows,
        table_name=table.name,
        checks_range=any(each.out_of_range != "zeros" or each.negative_ids for each in options),
    )
    graph.wait_for(route.node, node.controls)

    def constant(role: str, value: object) -> Tensor:
        return graph.add_constant(node, role, value, INT32, handles[0])

    def split(role: str, values: Tensor) -> list[Tensor]:
        splits = add(role, "DynamicPartition", values, route, num_partitions=len(parts))
        return graph.outputs(graph[splits])

    shape = add("shape", "Shape", ids)
    counted = add(
        "count", "Range", constant("zero", 0), add("size", "Size", ids), constant("one", 1)
    )
    positions = split("split_positions", add("positions", "Reshape", counted, shape))
    indices = split("split_indices", Tensor(route.node, 1))
    rows = [
        context.read(node, f"rows_{number}", "TfraCompatFind", *each)
        for number, each in enumerate(zip(parts, handles, indices))
    ]
    stitched = add("stitch", "ParallelDynamicStitch", positions, rows)
    row_shape = constant("row_shape", list(table.row_shape))
    whole_shape = context.join(node, "rows_shape", [shape, row_shape], handles[0])
    return add("rows", "Reshape", stitched, whole_shape)


def _lower_shape(context: Context, table: Table, node: Node) -> None:
    graph = context.graph
    parts = context.aliases.of[node.inputs[0]].parts
    shape = [sum(context.aliases.variables[part].shape[0] for part in parts), *table.row_shape]
    value = {"Rank": len(shape), "Size": math.prod(shape)}.get(node.op, shape)
    # Through an Identity, so that the value lives only in the branch that the handle is in.
    frame = graph.add(node, "frame", "Identity", context.handles(node.inputs[0])[0], device="")
    dtype = context.source.dtype(Tensor(node.name))
    if node.op.endswith("Like"):
        element = graph.add_constant(node, "value", int(node.op == "OnesLike"), dtype, frame)
        graph.replace(node, "Fill", graph.add_constant(node, "shape", shape, INT64, frame), element)
    else:
        graph.replace(node, "Identity", graph.add_constant(node, "value", value, dtype, frame))


def _lower_state(context: Context, table: Table, node: Node) -> None:
    # DisableCopyOnRead has no work left, and this is the cheapest op that takes a handle.
    context.graph.replace(node, "TfraCompatIsInitialized", context.handle(node.inputs[0]))


def lift_range_checks(context: Context) -> None:
    """Those in the gradients of the one-part sparse lookups that were lowered."""
    graph, source = context.graph, context.source
    stock = (source[name] for name in graph.changed if name in source.nodes)
    lowered = {
        node.inputs[1]
        for node in stock
        if node.op in families.SEGMENT_OPS and context.is_swapped(node.inputs[0])
    }
    for node in graph.of_type(*segments.GRADIENTS) if lowered else ():
        # In the gradient of a loop or branch, the ids come back under another name.
        if node.inputs[1] in lowered or graph[node.inputs[1]].op in _SAVED_FOR_GRADIENT:
            segments.lift_range_check(graph, node)
