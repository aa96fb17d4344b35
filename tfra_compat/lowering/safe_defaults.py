"""Takes back the gains that would move a model's results, or that its job could not use.

It decides only what the user's options leave open.
"""

from __future__ import annotations

from collections.abc import Container

from tfra_compat.lowering import unique_uses
from tfra_compat.lowering.aliases import Aliases
from tfra_compat.lowering.columns import Columns
from tfra_compat.lowering.graph import Graph
from tfra_compat.lowering.outlook import Needs, Outlook
from tfra_compat.lowering.tables import Obstacle, Table, whole_name
from tfra_compat.lowering.widening import Widening


def needs(aliases: Aliases, tables: list[Table], widening: Widening) -> dict[str, Needs]:
    """By variable, what a graph with these decisions needs of a checkpoint."""
    graph = aliases.graph
    found: dict[str, Needs] = {}
    for variable in aliases.variables.values():
        read = next((use.node for use in variable.uses if not use.direct), None)
        why = f"{graph.describe(read)} reads all its rows" if read else "it is never looked up"
        found.setdefault(whole_name(variable.name), Needs(why, why))
    for table in tables:
        if table.obstacles:
            found[table.name] = Needs(table.obstacles[0].reason, table.obstacles[0].reason)
        elif table.whole_reads:
            why = f"{graph.describe(table.whole_reads[0])} reads all its rows"
            found[table.name] = Needs(why, why)
        elif table.name in widening.widened:
            found[table.name] = Needs()
        else:
            found[table.name] = Needs(widening.reasons[table.name] or "its ids are no hashes")
    return found


def keep_needed_buckets(
    columns: Columns, widening: Widening, running: Container[str], outlook: Outlook, alone: bool
) -> None:
    """`running` has the tables that are decided. In a Session, those refuse new ops instead."""
    source = columns.source
    uniques = {
        name: unique_uses.on_the_way(source, columns.graph, flow.tensors)
        for name, flow in widening.flows.items()
        if widening.tables[name].options.keep_buckets is None
    }
    reasons = {}
    for name, found in uniques.items():
        table = widening.tables[name]
        obstacles = [
            Obstacle(_depends_on(source, node, unique), node)
            for unique, uses in found.items()
            for node in uses.dependents
        ]
        if name in running:
            # An export serves the table as it was trained.
            widening.refusals += [] if alone else [(table, each) for each in obstacles]
            continue
        reason = obstacles[0].reason if obstacles else outlook.needs(name).buckets
        if reason and not outlook.has_lost_buckets(source, table):
            reasons[name] = reason
    widening.keep_buckets(reasons)

    for name in uniques.keys() & widening.widened:
        reason = (
            f"it describes the distinct ids of the table '{name}', which are no longer buckets. "
            "keep_buckets=True keeps the buckets"
        )
        for uses in uniques[name].values():
            # With dependents, it was trained that way or they are refused.
            if not uses.dependents:
                columns.graph.unfetchable.update(dict.fromkeys(uses.changed, reason))


def _depends_on(graph: Graph, node: str, unique: str) -> str:
    return f"{graph.describe(node)} depends on which ids {graph.describe(unique)} finds equal"
