"""The reasons for which a table stays static."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator

from tfra_compat.graph import families, functions
from tfra_compat.graph.devices import host_of
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import TABLE_DTYPES, Node
from tfra_compat.lowering.core.outlook import Outlook
from tfra_compat.lowering.discover.aliases import Aliases, Use
from tfra_compat.lowering.discover.tables import Obstacle, Table, is_lookup

_MAX_ROWS = 1 << 47
_MAX_SHARDS = 1 << 16
_MAX_COLUMNS = 64
_MAX_ROW_ELEMENTS = 1 << 24
_MUST_COMPILE = ("_xla_compile_id", "_tpu_replicate")


def shared_variables(aliases: Aliases) -> set[str]:
    """The variables that have the same storage as another, as after importing a graph twice."""
    by_storage = collections.defaultdict(list)
    for variable in aliases.variables.values():
        by_storage[variable.container, variable.shared_name].append(variable)
    return {
        variable.name
        for group in by_storage.values()
        for variable in group
        if sum(host_of(each.node.device) == host_of(variable.node.device) for each in group) > 1
    }


def of_declaration(table: Table, shared: set[str]) -> str | None:
    if table.dtype not in TABLE_DTYPES:
        return "its values are not floats"
    if not table.shards[0].shape or 0 in table.shards[-1].shape:
        return "its shape is empty or not fully known"
    if table.rows > _MAX_ROWS or len(table.shards) > _MAX_SHARDS:
        return f"it has more than {_MAX_ROWS} rows or {_MAX_SHARDS} partitions"
    if math.prod(table.row_shape) > _MAX_ROW_ELEMENTS:
        return f"a row has more than {_MAX_ROW_ELEMENTS} elements"
    if len(table.columns) - len(table.mirrors) > _MAX_COLUMNS * len(table.shards):
        return f"it has more than {_MAX_COLUMNS - 1} slots"
    if not shared.isdisjoint(table.columns):
        return "another variable of the graph has the same shared_name"
    return None


def of_sharing(graph: Graph, table: Table) -> Iterator[Obstacle]:
    """Ranks that gather their gradients each keep a copy of the table, and apply all of them."""
    options = table.options
    if options.storage.settings.get("mode") == "share" and not options.asynchronous:
        for node in graph.of_type(*families.COLLECTIVE_GATHERS)[:1]:
            yield Obstacle(
                f"{graph.describe(node.name)} has every rank apply all gradients, so with "
                "mode=share they would count once for each rank. Leave that out, and give each "
                "rank a namespace of its own"
            )


def of_other_modes(graph: Graph, table: Table, outlook: Outlook) -> Iterator[Obstacle]:
    """Stock gives an id another's row where modes split ids differently. A table would refuse."""
    if len(table.shards) > 1 and table.lookup_strategy and not table.options.reshard:
        needs = outlook.needs(table.name)
        why = needs.div if table.strategy == "mod" else needs.mod
        if why and outlook.saved(graph, table) is None:
            yield Obstacle(f"{why}, and in training as '{table.strategy}' does. Use one strategy")


def of_served_uses(aliases: Aliases, uses: list[Use]) -> Iterator[Obstacle]:
    graph = aliases.graph
    for use in uses:
        if _must_compile(graph, graph[use.node]):
            reason = (
                f"{graph.describe(use.node)} must be compiled by XLA, which has no hash tables. "
                "Look the rows up outside the compiled region"
            )
            yield Obstacle(reason, use.node)


def _must_compile(graph: Graph, node: Node) -> bool:
    calls = [graph[name] for name in enclosing_calls(node.name)]
    bodies = [function for call in calls for function in functions.callees(graph, call)]
    attrs = [node.attrs, *(call.attrs for call in calls), *(body.attr for body in bodies)]
    return any(
        any(name in each for name in _MUST_COMPILE)
        or ("_XlaMustCompile" in each and each["_XlaMustCompile"].b)
        for each in attrs
    )


def of_other_uses(aliases: Aliases, table: Table, uses: list[Use]) -> Iterator[Obstacle]:
    """No pass serves these. A plain read gets the declared rows, unless every step needs it."""
    graph = aliases.graph

    def changes_table(node: Node) -> bool:
        return node.op.startswith("Assign") and aliases.variable_of(node.inputs[0]) in table.columns

    order = {name: number for number, name in enumerate(graph.nodes)} if uses else {}

    def rank(use: Use) -> tuple[bool, int]:
        """A read explains a dense gradient."""
        return use.direct, order[use.node]

    for use in sorted(uses, key=rank):
        node, where = graph[use.node], graph.describe(use.node)
        if use.direct:
            yield Obstacle(f"{where} {_what_it_does(node)}{_loop_hint(graph, table)}", use.node)
        elif any(
            is_training_op(graph[name]) or changes_table(graph[name])
            for name in graph.descendants([use.node])
        ):
            yield Obstacle(f"{where} reads all its rows at every training step", use.node)


def _loop_hint(graph: Graph, table: Table) -> str:
    lookups = (use.node for shard in table.shards for use in shard.uses if is_lookup(graph, use))
    if any(functions.is_loop(graph[call]) for name in lookups for call in enclosing_calls(name)):
        return (
            ". The gradient of its v2 while loop is more than the rows of its lookups: "
            "look the rows up before the loop"
        )
    return ""


def _what_it_does(node: Node) -> str:
    if "Apply" in node.op and "Sparse" not in node.op:
        return "applies a dense gradient to all its rows"
    if node.op.startswith(("AssignAdd", "AssignSub")):
        return "changes all its rows at once, and not element by element"
    return "uses the variable in a way that a hash table cannot serve"
