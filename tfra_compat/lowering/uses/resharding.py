"""Whether a restore goes by id or by position. kernels/checkpoint/reshard.h says why that matters.

The restore ops take the answer as an input. Its default needs only the checkpoint's own record.
A static checkpoint has none, so before a run that restores, the Session may feed what the
checkpoint's `.meta` graph says: see patches/saved_layouts.py.
"""

from __future__ import annotations

import collections

from tfra_compat.graph import marks
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import Discovery, Table, uses_of
from tfra_compat.lowering.uses import routing
from tfra_compat.lowering.uses.saving import is_whole_shard, names_and_slices
from tfra_compat.options import Options

NEVER, IF_ALIKE = "never", "if_alike"
# A stock graph does not show the strategy of a lookup in one partition.
EITHER = "either"


def default_for(table: Table, is_swapped: bool) -> str:
    """The `reshard` input of the ops that restore this table."""
    if table.options.reshard:
        return table.options.reshard
    if table.lookup_strategy is None:
        # `tfra_compat.table()` takes keys, and has no counterpart in stock.
        return table.strategy if is_swapped else NEVER
    return IF_ALIKE if table.lookup_strategy == table.strategy else NEVER


def saved_layouts(graph: Graph) -> dict[bytes, tuple[int, str]]:
    """From the graph that wrote a checkpoint: partitions and strategy, by the saved name."""
    aliases = Aliases(graph.fork())
    known = {}
    for each in Discovery(aliases, Options.create()).tables:
        uses = uses_of(aliases, each)
        table = routing.with_strategies(aliases, each, lambda node: _strategy_in_one(graph, node))
        # A script that copies `mod` partitions into one variable leaves them in their order.
        is_trained = any(is_training_op(aliases.graph[use.node]) for use in uses)
        if table.lookup_strategy and (len(table.shards) > 1 or is_trained):
            known.update(dict.fromkeys(table.columns, table))

    found = collections.defaultdict(set)
    for node in graph.of_type("SaveV2", "SaveSlices"):
        for (name, spec), tensor in zip(names_and_slices(graph, node) or (), node.inputs[3:]):
            variable = aliases.variable_of(tensor) or ""
            owner = known.get(variable)
            found[name].add(
                owner if owner and is_whole_shard(owner, variable, name, spec) else None
            )
    return {
        name: (len(owner.shards), str(owner.lookup_strategy))
        for name, (owner, *others) in found.items()
        if owner and not others
    }


def _strategy_in_one(graph: Graph, node: Node) -> str | None:
    """`embedding_lookup` passes its rows through an Identity in the scope of its gather."""
    is_embedding_lookup = f"{node.name}/Identity" in graph.nodes
    return marks.strategy_of(node) or (EITHER if is_embedding_lookup else None)
