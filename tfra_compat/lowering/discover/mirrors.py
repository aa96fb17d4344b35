"""Finds the copies of a variable that a mirrored strategy keeps, one for each further device.

They join the table of their primary, which so decides, widens and reports once for all of them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.discover.aliases import Aliases, Variable

_COPY = re.compile(r"(.+)(/replica_\d+)")


def primaries(aliases: Aliases) -> dict[str, Variable]:
    """By copy. The name alone could be a user's, so it must also take the primary's first value."""
    found = {}
    for name, copy in aliases.variables.items():
        named = _COPY.fullmatch(name)
        primary = aliases.variables.get(named[1]) if named else None
        if primary and _assigned(aliases, copy) & _assigned(aliases, primary):
            found[name] = primary
    return found


def _assigned(aliases: Aliases, variable: Variable) -> set[Tensor]:
    graph = aliases.graph
    nodes = (graph[use.node] for use in variable.uses if use.direct)
    return {graph.skip_identities(node.inputs[1]) for node in nodes if node.op in ASSIGNS}


def weights_of_copies(
    aliases: Aliases,
    primaries: Mapping[str, Variable],
    shards: list[Variable],
    columns: Mapping[str, int],
) -> dict[str, Variable]:
    """For each copy of one of `columns`, the copy of the weights on the same replica."""
    found = {}
    for name, primary in primaries.items():
        if primary.name in columns:
            weights = shards[columns[primary.name]].name + name.removeprefix(primary.name)
            if weights in primaries:
                found[name] = aliases.variables[weights]
    return found
