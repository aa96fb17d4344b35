"""Tells restores which tables may take a checkpoint that has fewer rows than they declare.

Stock TensorFlow refuses that, and so guards against ids that have changed their meaning with the
size. A table gives up the guard only where the graph shows nothing that would renumber them.
"""

from __future__ import annotations

from collections.abc import Iterator

from tfra_compat.checkpoints.key_fields import CROSSES, STRING_HASHES
from tfra_compat.graph import functions, key_flow
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import BOOL, INT32, INT64, TABLE_DTYPES, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import origins
from tfra_compat.lowering.keys.origins import Way
from tfra_compat.lowering.keys.widening import Widening
from tfra_compat.lowering.uses.resharding import NEVER

_HASHES = {*STRING_HASHES, *CROSSES, "FloorMod", "Mod", "TruncateMod", "BitwiseAnd"}
_LISTS = {"Bucketize", "LookupTableFind", "LookupTableFindV2", "LowerBound", "UpperBound"}
_ARITHMETIC = {
    *origins.SUMS,
    *("AddN", "Mul", "Div", "DivNoNan", "FloorDiv", "RealDiv", "TruncateDiv"),
    *("BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
}
# Their integer inputs say how many ids there are, and not which.
_SHAPED = {*key_flow.SHAPE_OPS, "Fill", "ZerosLike"}


def lower(context: Context, widening: Widening) -> None:
    graph = context.graph
    reasons = {
        name: _why_fixed_size(context, table, widening) for name, table in context.swapped.items()
    }
    # The graph with which an export sums a table comes with such ops of its own.
    for node in (each for each in graph.of_type("TfraCompatRestore") if each.name in graph.changed):
        handles = node.inputs[1 : 1 + node.attr("N").i]
        why = [reasons[context.table_of(each).name] for each in handles]
        graph.put(node.with_attrs(why_fixed_size=why))
    context.restores = [
        each._replace(may_grow=each.switch is not None and reasons.get(each.table.name) == "")
        for each in context.restores
    ]


def _why_fixed_size(context: Context, table: Table, widening: Widening) -> str:
    if table.name in context.wide:
        return "It has no hash buckets"  # The kernel, which knows that too, says more.
    if table.options.reshard == NEVER:
        return "Under reshard='never' its ids may be positions, which move with the size"
    graph, way = context.graph, widening.ways[table.name]
    ids = [node.inputs[position] for node, position in widening.accesses[table.name]]
    tensors = sorted(walk(ids, lambda each: _earlier(context, way, each)))
    hashes = [each.node for each in tensors if graph[each].op in _HASHES]
    if why := context.why_buckets.get(table.name) or (hashes and graph.describe(hashes[0])):
        return (
            f"It keeps its hash buckets ({why}), and another number of them would give values each "
            "other's rows. Once its buckets are removed it need not grow any more: each value then "
            "has a row of its own, whatever size is declared. Declare the saved size again"
        )
    for tensor in tensors:
        where = graph.describe(tensor.node) if graph[tensor].op in _LISTS | _ARITHMETIC else ""
        if where and not _masked(context.graph, tensor):
            return (
                f"Its ids come from {where}, so they may have changed their meaning with the size. "
                "To keep the rows of a vocabulary's words, warm-start it with a VocabInfo"
            )
    return ""


def _earlier(context: Context, way: Way, tensor: Tensor) -> Iterator[Tensor]:
    graph, node = context.graph, context.graph[tensor]
    if moved := _masked(graph, tensor) or way.sources(tensor):
        yield from moved
    elif functions.is_call(graph, node):
        functions.expand(graph, node)
        yield from (each.inputs[0] for each in functions.results(graph, node, tensor.port))
    elif queued := key_flow.enqueued(graph, tensor):
        yield from queued
    elif node.op not in _SHAPED:
        # Ids can be rounded from floats. Those that a model picks, as with ArgMax, are not.
        is_rounded = node.op == "Cast" or graph.dtype(tensor) in TABLE_DTYPES
        kinds = (INT32, INT64, *(TABLE_DTYPES if is_rounded else ()))
        yield from (each for each in node.inputs if graph.dtype(each) in kinds)
    for supply in context.datasets.pipelines.supplies(tensor).values():
        yield from supply.inlets


def _masked(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The ids in a product with flags, which pads some and leaves the others as they are."""
    factors = graph[tensor].inputs if graph[tensor].op == "Mul" else ()
    ids = [e for e in factors if graph[e].op != "Cast" or graph[e].attr("SrcT").type != BOOL]
    return ids if len(ids) == 1 else []
