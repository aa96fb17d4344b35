"""How values reach the rows of a saved table, by the graph that saved it."""

from __future__ import annotations

from collections.abc import Collection

from tfra_compat.checkpoints.value_fields import ValueField
from tfra_compat.graph.graph import Graph
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.lowering.decide import swapping
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import whole_name
from tfra_compat.lowering.keys import value_origins
from tfra_compat.lowering.uses.saving import names_and_slices
from tfra_compat.options import Options


def fields(graph: Graph, names: Collection[str]) -> dict[str, list[ValueField]]:
    """By its name in the checkpoint, for each of these variables that the graph looks up."""
    aliases = Aliases(graph.fork())
    variables: dict[str, str] = {}
    for node in graph.of_type("SaveV2"):
        for (name, _), tensor in zip(names_and_slices(graph, node) or (), node.inputs[3:]):
            variable, text = aliases.variable_of(tensor), name.decode(errors="surrogateescape")
            if variable and text in names:
                variables.setdefault(text, variable)
    # They were swapped when they were saved, under options that the graph does not show.
    swapped = {name for each in variables.values() for name in (each, whole_name(each))}
    decided = dict.fromkeys(swapped, Choice("", False, frozenset()))
    context = Context(graph, Options.create(), decided)
    swapping.swap_tables(context)
    return {
        name: value_origins.fields_of(context, context.tables[variable])
        for name, variable in variables.items()
        if variable in context.tables
    }
