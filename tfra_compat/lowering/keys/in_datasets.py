"""The crossing by which ids that are hashed inside tf.data reach the model.

It is taken on request. A program that hashes in its input may get bucket ids from its serving
clients, which no training graph shows. The twin travels as one more component of the dataset.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tfra_compat.checkpoints.key_fields import MODULO, STRING_HASHES
from tfra_compat.graph import functions, key_flow
from tfra_compat.graph.nodes import INT32, INT64, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.datasets.ops import Extra
from tfra_compat.lowering.datasets.pipelines import Supply
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import buckets


class Verdict(NamedTuple):
    """On a tensor that may leave a dataset.

    Attributes:
      sources: By each tensor that it gets ids from, the initializer that came after the iterator's
        first run and brought that tensor. Empty for all others.
      obstacle: Why the table must keep its buckets.
      offer: How to remove buckets that may just as well be plain ids.
    """

    sources: Mapping[Tensor, str] = {}
    obstacle: str = ""
    offer: str = ""


def sources(context: Context, table: Table, tensor: Tensor) -> list[Tensor]:
    found = list(judge(context, table, tensor).sources)
    context.datasets.pipelines.infer_shapes(found)
    return found


def carry(context: Context, tensor: Tensor, name: str, twin: Callable[[Tensor], Tensor]) -> None:
    graph, node = context.graph, context.graph[tensor]
    extra = context.datasets.carry(tensor, _label(name), twin)
    graph.put(graph.make(name, "Identity", [extra], node.device, T=INT64), node)
    # The variant that holds a sparse tensor has the same ids.
    graph.unfeedable[context.datasets.pipelines.encoded(tensor)] = graph.unfeedable[tensor]


def is_too_late(context: Context, tensor: Tensor, name: str) -> bool:
    """Whether a Session already runs the tensor's iterator without the twin called `name`."""
    pipelines = context.datasets.pipelines
    outlet = pipelines.encoded(tensor)
    iterator = pipelines.iterator_of(outlet)
    record = iterator and pipelines.iterators.family_of(iterator).record
    return bool(record and Extra(outlet.port, _label(name)) not in record.extras)


def _label(name: str) -> str:
    return name.rpartition("/TfraCompat/")[2].partition("/")[0]


def judge(context: Context, table: Table, tensor: Tensor) -> Verdict:
    pipelines = context.datasets.pipelines
    if not pipelines.supplies(tensor):
        return _uninitialized(context, table, tensor)
    counts = _hashes(context, tensor)
    if not counts:
        return Verdict()
    if not _are_wanted(context, table, counts):
        return _unwanted(context, table, counts)

    outlet, obstacle = pipelines.encoded(tensor), ""
    found: dict[Tensor, str] = {}
    iterator = pipelines.iterator_of(outlet)
    family = iterator and pipelines.iterators.family_of(iterator)
    if family and not family.record:
        obstacle = pipelines.iterators.why_fixed(family)
    supplies = pipelines.supplies(tensor, of_relatives=True)
    first = family.record.initializers if family and family.record else supplies
    for name in sorted(supplies, key=lambda each: each not in first):
        why = _why_not(context, supplies[name])
        if why and name not in first:
            context.datasets.leave_out(name, outlet.port, _late(table, why))
            continue
        obstacle = obstacle or why
        for each in (*supplies[name].inlets, *supplies[name].paddings):
            found.setdefault(each, "" if name in first else name)
    if obstacle:
        return Verdict(obstacle=f"its ids are hashed inside tf.data, and {obstacle}")
    return Verdict(found)


def _uninitialized(context: Context, table: Table, tensor: Tensor) -> Verdict:
    """An iterator with no dataset yet. Any hash in a function may turn out to be behind it."""
    graph, pipelines = context.graph, context.datasets.pipelines
    iterator = pipelines.iterator_of(pipelines.encoded(tensor))
    nodes = (each for function in graph.functions.values() for each in function.node_def)
    is_asked = table.options.keep_buckets is False
    if iterator and is_asked and any(each.op in STRING_HASHES for each in nodes):
        where = graph.describe(iterator.node.name)
        return Verdict(obstacle=f"{where} has no dataset yet. Give it one before the first run")
    return Verdict()


def _late(table: Table, why: str) -> str:
    return (
        f"the table '{table.name}' lost its buckets before this op was added to the graph, and "
        f"{why}. Build the whole graph before the first run, or use keep_buckets=True"
    )


def _why_not(context: Context, supply: Supply) -> str:
    """Ids that were put into buckets elsewhere would read rows that training has left."""
    plain = [each.node for each in supply.inlets if not _hashes(context, each)]
    for name in (*supply.sources, *plain):
        where = context.graph.describe(context.graph.skip_identities(Tensor(name)).node)
        return f"the same component also gets values from {where}, which are no hashes"
    return supply.obstacle


def _are_wanted(context: Context, table: Table, counts: Mapping[Tensor, set[int]]) -> bool:
    """Rows that were trained outrank the options."""
    graph, options = context.graph, table.options
    if options.keep_buckets is False:
        periods = set(options.periods or ())
        if any(graph[each].op != MODULO or counts[each] - periods for each in counts):
            return True
    if choice := context.decided.get(table.name):
        is_wide, fields = choice.wide, choice.fields
    else:
        saved = None if options.keep_buckets else context.outlook.saved(context.source, table)
        is_wide, fields = (saved.wide, saved.key_fields) if saved else (False, frozenset())
    made = {(graph[each].op, count) for each in counts for count in counts[each]}
    if is_wide and not fields:
        return any(count == table.rows for _, count in made)
    return any((each.kind, each.buckets) in made for each in fields)


def _unwanted(context: Context, table: Table, counts: Mapping[Tensor, set[int]]) -> Verdict:
    graph, options = context.graph, table.options
    fitting = [each for each in counts if min(counts[each]) <= table.rows]
    strings = [each for each in fitting if graph[each].op in STRING_HASHES]
    if not fitting or options.keep_buckets is False:
        return Verdict()
    where = graph.describe((strings or fitting)[0].node)
    why = f"keep_buckets=False would remove those of {where}, inside tf.data"
    why = "keep_buckets=True" if options.keep_buckets else why
    return Verdict(obstacle=why) if strings else Verdict(offer=why)


def _hashes(context: Context, ids: Tensor) -> dict[Tensor, set[int]]:
    """The nearest buckets that the ids are computed from, in whatever way, and their numbers."""
    graph, pipelines = context.graph, context.datasets.pipelines

    def onward(tensor: Tensor) -> Iterator[Tensor]:
        node = graph[tensor]
        if buckets.counts(graph, tensor) is not None or node.op in key_flow.SHAPE_OPS:
            return
        for supply in pipelines.supplies(tensor).values():
            yield from supply.inlets
        if functions.is_call(graph, node):
            functions.expand(graph, node)
            yield from (each.inputs[0] for each in functions.results(graph, node, tensor.port))
        if functions.is_loop(node) or not functions.is_call(graph, node):
            yield from (each for each in node.inputs if graph.dtype(each) in (INT32, INT64))

    found = ((each, buckets.counts(graph, each)) for each in sorted(walk([ids], onward)))
    return {each: set(counts.flat) for each, counts in found if counts is not None}
