"""Converts a checkpoint into one whose tables lack the rows that were never trained."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files, new_model, partitions
from tfra_compat.checkpoints.saved_table import BASES_FOLDER, Checkpoint
from tfra_compat.checkpoints.summary import Progress
from tfra_compat.native import ops


class Candidate(NamedTuple):
    """A table whose optimizer leaves a trace in the slots of each row that it trains.

    Attributes:
      names: For each partition, what the checkpoint calls its weights and then its slots.
      pools: Samples of the initializer of each of those, in the same order.
    """

    shape: tuple[int, ...]
    strategy: str
    names: list[list[str]]
    pools: list[np.ndarray]


class Dropped(NamedTuple):
    rows: int
    out_of: int
    # Whether the initializer is a constant, so that the rows still read what they held.
    is_exact: bool


def convert(
    checkpoint: Checkpoint, folder: str, tables: Mapping[str, Candidate | str], progress: Progress
) -> dict[str, Dropped | str]:
    """Fills the empty `folder`, or leaves it empty, as it does if no table can be converted.

    A string in place of a table, here and in the result, says why it stays as it is.
    """
    outcomes: dict[str, Dropped | str] = {}
    rewritten: set[str] = set()
    with new_model.writing(checkpoint, folder) as output:
        for done, (name, table) in enumerate(tables.items()):
            progress(done, len(tables) + 1, name)
            if isinstance(table, str):
                outcomes[name] = table
                continue
            outcomes[name] = _add_table(checkpoint, table, output)
            if isinstance(outcomes[name], Dropped):
                rewritten.update(each for shard in table.names for each in shard)
        if not rewritten:
            reasons = "".join(f"\n  {name}: {why}" for name, why in outcomes.items())
            message = f"nothing shows which rows of '{checkpoint.prefix}' were never trained:"
            raise tf.errors.FailedPreconditionError(None, None, message + reasons)
        progress(len(tables), len(tables) + 1, "other variables")
        others = set(checkpoint.table_names) - rewritten
        output.copy_tables(checkpoint, others)
        for partition, value in partitions.read_static(checkpoint, leave_out=rewritten):
            output.add(partition, value)
        for name in others:
            _copy_bases(checkpoint, name, folder)
    return outcomes


def _add_table(
    checkpoint: Checkpoint, table: Candidate, output: partitions.Writer
) -> Dropped | str:
    part = output.next_part()
    with partitions.scratch_session() as session:
        # Partitions share their pool, and so its constant.
        pools = {id(each): tf.constant(each) for each in table.pools}
        rows, dropped, objection = session.run(
            ops.tfra_compat_drop_untouched(
                checkpoint.prefix,
                part,
                table.names,
                [pools[id(each)] for each in table.pools],
                shape=table.shape,
                strategy=table.strategy,
            )
        )
    if objection:
        return str(objection.decode(errors="replace"))
    output.add_part(part)
    weights = table.pools[:: len(table.names[0])]
    if table.names[0][0] in checkpoint.table_names:
        weights = [shard.pool() for shard in checkpoint.table(table.names[0][0]).shards]
    return Dropped(int(dropped), int(rows), all(len(pool) == 1 for pool in weights))


def _copy_bases(checkpoint: Checkpoint, name: str, folder: str) -> None:
    """The full saves that an incremental one builds on."""
    table, target = checkpoint.table(name), os.path.join(folder, BASES_FOLDER)
    for shard in table.shards if table.keys_from == name else ():
        source, base_id = os.path.split(shard.base)
        for entry in files.entries(source) if shard.base else ():
            if entry.partition(".")[0] == base_id:
                files.copy(os.path.join(source, entry), os.path.join(target, entry))
