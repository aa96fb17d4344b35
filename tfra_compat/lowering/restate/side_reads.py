"""Lets an evaluation read the same transformed table that a training step does.

Stock's step waits for the whole transform, and so every reader gets the rows from before the step.
Now the step waits only for its own rows. It is made to wait for the others' too, in the runs that
have them: in any other run the Session cuts that edge.
"""

from __future__ import annotations

import numpy as np

from tfra_compat.graph.branches import Branches
from tfra_compat.graph.graph import Graph, RunFeed, derived_name, is_in_body
from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import whole_name
from tfra_compat.lowering.discover.timeline import Timeline
from tfra_compat.lowering.restate.draft import Draft, digest


def put_before_updates(draft: Draft, restated: Aliases) -> bool:
    """Returns whether there were any."""
    graph, timeline, branches = restated.graph, Timeline(restated), Branches(restated.graph)
    found = [
        (variable, use.node, writer)
        for variable in sorted(draft.variables)
        for use in restated.variables[variable].uses
        if not use.direct and _is_part_of_a_transform(draft, use.node)
        for writer in timeline.writers(variable)
        if not is_in_body(writer)
        and any(
            timeline.precedes(taken, writer)
            for taken in restated.of[graph[use.node].inputs[use.position]].reads
        )
        and not (timeline.precedes(use.node, writer) or timeline.precedes(writer, use.node))
        and not (branches.around(Tensor(use.node)) or branches.around(Tensor(writer)))
    ]
    for each in found:
        _add_edge(draft, graph, *each)
    return bool(found)


def _is_part_of_a_transform(draft: Draft, name: str) -> bool:
    return not is_in_body(name) and (name in draft.superseded or name not in draft.source.nodes)


def _add_edge(draft: Draft, restated: Graph, variable: str, reader: str, writer: str) -> None:
    graph = draft.graph
    gate, table = derived_name(writer, f"after_{digest(reader)}"), whole_name(variable)
    later = restated.descendants(
        [reader], stop=lambda e: not _is_part_of_a_transform(draft, e.name)
    )
    inside = {name for name in later if _is_part_of_a_transform(draft, name)}
    readers = frozenset(name.partition("|")[0] for name in later - inside)
    for name in inside & draft.superseded:
        graph.unfetchable_with.setdefault(Tensor(name), {})[writer] = table
    if draft.is_running(writer) and gate not in draft.running:
        graph.never_together.update({(name, writer): table for name in sorted(readers)})
        return
    # A control edge from the fed op would run it. Grappler leaves a Merge in between.
    fed = graph.put(graph.make(f"{gate}/read", "Rank", [Tensor(reader)], graph[reader].device))
    graph.put(graph.make(gate, "Merge", [[fed]], graph[reader].device))
    graph.wait_for(writer, [gate])
    graph.run_feeds[gate] = RunFeed(writer, readers, {}, {fed: np.int32(0)})
