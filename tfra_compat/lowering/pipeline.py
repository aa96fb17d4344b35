"""The passes in their order. Each takes the Context, and edits its graph."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping

from tfra_compat.graph.graph import Graph
from tfra_compat.lowering import dump
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.lowering.decide import swapping
from tfra_compat.lowering.fuse import bags, distinct_ids, fusion, slices, transfers
from tfra_compat.lowering.keys import bucket_removal, by_value, negative_ids, out_of_range
from tfra_compat.lowering.runtime import (
    agreement,
    expiry,
    gpu,
    half_synchronous,
    monitoring,
    placement,
    publishing,
    remote,
)
from tfra_compat.lowering.uses import lookups, restoring, saving, table_calls, values, vocabularies
from tfra_compat.options import Options

Pass = Callable[[Context], None]

_SWAP = (
    swapping.swap_tables,
    table_calls.refuse_on_static,
    saving.lower,
    restoring.lower,
    vocabularies.lower,
    values.read_declared_rows,
    lookups.lift_range_checks,
    fusion.sum_in_updates,
    negative_ids.keep_negative_ids,
    by_value.find_fields,
)
_CLOSE = (
    values.wait_for_handles,
    placement.move_slots_to_their_weights,
    placement.keep_on_host,
    values.close_functions,
)
_LATE_FUSIONS = (
    fusion.prepare_ids,
    bags.fuse,
    distinct_ids.send_once,
    transfers.pack,
    slices.read_in_place,
)
_FUSIONS = {fusion.sum_in_updates, *_LATE_FUSIONS}

# After these, every table's decision is known.
DECISIONS = (*_SWAP, bucket_removal.remove_where_safe)
SESSION = (
    *DECISIONS,
    by_value.lower,
    out_of_range.lower,
    agreement.enforce,
    half_synchronous.lower,
    expiry.lower,
    monitoring.add_summaries,
    remote.mark,
    publishing.lower,
    *_CLOSE,
    *_LATE_FUSIONS,
    gpu.lower,
)
EXPORT = (*_SWAP, bucket_removal.remove_as_saved, by_value.lower, out_of_range.lower, *_CLOSE)


def run(context: Context, passes: Iterable[Pass]) -> Context:
    write = dump.writer(context)
    for each in passes:
        if context.options.fuse or each not in _FUSIONS:
            each(context)
            write(f"{each.__module__.rpartition('.')[2]}.{each.__name__}")
    return context


def lower_for_export(graph: Graph, options: Options, saved: Mapping[str, Choice]) -> Graph:
    """Swaps the tables in `saved` as it says, and no others."""
    include = tuple(re.compile(rf"\A{re.escape(name)}\Z") for name in saved)
    options = dataclasses.replace(options, include=include, exclude=())
    return run(Context(graph, options, decided=saved), EXPORT).graph
