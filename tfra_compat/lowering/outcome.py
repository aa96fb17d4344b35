"""What the passes decided, in the forms that Sessions, users and other graphs need."""

from __future__ import annotations

import dataclasses
import functools

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.outlook import Needs
from tfra_compat.lowering.core.plans import Choice, Plan, Restore
from tfra_compat.lowering.discover.tables import StorageObstacle, Table, whole_name
from tfra_compat.records import TableRecord


@dataclasses.dataclass(frozen=True)
class Lowered:
    graph: Graph
    records: list[TableRecord]
    # What else the log should say.
    notes: list[str]
    # The tables without buckets that the graph does not train.
    only_read: set[str]
    listed_ids: set[str]
    tables: dict[str, Choice]
    regrouped: set[Tensor]
    # Why no Session may run the graph.
    errors: list[str]
    restores: list[Restore]


def lowered(context: Context) -> Lowered:
    options = context.options
    choices = {name: _choice(context, table) for name, table in context.swapped.items()}
    records = [_record(context, plan, choices.get(name)) for name, plan in context.plans.items()]
    static = (record for record in records if not record.dynamic)
    failures = [record for record in static if not options.why_not_selected(record.name)]
    # A static variable would silently read and train other rows than the shared ones.
    errors = context.errors + [
        f"the table '{each.name}' cannot be in Redis: {each.reason}"
        for each in failures
        if options.for_table(each.name).storage.is_redis
    ]
    errors += [
        f"the table '{name}' cannot be on the GPU: {plan.obstacles[0].reason}"
        for name, plan in context.plans.items()
        if name not in choices
        and plan.table.options.storage == "gpu"
        and isinstance(plan.obstacles[0], StorageObstacle)
    ]
    notes = [
        f"{context.source.describe(name)} is looked up, but is not a variable, and stays as it is"
        for name in dict.fromkeys(lookup.inputs[0].node for lookup in context.stray_lookups)
    ]
    only_read = {each.name for each in records if each.collision_free} - context.trained
    return Lowered(
        context.graph,
        records,
        notes,
        only_read,
        context.listed_ids,
        choices,
        context.regrouped,
        errors,
        context.restores,
    )


def needs(context: Context) -> dict[str, Needs]:
    """What the graph needs of each variable's checkpoint, by the variable's name in that."""
    graph = context.source
    found: dict[str, Needs] = {}
    for variable in context.aliases.variables.values():
        read = next((use.node for use in variable.uses if not use.direct), None)
        why = f"{graph.describe(read)} reads all its rows" if read else "it is never looked up"
        found.setdefault(whole_name(variable.name), Needs(why, why))
    for name, plan in context.plans.items():
        if plan.obstacles:
            found[name] = Needs(plan.obstacles[0].reason, plan.obstacles[0].reason)
        elif plan.whole_reads:
            why = f"{graph.describe(plan.whole_reads[0])} reads all its rows"
            found[name] = Needs(why, why)
        elif name in context.wide:
            fields = sorted(context.key_fields[name], key=str)
            found[name] = Needs(fields=tuple(("", each) for each in fields))
        else:
            found[name] = Needs(context.why_buckets[name] or "its ids are no hashes")
        table = plan.table
        if len(table.shards) > 1 and table.lookup_strategy and not table.options.reshard:
            why = f"it is looked up as partition_strategy='{table.strategy}' lays it out"
            own = found[name]
            found[name] = (
                own._replace(mod=why) if table.strategy == "mod" else own._replace(div=why)
            )
    return found


def _choice(context: Context, table: Table) -> Choice:
    earlier = context.decided.get(table.name)
    why = (earlier and earlier.why_buckets) or context.why_buckets.get(table.name, "")
    fields = context.key_fields.get(table.name, frozenset())
    fields |= earlier.fields if earlier else set()
    return Choice(table.strategy, table.name in context.wide, frozenset(table.columns), why, fields)


def _record(context: Context, plan: Plan, choice: Choice | None) -> TableRecord:
    record = functools.partial(TableRecord, plan.table.name)
    if not choice:
        return record(False, False, plan.obstacles[0].reason)
    if choice.wide and choice.why_buckets:
        return record(True, False, f"only some fields lose their buckets: {choice.why_buckets}")
    if choice.wide:
        return record(True, True, "each hashed value gets its own row")
    if choice.why_buckets:
        return record(True, False, f"keeps its buckets: {choice.why_buckets}")
    if plan.table.name in context.listed_ids:
        return record(True, False, "each id gets its own row")
    return record(True, False, "ids arrive as integers, and may already collide")
