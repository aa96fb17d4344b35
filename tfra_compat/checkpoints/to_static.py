"""Converts a checkpoint into a model directory that stock TensorFlow resumes from."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import new_model, partitions, static_form
from tfra_compat.checkpoints.geometry import EXPLICIT_ROWS
from tfra_compat.checkpoints.saved_table import Checkpoint, SavedTable
from tfra_compat.checkpoints.summary import Progress


def convert(
    checkpoint: Checkpoint, folder: str, merge: str | None, progress: Progress
) -> dict[str, int]:
    """Fills the empty `folder`, or leaves it empty. Holds one partition in memory at a time.

    Returns:
      Per table, how many keys `merge` left without a row of their own.
    """
    tables = [checkpoint.table(each) for each in checkpoint.table_names]
    merged = {}
    with new_model.writing(checkpoint, folder) as output:
        for done, table in enumerate(tables):
            progress(done, len(tables) + 1, table.name)
            keys = add_table(table, merge, output)
            if keys and table.keys_from == table.name:
                merged[table.name] = keys
        progress(len(tables), len(tables) + 1, "static variables")
        for partition, value in partitions.read_static(checkpoint):
            output.add(partition, value)
    return merged


def add_table(table: SavedTable, merge: str | None, output: partitions.Writer) -> int:
    """Keeps the partitions, because they are the only record of where `mod` put each id."""
    if table.geometry.declared_rows == EXPLICIT_ROWS or table.texts:
        cause = "a program held it directly, so it has no static form. Convert it to npz"
        raise table.error(tf.errors.FailedPreconditionError, cause)
    merged = 0
    for shard in table.shards:
        rows = table.geometry.rows_in(shard.number)
        partition = static_form.allocate(table, rows)
        merged += static_form.fill_partition(table, shard, partition, merge)
        spans = [
            f"{table.geometry.offset_of(shard.number)},{rows}",
            *("-" for _ in table.row_shape),
        ]
        spec = " ".join([*map(str, table.shape), ":".join(spans)])
        is_slice = table.geometry.shards > 1 and not table.is_own_variable
        output.add(
            partitions.Partition(table.name, spec if is_slice else "", table.dtype), partition
        )
        del partition
    return merged
