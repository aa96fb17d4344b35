"""Converts a checkpoint, or the mean of several, into a model directory for stock TensorFlow."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import averaging, new_model, partitions, shares, static_form
from tfra_compat.checkpoints.geometry import EXPLICIT_ROWS
from tfra_compat.checkpoints.saved_table import Checkpoint, SavedTable
from tfra_compat.checkpoints.static_form import Variable
from tfra_compat.checkpoints.summary import Progress


class Merged(NamedTuple):
    """Of one table."""

    # How many were left without a row of their own.
    keys: int
    # Under "weighted", what each shard's shares came from: an accumulator, or None.
    slots: set[str | None]


def convert(
    checkpoint: Checkpoint,
    folder: str,
    merge: str | None,
    progress: Progress,
    others: Sequence[Checkpoint] = (),
) -> dict[str, Merged]:
    """Fills the empty `folder`, or leaves it empty. Works on one partition at a time.

    Args:
      others: Checkpoints to average it with. It alone gives the name, the graph and the step.
    """
    sources = [checkpoint, *others]
    averaging.require_same_variables(sources)
    # Each table's weights, with the slots that share their keys.
    groups = collections.defaultdict(list)
    names = sorted({name for each in sources for name in each.table_names})
    for name in names:
        variable = averaging.Mean(sources, name) if others else Variable(checkpoint.table(name))
        _require_static_form(variable.table)
        groups[variable.table.keys_from].append(variable)

    merged, done = {}, 0
    with new_model.writing(checkpoint, folder) as output:
        for name, variables in groups.items():
            by_shard = _shares(name, variables) if merge == "weighted" else {}
            for variable in variables:
                progress(done, len(names) + 1, variable.table.name)
                keys, done = _add(variable, merge, by_shard, output), done + 1
                if keys and variable.table.name == name:
                    merged[name] = Merged(keys, {each.slot for each in by_shard.values()})
        progress(done, len(names) + 1, "static variables")
        for partition, value in averaging.read_static(sources, names):
            output.add(partition, value)
    return merged


def add_table(table: SavedTable, output: partitions.Writer) -> None:
    """Refuses to lose a key."""
    _require_static_form(table)
    _add(Variable(table), None, {}, output)


def _require_static_form(table: SavedTable) -> None:
    if table.geometry.declared_rows == EXPLICIT_ROWS or table.texts:
        cause = "a program held it directly, so it has no static form. Convert it to npz"
        raise table.error(tf.errors.FailedPreconditionError, cause)


def _shares(name: str, variables: list[Variable]) -> dict[int, shares.Shares]:
    weights, *slots = sorted(variables, key=lambda each: each.table.name != name)
    numbers = weights.shards if weights.table.wide else ()
    return {number: shares.of_shard(weights, slots, number) for number in numbers}


def _add(
    variable: Variable,
    merge: str | None,
    by_shard: Mapping[int, shares.Shares],
    output: partitions.Writer,
) -> int:
    """Keeps the partitions, because they are the only record of where `mod` put each id."""
    table, merged = variable.table, 0
    for number in variable.shards:
        partition = static_form.allocate(table, table.geometry.rows_in(number))
        own = by_shard[number].values if number in by_shard else None
        merged += static_form.fold(variable, number, partition, merge, own)
        output.add(variable.partition(number), partition)
        del partition
    return merged
