"""Streams saved tables into the arrays of an export.

Rows keep the order in which the checkpoint gives them, so they need no sorting and no room.
"""

from __future__ import annotations

import functools
import math
import re
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Level, SavedTable, partitions, static_form
from tfra_compat.checkpoints.saved_table import ARRAY_MARKER
from tfra_compat.serving import record
from tfra_compat.serving.errors import ExportError
from tfra_compat.serving.index_builder import IndexBuilder
from tfra_compat.serving.layout import (
    NO_ROW,
    WORD_BYTES,
    Array,
    Index,
    Layout,
    Pools,
    Run,
    Variable,
)
from tfra_compat.serving.quantize import quantize


class _ArrayWriter:
    """Takes the rows of an array in order, and writes them as one tensor."""

    def __init__(self, output: partitions.Writer, array: Array) -> None:
        self.array = array
        partition = partitions.Partition(array.saved_name, "", tf.int32)
        self._stream = partitions.Stream(output, partition, array.stored_shape)

    def append(self, values: np.ndarray) -> None:
        array = self.array
        flat = values.reshape(len(values), math.prod(array.shape[1:]))
        padding = array.row_words * WORD_BYTES // array.dtype.size - flat.shape[1]
        data = np.pad(flat, [(0, 0), (0, padding)]) if padding else np.ascontiguousarray(flat)
        self._stream.append(data.view(np.int32))


class TableWriter:
    """Writes the arrays of one table."""

    def __init__(self, output: partitions.Writer, table: SavedTable, number: int) -> None:
        """`number` tells apart the tables whose names are not valid in a graph."""
        self._output, self._table = output, table
        is_valid = re.fullmatch(r"[A-Za-z0-9.][\w./-]*", table.name, re.ASCII)
        self._prefix = table.name if is_valid else f"table.{number}"

    def write_rows(self, export_dtype: str | None) -> Layout:
        try:
            return self._write_rows(tf.as_dtype(export_dtype or self._table.dtype))
        except (OverflowError, ValueError) as error:
            raise ExportError(f"the table '{self._table.name}': {error}") from None

    def write_stand_in(self) -> Layout:
        """For a table whose rows stay in Redis: calls and loops still need a handle to pass."""
        table = self._table
        rows = self._write("stand_in", np.zeros((1, *table.row_shape), table.dtype.as_numpy_dtype))
        return self._with_record(record.LIVE, rows=rows)

    def write_pool_only(self) -> Layout:
        """For a table whose own variables hold its declared rows."""
        pools, constant = (None, 0) if self._table.wide else self._pools
        return self._layout(base=Run(0), pools=pools, constant=constant)

    def _with_record(self, stored_as: str, **levels: Any) -> Layout:
        text = record.describe(self._table, stored_as, levels.get("pools"))
        written = self._write("record", np.frombuffer(text.encode(), np.uint8)[None])
        name, saved_name = self._names("tripwire")
        self._output.add(partitions.Partition(saved_name, "", tf.float32), np.zeros((), np.float32))
        tripwire = Variable(name, tf.float32, (), saved_name, is_trainable=True)
        return self._layout(record=written, tripwire=tripwire, **levels)

    def _layout(self, **parts: Any) -> Layout:
        table = self._table
        zeros = any(shard.zeros_out_of_range for shard in table.shards)
        return Layout(table.geometry, table.dtype, table.row_shape, not table.wide, zeros, **parts)

    def write_partitions(self) -> list[Array]:
        """The static partitions, for the ops that read all declared rows."""
        arrays = []
        for number, shard in enumerate(self._table.shards):
            partition = static_form.allocate(self._table, self._table.geometry.rows_in(number))
            static_form.fill_partition(self._table, shard, partition)
            arrays.append(self._write(f"declared_{number}", partition))
        return arrays

    def _open(self, role: str, dtype: Any, shape: tuple[int, ...]) -> _ArrayWriter:
        name, saved_name = self._names(role)
        return _ArrayWriter(self._output, Array(name, dtype, shape, saved_name))

    def _names(self, role: str) -> tuple[str, str]:
        """In the graph, and in the checkpoint."""
        return self._prefix + ARRAY_MARKER + role, self._table.name + ARRAY_MARKER + role

    def _write(self, role: str, values: np.ndarray) -> Array:
        writer = self._open(role, tf.as_dtype(values.dtype), values.shape)
        writer.append(values)
        return writer.array

    def _write_rows(self, dtype: Any) -> Layout:
        table = self._table
        counts = {level: sum(each.rows[level] for each in table.shards) for level in Level}
        total = 1 + sum(counts.values())
        rows = self._open("rows", dtype, (total, *table.row_shape))
        scales = self._open("scales", tf.float32, (total, *(1 for _ in table.row_shape)))

        def append(values: np.ndarray) -> None:
            narrow, factors = quantize(values, dtype)
            rows.append(narrow)
            if factors is not None:
                scales.append(factors)

        pools, constant = self._pools
        append(np.full((1, *table.row_shape), constant, table.dtype.as_numpy_dtype))
        first, base, own = NO_ROW + 1, None, None
        if counts[Level.BASE]:
            base = self._write_level(Level.BASE, counts[Level.BASE], first, append)
        if counts[Level.OWN]:
            own = self._write_level(Level.OWN, counts[Level.OWN], total - counts[Level.OWN], append)
        factors = scales.array if dtype == tf.int8 else None
        return self._with_record(
            dtype.name, rows=rows.array, scales=factors, own=own, base=base, pools=pools
        )

    def _write_level(
        self, level: Level, count: int, first: int, append: Callable[[np.ndarray], None]
    ) -> Index | Run:
        geometry, position = self._table.geometry, first
        is_run = level is Level.BASE and count == geometry.declared_rows
        with tempfile.TemporaryDirectory(prefix="tfra-compat-export-") as folder:
            builder = IndexBuilder(folder, count)
            for number, shard in enumerate(self._table.shards):
                for keys, values in shard.chunks(level):
                    if is_run:
                        local = position - first - geometry.offset_of(number) + np.arange(len(keys))
                        is_run = np.array_equal(keys, geometry.base_rows(number, local))
                    builder.add(keys, position)
                    append(values)
                    position += len(keys)
            return Run(first) if is_run else self._write_index(level, builder)

    def _write_index(self, level: Level, builder: IndexBuilder) -> Index:
        buckets, slots = builder.build()
        pilots = self._open(f"{level.value}_pilots", tf.int64, (sum(buckets),))
        entries = self._open(f"{level.value}_entries", tf.int64, (sum(slots), 2))
        for writer, parts in ((pilots, builder.pilots()), (entries, builder.entries())):
            for part in parts:
                writer.append(part)
        return Index(pilots.array, entries.array, buckets, slots)

    @functools.cached_property
    def _pools(self) -> tuple[Pools | None, Any]:
        """Writes them once. The pools, or else the one value that every unwritten row holds."""
        distinct: dict[bytes, tuple[int, np.ndarray]] = {}
        by_shard: list[tuple[int, np.ndarray] | None] = []
        for shard in self._table.shards:
            if self._table.wide and shard.has_every_base_row:
                by_shard.append(None)
                continue
            pool, start = shard.pool(), sum(each.size for _, each in distinct.values())
            by_shard.append(distinct.setdefault(pool.tobytes(), (start, pool)))
        if not distinct:
            return None, 0
        samples = np.concatenate([pool for _, pool in distinct.values()])
        if samples.size == 1:
            return None, samples[0]
        chosen = [each or next(iter(distinct.values())) for each in by_shard]
        starts = tuple(start for start, _ in chosen)
        bits = tuple(pool.size.bit_length() - 1 for _, pool in chosen)
        return Pools(self._write("pool", samples), starts, bits), 0
