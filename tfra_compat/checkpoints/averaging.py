"""The mean of several checkpoints of one model, with tables averaged key by key."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import partitions
from tfra_compat.checkpoints.saved_table import Checkpoint, SavedTable
from tfra_compat.checkpoints.static_form import Variable, allocate


def newest(checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """The one with the highest global step, or else the last."""
    name = tf.GraphKeys.GLOBAL_STEP
    if len(checkpoints) == 1 or not all(name in each.static_names for each in checkpoints):
        return checkpoints[-1]
    return max(reversed(checkpoints), key=lambda each: tf.train.load_variable(each.prefix, name))


def require_same_variables(checkpoints: Sequence[Checkpoint]) -> None:
    first, *others = ({*each.static_names, *each.table_names} for each in checkpoints)
    for checkpoint, names in zip(checkpoints[1:], others):
        if names != first:
            raise _misfit(
                min(names ^ first), checkpoints[0].prefix, checkpoint.prefix, "one lacks it"
            )


def read_static(
    checkpoints: Sequence[Checkpoint], tables: Collection[str]
) -> Iterator[tuple[partitions.Partition, np.ndarray]]:
    """The variables that are no `tables`. Those that are not floats come from the first."""
    readers = [partitions.read_static(each, leave_out=tables) for each in checkpoints]
    for partition, value in readers[0]:
        dtype = partition.dtype
        is_averaged = len(readers) > 1 and (dtype.is_floating or dtype.is_complex)
        total = value.astype(complex if dtype.is_complex else float) if is_averaged else None
        for checkpoint, reader in zip(checkpoints[1:], readers[1:]):
            other, addend = next(reader, (None, value))
            if other != partition or (is_averaged and addend.shape != value.shape):
                raise _misfit(partition.name, checkpoints[0].prefix, checkpoint.prefix)
            if total is not None:
                total += addend
        yield partition, value if total is None else np.asarray(total / len(readers), value.dtype)


class Mean(Variable):
    """Where a checkpoint has no row for a key, it counts with the row that the key reads there."""

    def __init__(self, checkpoints: Sequence[Checkpoint], name: str) -> None:
        self._static = [each for each in checkpoints if name not in each.table_names]
        self._saved = [
            Variable(each.table(name)) for each in checkpoints if each not in self._static
        ]
        tables = [each.table for each in self._saved]
        super().__init__(max(tables, key=lambda each: (each.wide, len(each.key_fields))))
        self._count = len(checkpoints)
        for table in tables:
            if _layout(table) != _layout(self.table):
                raise _misfit(name, self.table.prefix, table.prefix)
            if not table.key_fields <= self.table.key_fields:
                raise _misfit(name, self.table.prefix, table.prefix, "they make other keys")
        expected = 1 if self.table.is_own_variable else self.table.geometry.shards
        for checkpoint in self._static:
            if checkpoint.count_partitions(name) != expected:
                raise _misfit(name, self.table.prefix, checkpoint.prefix)

    def fill(self, number: int, out: np.ndarray) -> np.ndarray:
        total, strays = np.zeros(out.shape), []
        for _, ids in self._each_in(number, out):
            total += out
            strays.append(ids)
        total /= self._count
        out[...] = total
        return np.unique(np.concatenate(strays))

    def hashes(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        table = self.table
        [keys] = self.keys(number)
        positions = table.geometry.positions(number, keys)
        buckets = allocate(table, table.geometry.rows_in(number))
        total = np.zeros((len(keys), *table.row_shape))
        for variable, _ in self._each_in(number, buckets):
            rows = buckets[positions]
            for own_keys, own_rows in variable.hashes(number) if variable else ():
                rows[keys.searchsorted(own_keys)] = own_rows
            total += rows
        total /= self._count
        yield keys, total

    def keys(self, number: int) -> Iterator[np.ndarray]:
        found = [keys for each in self._saved for keys in each.keys(number)]
        yield np.unique(np.concatenate([np.empty(0, np.int64), *found]))

    def _each_in(
        self, number: int, out: np.ndarray
    ) -> Iterator[tuple[Variable | None, np.ndarray]]:
        """Fills `out` from each checkpoint in turn. Yields its table, and the ids left over."""
        for variable in self._saved:
            yield variable, variable.fill(number, out)
        for checkpoint in self._static:
            [(_, value)] = partitions.read(checkpoint.prefix, [self.partition(number)])
            if value.shape != out.shape:
                raise _misfit(self.table.name, self.table.prefix, checkpoint.prefix)
            out[...] = value
            yield None, np.empty(0, np.int64)


def _layout(table: SavedTable) -> tuple[object, ...]:
    geometry, numbers = table.geometry, [each.number for each in table.shards]
    return table.shape, table.dtype, table.keys_from, geometry.shards, geometry.stride, numbers


def _misfit(
    name: str, one: str, other: str, cause: str = "its shape, type or partitions differ"
) -> Exception:
    message = f"tfra_compat: cannot average '{name}' of '{one}' and '{other}': {cause}"
    return tf.errors.InvalidArgumentError(None, None, message)
