"""Joins the saved parts of a table into a whole, and takes one rank's part out of a whole.

Both copy chosen rows, with their slots, a chunk at a time. No process holds more of the table than
its own part. docs/contributing/checkpoint-format.md has the tensors that are written.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v2 as tf

from tfra_compat.checkpoints import Checkpoint, Level, SavedShard, SavedTable, partitions
from tfra_compat.checkpoints.saved_table import MARKER

_FORMAT_VERSION = 1


class Source(NamedTuple):
    """A saved table of numbers, and which of its keys to take."""

    prefix: str
    name: str
    takes: Callable[[np.ndarray], np.ndarray]


def owns(
    partitioner: Callable[..., Any], key_dtype: tf.DType, ranks: int, rank: int, keys: np.ndarray
) -> np.ndarray:
    """For each of a checkpoint's keys, whether it is that rank's."""
    return np.asarray(partitioner(tf.cast(keys, key_dtype), ranks)) == rank


def copy_rows(sources: Sequence[Source], prefix: str, name: str) -> int:
    """Writes one table. No two sources may take the same key. Returns how many rows were left."""
    opened = [_columns_of(source) for source in sources]
    # A slot that one part lacks has its initial value there.
    models = {column: table for columns in opened for column, table in columns.items()}
    if len({(each[""].geometry, each[""].shape, each[""].dtype) for each in opened}) > 1:
        raise ValueError(f"the ranks' parts of '{name}' differ in their devices, dim or dtype")
    left = 0
    with partitions.Writer(prefix) as file:
        for number in range(len(models[""].shards)):
            output = _ShardOutput(file, name, number)
            initial = {column: table.shards[number] for column, table in models.items()}
            for keys, rows in _chunks(initial, Level.BASE):
                output.add_chunk(Level.BASE, keys, rows)
            for source, columns in zip(sources, opened):
                shards = {column: table.shards[number] for column, table in columns.items()}
                for keys, rows in _chunks(shards, Level.OWN):
                    for column in models.keys() - rows.keys():
                        rows[column] = np.full_like(rows[""], initial[column].pool()[0])
                    taken = source.takes(keys)
                    left += np.count_nonzero(~taken)
                    if taken.any():
                        own = {column: values[taken] for column, values in rows.items()}
                        output.add_chunk(Level.OWN, keys[taken], own)
            output.finish(models[""], initial)
    return left


@contextlib.contextmanager
def part_of(takes: Callable[[np.ndarray], np.ndarray], prefix: str, name: str) -> Iterator[str]:
    """Yields a checkpoint whose table `name` has only the keys to take."""
    saved = Checkpoint(prefix)
    shards = saved.table(name).shards if name in saved.table_names else []
    if all(takes(keys).all() for shard in shards for keys, _ in shard.chunks(Level.OWN)):
        yield prefix
        return
    with tempfile.TemporaryDirectory(prefix="tfra_compat_part_") as folder:
        copy_rows([Source(prefix, name, takes)], os.path.join(folder, "part"), name)
        yield os.path.join(folder, "part")


def _columns_of(source: Source) -> dict[str, SavedTable]:
    """The weights under "", and each slot under what its name adds to theirs."""
    saved = Checkpoint(source.prefix)
    slots = (each for each in saved.table_names if each.startswith(f"{source.name}/"))
    columns = {each[len(source.name) :]: saved.table(each) for each in (source.name, *slots)}
    if columns[""].texts or columns[""].wide:
        raise columns[""].error(tf.errors.InvalidArgumentError, "ranks cannot divide its strings")
    return columns


def _chunks(
    shards: dict[str, SavedShard], level: Level
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    streams = [shard.chunks(level) for shard in shards.values()]
    for chunks in zip(*streams):
        yield chunks[0][0], {column: rows for column, (_, rows) in zip(shards, chunks)}
    for stream in streams:
        # The reader checks a column when it comes to its end.
        next(stream, None)


class _ShardOutput:
    def __init__(self, file: partitions.Writer, name: str, number: int) -> None:
        self._file, self._name, self._number = file, name, number
        self._rows, self._chunks = dict.fromkeys(Level, 0), dict.fromkeys(Level, 0)

    def add_chunk(self, level: Level, keys: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        chunk = f"{level.value}/{self._chunks[level]:05}"
        self._write("", f"{chunk}/keys", keys)
        for column, values in rows.items():
            self._write(column, f"{chunk}/values", values)
        self._rows[level] += len(keys)
        self._chunks[level] += 1

    def finish(self, table: SavedTable, shards: dict[str, SavedShard]) -> None:
        is_div, is_initial = table.geometry.strategy == "div", shards[""].base_rows_are_initial
        header = [_FORMAT_VERSION, table.shape[0], len(table.shards), self._number]
        header += [is_div, table.wide, is_initial, False]
        for level in (Level.BASE, Level.OWN):
            header += [self._rows[level], self._chunks[level]]
        for column, shard in shards.items():
            self._write(column, "header", np.array([*header, *table.row_shape], np.int64))
            self._write(column, "keys_from", np.frombuffer(self._name.encode(), np.uint8))
            self._write(column, "pool", shard.pool())

    def _write(self, column: str, tensor: str, value: Any) -> None:
        name = f"{self._name}{column}{MARKER}{self._number:05}/{tensor}"
        self._file.add(partitions.Partition(name, "", tf.as_dtype(value.dtype)), value)
