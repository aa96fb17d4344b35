"""Rewrites the meta graphs and the variables of a SavedModel that is being built."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, Level, SavedTable, files, partitions, to_static
from tfra_compat.checkpoints.saved_table import BASES_FOLDER
from tfra_compat.options import Options
from tfra_compat.serving import field_notes, ordinary
from tfra_compat.serving.errors import ExportError
from tfra_compat.serving.serving_graph import ServingGraph
from tfra_compat.serving.table_writer import TableWriter


def make_servable(
    meta_graphs: Sequence[tf.MetaGraphDef], folder: str, options: Options
) -> list[tf.MetaGraphDef] | None:
    """Replaces the checkpoint in `folder`, and returns the meta graphs that go with the new one.

    Returns None, and changes nothing, if that checkpoint holds no swapped table.
    """
    prefix = os.path.join(folder, tf.saved_model.VARIABLES_FILENAME)
    if not files.exists(prefix + ".index"):
        return None
    checkpoint = Checkpoint(prefix)
    held = _held_directly(meta_graphs)
    # The arrays of an export that the program has loaded are static variables to it.
    as_they_are = held | checkpoint.exported_names
    saved = {
        name: checkpoint.table(name) for name in checkpoint.table_names if name not in as_they_are
    }
    if not saved:
        return None
    is_complete = functools.cache(lambda name: ordinary.is_complete(saved[name]))
    graphs = [ServingGraph(meta, saved, is_complete, options) for meta in meta_graphs]
    with partitions.Writer(prefix) as output:
        results = _write(checkpoint, saved, held, graphs, output)
        # They have been read. The new files come in when this block ends.
        for entry in files.entries(folder):
            if entry == BASES_FOLDER or entry.startswith(f"{os.path.basename(prefix)}.data-"):
                files.clean_up(os.path.join(folder, entry))
    for source, result in zip(meta_graphs, results):
        field_notes.add(source, saved, result)
    return results


def _write(
    checkpoint: Checkpoint,
    saved: dict[str, SavedTable],
    held: set[str],
    graphs: list[ServingGraph],
    output: partitions.Writer,
) -> list[tf.MetaGraphDef]:
    layouts, beside_variables, declared = {}, {}, {}
    static = {name for graph in graphs for name in graph.static}
    # These keep their facts, by which a warm start goes by id and finds the same initial rows.
    copied = {name for name in static & saved.keys() if _is_in_stock_form(saved[name], static)}
    for number, (name, table) in enumerate(saved.items()):
        writer = TableWriter(output, table, number)
        if any(name in graph.read_whole for graph in graphs):
            with _as_one_tensor(table):
                declared[name] = writer.write_partitions()
        if name in static and name not in copied:
            with _as_one_tensor(table):
                to_static.add_table(table, output)
        if any(name in graph.as_variables for graph in graphs):
            beside_variables[name] = writer.write_pool_only()
        if any(name in graph.live for graph in graphs):
            layouts[name] = writer.write_stand_in()
        elif dtypes := [graph.as_arrays[name] for graph in graphs if name in graph.as_arrays]:
            layouts[name] = writer.write_rows(dtypes[0])

    unused = {name for graph in graphs for name in graph.left_out} - static
    output.copy_tables(checkpoint, copied | held.intersection(checkpoint.table_names))
    for partition, value in partitions.read_static(checkpoint):
        if partition.name not in unused:
            output.add(partition, value)
    return [graph.finish(layouts, beside_variables, declared) for graph in graphs]


def _is_in_stock_form(table: SavedTable, static: set[str]) -> bool:
    """The facts of a slot are of no use without those of its weights."""
    return table.keys_from in static and all(e.is_stock and not e.base for e in table.shards)


def _held_directly(meta_graphs: Sequence[tf.MetaGraphDef]) -> set[str]:
    """The tables of `tfra_compat.explicit`, which an export keeps as they are, with their ops."""
    return {
        name.decode()
        for meta in meta_graphs
        for node in meta.graph_def.node
        if node.op == "TfraCompatShardSave"
        for name in node.attr["names"].list.s
    }


@contextlib.contextmanager
def _as_one_tensor(table: SavedTable) -> Iterator[None]:
    need = f"a meta graph needs all rows of '{table.name}' as one tensor, but"
    # Even a key that is alone in its bucket would lend its row to the unseen keys there.
    if table.wide and any(shard.rows[Level.OWN] for shard in table.shards):
        raise ExportError(
            f"{need} it was trained without hash buckets. keep_buckets=True keeps them"
        )
    try:
        yield
    except (tf.errors.FailedPreconditionError, tf.errors.ResourceExhaustedError) as error:
        cause = error.message.rpartition(f"'{table.prefix}': ")[2]
        raise ExportError(f"{need} {cause}") from None
