"""Restores tables straight from a checkpoint, and lets static variables read saved tables.

Saver and init_from_checkpoint both end in RestoreV2 and an assignment.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tfra_compat.graph.devices import host_of
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import STRING, TABLE_DTYPES, Node, Tensor
from tfra_compat.graph.order import CONTROL
from tfra_compat.graph.patterns import restored_value
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Restore, Rewrite, Stored
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table, uses_of
from tfra_compat.lowering.uses import initial_copies, resharding
from tfra_compat.lowering.uses.saving import is_whole_shard, names_and_slices


def _restored(context: Context, table: Table, uses: list[Use]) -> Iterator[tuple[str, Use, Stored]]:
    """The assignments that restore a whole variable of the table, each with its RestoreV2 op."""
    source = context.source
    specs_of = functools.cache(lambda name: names_and_slices(source, source[name]))
    for use in uses:
        node = source[use.node]
        if use.direct and node.op in ASSIGNS and (found := restored_value(source, node)):
            (op, number), between = found
            specs = specs_of(op)
            if specs and is_whole_shard(table, use.parts[0], *specs[number]):
                yield op, use, Stored(number, specs[number][0], use.parts[0], (*between, node))


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    for op, use, restored in _restored(context, table, uses):
        yield Rewrite([use], functools.partial(context.take_over, op, restored))


def take_over_copy(context: Context, table: Table, assign: Node, source: str) -> bool:
    """Serves the initializer of a slot that starts as `source`, if that is warm-started."""
    value, slot = assign.inputs[1], assign.inputs[0].node
    node = context.source[value]
    specs = names_and_slices(context.source, node) if node.op == "RestoreV2" else None
    if not specs or not is_whole_shard(table, slot, *specs[value.port]):
        return False
    way = (context.source[assign.name],)
    context.take_over(node.name, Stored(value.port, specs[value.port][0], slot, way, source))
    return True


def lower(context: Context) -> None:
    static = collections.defaultdict(list)
    for table in (each for each in context.all_tables if each.name not in context.swapped):
        for op, _, restored in _restored(context, table, uses_of(context.aliases, table)):
            static[op].append(restored)
    for node in context.source.of_type("RestoreV2"):
        dtypes = node.attr("dtypes").list.type
        if TABLE_DTYPES.isdisjoint(dtypes):
            continue
        tables: list[Table | None] = [None] * len(dtypes)
        by_table = collections.defaultdict(list)
        parts = [*context.stored.get(node.name, ()), *static[node.name]]
        for restored in sorted(parts, key=lambda each: each.number):
            tables[restored.number] = table = context.looked_up[restored.variable]
            by_table[table].append(restored)
        attrs = _layout_attrs(tables)
        context.graph.replace(
            node, "TfraCompatRestoreTensors", *node.inputs, dtypes=dtypes, **attrs
        )
        own = {table: _describe(context, node, table, group) for table, group in by_table.items()}
        switches = {table: each.switch for table, each in own.items() if each.switch}
        if direct := [each for table in switches for each in by_table[table]]:
            _split(context, node, tables, direct, switches)
        context.restores += own.values()


def _layout_attrs(tables: list[Table | None]) -> dict[str, Any]:
    return {
        "shards": [len(table.shards) if table else 1 for table in tables],
        "strategies": [table.strategy if table else "div" for table in tables],
        "reshard": [
            resharding.default_for(table, is_swapped=False) if table else resharding.NEVER
            for table in tables
        ],
    }


def _describe(context: Context, node: Node, table: Table, group: list[Stored]) -> Restore:
    """One switch serves the weights and the slots, so that their rows move together."""
    first = min(group, key=lambda each: table.weights_of(each.variable).name != each.variable)
    is_swapped = first.variable in context.tables
    reshard, switch = resharding.default_for(table, is_swapped), None
    if is_swapped:
        switch = context.graph.add_constant(node, f"reshard_{first.number}", reshard, STRING)
    op = switch.node if switch else first.way[-1].name
    return Restore(op, table, node.inputs[0], first.name, reshard, switch)


def _split(
    context: Context,
    node: Node,
    tables: list[Table | None],
    direct: list[Stored],
    switches: Mapping[Table, Tensor],
) -> None:
    """The other tensors are read first and assigned last, so that a failure changes nothing."""
    graph = context.graph
    replaced = {each.name for restored in direct for each in restored.way}
    readers = [
        (reader, position)
        for reader, position in graph.consumers(node.name)
        if reader.name not in replaced and reader.name.partition("|")[0] not in graph.retired
    ]
    ports = sorted({reader.inputs[position].port for reader, position in readers})
    rest = _read_rest(graph, node, tables, ports) if ports else ""

    by_host = collections.defaultdict(list)
    for restored in direct:
        if restored.copy_of:
            _restore_copy(context, node, restored, switches[context.tables[restored.variable]])
        else:
            by_host[host_of(context.device(restored.variable))].append(restored)
    restores, later = [], context.source.descendants([node.name], controls=True)
    for number, (host, group) in enumerate(by_host.items()):
        restore = graph.add(
            node,
            f"tables_{number}",
            "TfraCompatRestore",
            node.inputs[0],
            [context.handle(each.way[-1].inputs[0]) for each in group],
            [_pool(context, each) for each in group],
            [switches[context.tables[each.variable]] for each in group],
            device=host,
            column_names=[each.name for each in group],
            reshape=any(link.op == "Reshape" for each in group for link in each.way[:-1]),
        ).node
        restores.append(restore)
        links = [link for each in group for link in each.way]
        waits = [name for link in links for name in link.controls if name not in later]
        graph.wait_for(restore, [*waits, *([rest] if rest else [])])
        graph.skip(node.name, [Tensor(restore, CONTROL)])
        for each in group:
            context.replace_effect(each.way[-1].with_controls([restore]), "NoOp")
            reason = f"the table '{context.tables[each.variable].name}' reads its own checkpoint"
            graph.unfeedable[Tensor(node.name, each.number)] = reason
            graph.retire((link.name for link in each.way[:-1]), reason)
    graph.move_control_edges(node.name, restores)
    of_tables = {each.number for each in direct}
    for reader, position in readers:
        port = reader.inputs[position].port
        if port in of_tables:
            # It only reads the table's initial value, and must not cause the table to be reset.
            graph.relay(reader.name, position, Tensor(rest, ports.index(port)))
        else:
            graph.wait_for(reader.name, restores)
            graph.rewire(reader.name, position, Tensor(rest, ports.index(port)))


def _restore_copy(context: Context, node: Node, restored: Stored, switch: Tensor) -> None:
    """By an op of its own, since the slot and its table can each be initialised alone."""
    [assign] = restored.way
    restore = context.graph.add(
        node,
        f"copy/{restored.variable}",
        "TfraCompatRestore",
        node.inputs[0],
        [context.handle(assign.inputs[0])],
        [_pool(context, restored._replace(variable=restored.copy_of))],
        [switch],
        device=host_of(context.device(restored.variable)),
        column_names=[restored.name],
    ).node
    context.graph.wait_for(restore, assign.controls)
    context.replace_effect(assign.with_controls([restore]), "NoOp")
    initial_copies.then_copy(context, assign, restored.copy_of)


def _read_rest(graph: Graph, node: Node, tables: list[Table | None], ports: list[int]) -> str:
    specs = names_and_slices(graph, node) or []
    names = graph.add_constant(node, "names", [specs[port][0] for port in ports], STRING)
    slices = graph.add_constant(node, "slices", [specs[port][1] for port in ports], STRING)
    rest = graph.add(
        node,
        "tensors",
        "TfraCompatRestoreTensors",
        node.inputs[0],
        names,
        slices,
        dtypes=[node.attr("dtypes").list.type[port] for port in ports],
        **_layout_attrs([tables[port] for port in ports]),
    )
    return graph.put(graph[rest], node).node


def _pool(context: Context, restored: Stored) -> Tensor:
    """A static checkpoint has no pool, so the table takes that of its own initializer."""
    if restored.variable in context.pools and not is_in_body(restored.way[-1].name):
        return context.pools[restored.variable]
    dtype = context.tables[restored.variable].dtype
    return context.graph.add_constant(restored.way[-1], "no_pool", [], dtype)
