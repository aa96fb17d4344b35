"""Removes hash buckets, unless that would move a model's results or its job could not use it.

The exceptions decide only what the user's options leave open.
"""

from __future__ import annotations

from tfra_compat.checkpoints import key_fields
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Obstacle
from tfra_compat.lowering.keys import growth, unique_uses, wide_ids
from tfra_compat.lowering.keys.flows import Flow
from tfra_compat.lowering.keys.unique_uses import UniqueUses
from tfra_compat.lowering.keys.widening import Widening

# By table, and then by the name of the Unique.
_Uniques = dict[str, dict[str, UniqueUses]]


def remove_where_safe(context: Context) -> None:
    describe, outlook, widening = context.source.describe, context.outlook, Widening(context)
    flows, uniques, reasons = widening.flows, _uniques(context, widening), {}
    for name, found in uniques.items():
        table = context.swapped[name]
        obstacles = [
            Obstacle(f"{describe(node)} depends on which ids {describe(unique)} finds equal", node)
            for unique, uses in found.items()
            for node in uses.dependents
        ]
        if name in context.decided:
            widening.refusals += [(table, each) for each in obstacles]
            continue
        reason = obstacles[0].reason if obstacles else _why_other_modes_cannot(context, flows[name])
        if reason and not outlook.has_lost_buckets(context.source, table):
            reasons[name] = reason
    widening.keep_buckets(reasons)
    _remove(context, widening, uniques)


def _why_other_modes_cannot(context: Context, flow: Flow) -> str:
    needs, own = context.outlook.needs(flow.table.name), flow.fields.all
    misfits = (
        f"in {mode}, {why}"
        for mode, field in needs.fields
        if not (field.is_hashed and key_fields.stays_plain(field, own))
        and (why := key_fields.misfit(field, own, flow.table.rows))
    )
    return needs.buckets or next(misfits, "")


def remove_as_saved(context: Context) -> None:
    """An export serves each table as it was trained."""
    widening = Widening(context)
    _remove(context, widening, _uniques(context, widening))


def _uniques(context: Context, widening: Widening) -> _Uniques:
    return {
        name: unique_uses.on_the_way(
            context.source, context.graph, _on_the_way(flow), context.outlook.outputs
        )
        for name, flow in widening.flows.items()
        if context.swapped[name].options.keep_buckets is None
    }


def _on_the_way(flow: Flow) -> list[Tensor]:
    """Those that a hash reaches. A guard changes no id that a table accepts."""
    later = set(walk(flow.fields.removed, flow.later.__getitem__))
    return sorted(each for each in flow.regrouped if each in later or each not in flow.recipes)


def _remove(context: Context, widening: Widening, uniques: _Uniques) -> None:
    context.wide, context.why_buckets = set(widening.flows), widening.reasons
    context.trained, context.listed_ids = widening.trained, widening.listed_ids
    for name, flow in widening.flows.items():
        context.why_buckets[name] = next(iter(flow.fields.offers.values()), "")
    for name in filter(context.wide.__contains__, uniques):
        reason = (
            f"it describes the distinct ids of the table '{name}', which are no longer buckets. "
            "keep_buckets=True keeps the buckets"
        )
        for uses in uniques[name].values():
            # With dependents, it was trained that way or they are refused.
            if not uses.dependents:
                context.graph.unfetchable.update(dict.fromkeys(uses.changed, reason))
    growth.lower(context, widening)
    wide_ids.lower(context, widening)
    context.refuse_late_uses(widening.refusals)
    context.datasets.close()
