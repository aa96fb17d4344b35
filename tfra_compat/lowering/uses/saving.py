"""Takes tables out of SaveV2, and writes their rows into the same checkpoint."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

from tfra_compat.checkpoints.saved_table import is_own_variable
from tfra_compat.graph import constants
from tfra_compat.graph.devices import host_of, task_of
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import STRING, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite, Stored
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table

# The prefix, the names and the slices come before the tensors.
_FIRST_TENSOR = 3
# A name in the checkpoint, a Saver's description of the partition, and the value or the handle.
_Saved = tuple[bytes, bytes, Tensor]


def names_and_slices(graph: Graph, node: Node) -> list[tuple[bytes, bytes]] | None:
    """What a SaveV2 or RestoreV2 op calls its tensors, if that is constant."""
    names, slices = (constants.value_of(graph, each) for each in node.inputs[1:3])
    if names is None or slices is None or names.ndim != 1 or names.shape != slices.shape:
        return None
    return list(zip(names.tolist(), slices.tolist()))


def is_whole_shard(table: Table, variable: str, name: bytes, slice_spec: bytes) -> bool:
    """Whether a Saver's description of a partition says what the table says."""
    shard = table.columns[variable]
    if not slice_spec:
        text = name.decode(errors="replace")
        return len(table.shards) == 1 or is_own_variable(text, table.name, shard)
    start = sum(each.shape[0] for each in table.shards[:shard])
    shape = [table.rows, *table.row_shape]
    extents = [(start, table.shards[shard].shape[0]), *((0, size) for size in table.row_shape)]
    *sizes, slices = slice_spec.decode(errors="replace").split()
    given = slices.split(":")
    return (
        sizes == [str(size) for size in shape]
        and len(given) == len(extents)
        and all(
            text == f"{first},{count}" or (text == "-" and count == size)
            for text, (first, count), size in zip(given, extents, shape)
        )
    )


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    specs_of = functools.cache(lambda name: names_and_slices(context.source, context.source[name]))
    for use in uses:
        if context.source[use.node].op == "SaveV2" and len(use.parts) == 1:
            number, specs = use.position - _FIRST_TENSOR, specs_of(use.node)
            if specs and is_whole_shard(table, use.parts[0], *specs[number]):
                saved = Stored(number, specs[number][0], use.parts[0])
                yield Rewrite([use], functools.partial(context.take_over, use.node, saved))


def lower(context: Context) -> None:
    def rank(saved: Stored) -> tuple[bool, bytes, str]:
        """The first variable of a shard holds its keys, and readers take that for the weights."""
        table = context.tables[saved.variable]
        is_slot = saved.variable != table.shards[table.columns[saved.variable]].name
        return is_slot, saved.name, saved.variable

    for node in context.source.of_type("SaveV2"):
        if node.name not in context.stored:
            continue
        tensors = dict(enumerate(node.inputs[_FIRST_TENSOR:]))
        specs = names_and_slices(context.source, node) or []
        by_host = collections.defaultdict(list)
        for each in sorted(context.stored[node.name], key=rank):
            handle = context.handle(tensors.pop(each.number))
            by_host[host_of(context.device(each.variable))].append((*specs[each.number], handle))
        others = [(*specs[number], tensor) for number, tensor in tensors.items()]
        _lower_save(context.graph, node, by_host, others, context.options.incremental_saves)


def _lower_save(
    graph: Graph,
    node: Node,
    by_host: dict[str, list[_Saved]],
    others: list[_Saved],
    incremental: bool,
) -> None:
    def save(name: str, prefix: Tensor, host: str, tensors: list[_Saved]) -> Node:
        return graph.make(
            name,
            "TfraCompatSave",
            [prefix, [each[2] for each in by_host[host]], [each[2] for each in tensors]],
            host,
            column_names=[each[0] for each in by_host[host]],
            columns_are_slices=[bool(each[1]) for each in by_host[host]],
            tensor_names=[each[0] for each in tensors],
            shape_and_slices=[each[1] for each in tensors],
            incremental=incremental,
        ).with_controls(node.controls)

    prefix = node.inputs[0]
    first = next(iter(by_host))
    if len(by_host) == 1 and task_of(first) == task_of(node.device):
        graph.put(save(node.name, prefix, first, others))
        return

    # Rows are written where they live, as a sharded Saver does, and the files are then merged.
    prefixes, writers = [], []
    for number, host in enumerate(by_host):
        suffix = graph.add_constant(node, f"suffix_{number}", f"_tables_{number}", STRING)
        prefixes.append(graph.add(node, f"prefix_{number}", "StringJoin", [prefix, suffix]))
        name = derived_name(node.name, f"save_{number}")
        writer = save(name, prefixes[-1], host, others if number == 0 else [])
        writers.append(graph.put(writer, node._replace(inputs=node.inputs[:_FIRST_TENSOR])).node)
    merged = graph.add(node, "prefixes", "Pack", prefixes)
    last = node.with_controls(writers)
    graph.replace(last, "MergeV2Checkpoints", merged, prefix, delete_old_dirs=False)
