"""Makes a plan for each table, and carries out those that have no obstacle."""

from __future__ import annotations

import dataclasses
import itertools

from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Plan, Rewrite
from tfra_compat.lowering.decide import obstacles
from tfra_compat.lowering.decide.snapshots import Snapshots
from tfra_compat.lowering.discover.tables import Discovery, Obstacle, Table, is_lookup, uses_of
from tfra_compat.lowering.restate import restating
from tfra_compat.lowering.uses import (
    adam,
    broadcasts,
    densified,
    initializers,
    lookups,
    penalties,
    restoring,
    routing,
    saving,
    summaries,
    table_calls,
    updates,
    vocabularies,
)
from tfra_compat.lowering.uses.sweeps import planner as sweeps

# Each is offered the uses that those before it left.
PLANNERS = (
    routing.plan,
    lookups.plan,
    table_calls.plan,
    saving.plan,
    restoring.plan,
    vocabularies.plan,
    broadcasts.plan,
    adam.plan,
    updates.plan,
    densified.plan,
    summaries.plan,
    penalties.plan,
    sweeps.plan,
    initializers.plan,
)
_TOO_LATE = "a Session had run before the graph had a lookup in it. Build the graph first"


def swap_tables(context: Context) -> None:
    snapshots = _plan_restated(context)
    plans = [plan for plan in context.plans.values() if _is_swapped(context, plan.table)]
    for plan in plans:
        context.create(plan.table)
    refusals = [(plan.table, each) for plan in plans for each in plan.obstacles]
    refused = {obstacle.node for _, obstacle in refusals}
    for rewrite in (each for plan in plans for each in plan.rewrites):
        if refused.isdisjoint(use.node for use in rewrite.uses):
            rewrite.apply()
    context.refuse_late_uses(refusals)
    snapshots.keep_fetches_apart(context)


def _plan_restated(context: Context) -> Snapshots:
    """A restatement stays only if it gets its tables swapped. Others keep the user's own ops."""
    stock, left_alone = context.aliases, set[str]()
    reasons: dict[str, tuple[Obstacle, ...]] = {}
    while True:
        restated = restating.restate(stock, context.running, left_alone)
        context.start_from(restated.aliases)
        restated.hand_over(context.graph)
        snapshots = _plan_all(context)
        plans = context.plans
        for variable, obstacle in restated.obstacles:
            if table := context.looked_up.get(variable):
                plan = plans[table.name]
                plans[table.name] = plan._replace(obstacles=(*plan.obstacles, obstacle))
        served = {
            name for each in plans.values() if not each.obstacles for name in each.table.columns
        }
        failed = restated.variables - served - left_alone
        if not failed:
            break
        left_alone |= failed
        for name, plan in plans.items():
            if not failed.isdisjoint(plan.table.columns):
                reasons.setdefault(name, plan.obstacles)
    # What still stood in the way after the restatement is what the user has to change.
    for name, found in reasons.items():
        if name in plans and not _is_swapped(context, plans[name].table):
            plans[name] = plans[name]._replace(obstacles=found)
    return snapshots


def _plan_all(context: Context) -> Snapshots:
    discovery, snapshots = Discovery(context.aliases, context.options), Snapshots(context.aliases)
    shared = obstacles.shared_variables(context.aliases)
    context.stray_lookups, context.plans, context.looked_up = discovery.stray_lookups, {}, {}
    for found in discovery.tables:
        plan = context.plans[found.name] = _plan(context, found, shared, snapshots)
        context.looked_up.update(dict.fromkeys(plan.table.columns, plan.table))
    _keep_concatenations_together(context)
    return snapshots


def _is_swapped(context: Context, table: Table) -> bool:
    return table.name in context.decided or not context.plans[table.name].obstacles


def _plan(context: Context, table: Table, shared: set[str], snapshots: Snapshots) -> Plan:
    aliases, choice = context.aliases, context.decided.get(table.name)
    if choice:
        # A variable that already runs as a variable cannot become a slot.
        columns = {
            name: shard
            for name, shard in table.columns.items()
            if name in choice.columns or name not in context.running
        }
        table = dataclasses.replace(table, columns=columns)
    found = list(table.near_misses)
    if reason := obstacles.of_declaration(table, shared):
        found.insert(0, Obstacle(reason))
        if not choice:
            return Plan(table, tuple(found))
    table = routing.with_strategies(aliases, table)
    if choice and choice.strategy:
        table = dataclasses.replace(table, strategy=choice.strategy)
    if reason := context.options.why_not_selected(table.name):
        return Plan(table, (Obstacle(reason), *found))

    left = uses = uses_of(aliases, table)
    rewrites: list[Rewrite] = []
    for planner in PLANNERS:
        planned = list(planner(context, table, left))
        found += [each for each in planned if isinstance(each, Obstacle)]
        rewrites += [each for each in planned if isinstance(each, Rewrite)]
        served = {use for each in planned if isinstance(each, Rewrite) for use in each.uses}
        left = [use for use in left if use not in served]
    found += obstacles.of_sharing(context.source, table)
    found += obstacles.of_served_uses(aliases, uses)
    others = itertools.chain(
        obstacles.of_other_uses(aliases, table, left), snapshots.obstacles(table, uses, rewrites)
    )
    # One is enough to keep it static. A table that is decided refuses the op of each.
    found += others if choice else itertools.islice(others, 1)
    if not choice and any(name in context.running for name in table.columns):
        found.append(Obstacle(_TOO_LATE))
    if not choice and not found:
        found += obstacles.of_other_modes(context.source, table, context.outlook)
    whole_reads = tuple(use.node for use in left if not use.direct)
    whole_reads += tuple(name for each in rewrites for name in each.whole_reads)
    return Plan(table, tuple(found), tuple(rewrites), whole_reads)


def _keep_concatenations_together(context: Context) -> None:
    """One lookup in several tables needs all of them swapped, or none."""
    graph, plans = context.source, context.plans
    joint = [
        use
        for table in context.all_tables
        for shard in table.shards
        for use in shard.uses
        if not table.holds(use) and is_lookup(graph, use)
    ]
    while joint:
        for use in joint:
            tables = [context.looked_up[part] for part in use.parts]
            if static := [table for table in tables if not _is_swapped(context, table)]:
                break
        else:
            return
        joint = [each for each in joint if each != use]
        reason = f"{graph.describe(use.node)} looks it up together with '{static[0].name}'"
        obstacle = Obstacle(f"{reason}, which stays static", use.node)
        for plan in [plans[table.name] for table in set(tables) - set(static)]:
            plans[plan.table.name] = plan._replace(obstacles=(*plan.obstacles, obstacle))
