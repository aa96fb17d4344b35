"""Streams the tables of a checkpoint. Nothing in the file is trusted."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import format, pieces, saved_policy
from tfra_compat.checkpoints.bundle import Bundle
from tfra_compat.checkpoints.format import FormatError, Header, Level
from tfra_compat.checkpoints.pool import MAX_POOL_SIZE

_DTYPES = (tf.float32, tf.float64, tf.float16, tf.bfloat16, tf.int8, tf.int32, tf.int64, tf.bool)


class Checkpoint:
    """A checkpoint's variables, static and dynamic, by the names that the model gave them."""

    def __init__(self, prefix: str) -> None:
        self.bundle = Bundle(prefix)
        names = self.bundle.shapes
        self.static_names = sorted(name for name in names if format.MARKER not in name)
        self.table_names = sorted(
            {name.partition(format.MARKER)[0] for name in names if format.MARKER in name}
        )

    def table(self, name: str) -> SavedTable:
        return SavedTable(self.bundle, name)


class SavedTable:
    """One variable that was saved as a table: the weights, or one optimizer slot.

    Attributes:
      keys_from: The variable that it shares its keys with. For a slot, the weights.
    """

    def __init__(self, bundle: Bundle, name: str) -> None:
        self.bundle, self.name = bundle, name
        with self.naming_errors():
            # A Saver may hold only some of the partitions, so the first need not be number 0.
            parts = bundle.names_after(name + format.MARKER)
            if not parts:
                raise FormatError("it is not there")
            first = f"{name}{format.MARKER}{parts[0].partition('/')[0]}/"
            self._first = _read_header(bundle, first)
            self.contract = self._first.contract
            self.keys_from = _read_text(bundle, first + "keys_from")
            self.dtype = bundle.dtype_of(first + "pool")
            if self.dtype not in _DTYPES:
                raise FormatError(f"a table cannot hold {self.dtype.name}")
        self.geometry, self.wide, self.row_shape = self.contract
        self.shape = (self.geometry.declared_rows, *self.row_shape)
        # A Keras optimizer's slot of one partition: see kernels/checkpoint/slot_name.h.
        self.is_own_variable = format.is_own_variable(name, self.keys_from, self._first.shard)
        rows = self.geometry.rows_in(self._first.shard)
        self.static_shape = (rows, *self.row_shape) if self.is_own_variable else self.shape
        self.row_bytes = math.prod(self.row_shape) * self.dtype.size

    @functools.cached_property
    def shards(self) -> list[SavedShard]:
        with self.naming_errors():
            numbers = range(self.geometry.shards)
            return [SavedShard(self, each) for each in numbers if not self._is_saved_apart(each)]

    def text_chunks(self, part: str) -> list[str]:
        """The tensors of one of `format.TEXT_PARTS`, in the order of rows."""
        prefix = self.name + format.MARKER
        return [prefix + each for each in self.bundle.names_after(prefix) if each.endswith(part)]

    def read_texts(self, part: str) -> Iterator[np.ndarray]:
        with self.naming_errors():
            for name in self.text_chunks(part):
                yield self.bundle.read(name, tf.as_dtype(format.TEXT_PARTS[part]))

    def _is_saved_apart(self, number: int) -> bool:
        """Whether the shard is under a slot name of its own: see kernels/checkpoint/slot_name.h."""
        if self.is_own_variable:
            return number != self._first.shard
        names = format.slot_names_in(number, self.name, self.keys_from, self._first.shard)
        return any(self.bundle.names_after(format.shard_prefix(name, number)) for name in names)

    def error(self, kind: type[Exception], cause: object) -> Exception:
        """A `tf.errors` exception, worded as the ops word theirs."""
        where = f"tfra_compat: table '{self.name}': checkpoint '{self.bundle.prefix}'"
        return kind(None, None, f"{where}: {cause}")

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except format.NewerFormatError as error:
            raise self.error(tf.errors.FailedPreconditionError, error) from None
        except FormatError as error:
            raise self.error(tf.errors.DataLossError, error) from None


class SavedShard:
    """One shard of a SavedTable.

    Attributes:
      base: The prefix of the full save that this one builds on, if it is incremental.
      zeros_out_of_range: Whether ids outside the declared rows read zeros when it was saved.
    """

    def __init__(self, table: SavedTable, number: int) -> None:
        self._table, self._bundle = table, table.bundle
        self._prefix = format.shard_prefix(table.name, number)
        self.header = _read_header(self._bundle, self._prefix)
        keys_from = _read_text(self._bundle, self._prefix + "keys_from")
        self._keys_prefix = format.shard_prefix(keys_from, number)
        agrees = self.header == _read_header(self._bundle, self._keys_prefix)
        if not agrees or self.header.shard != number or self.header.contract != table.contract:
            raise FormatError(f"{self._prefix}header contradicts the other headers")
        self.base = self._find_base() if self.header.has_base else None
        self.zeros_out_of_range = self._keys_prefix + "zeros_out_of_range" in self._bundle.shapes

    def pool(self) -> np.ndarray:
        """The samples that `draw_rows` makes unwritten rows from."""
        with self._table.naming_errors():
            samples = self._bundle.read(self._prefix + "pool", self._table.dtype)
            if not 0 < samples.size <= MAX_POOL_SIZE or samples.size & (samples.size - 1):
                raise FormatError(f"its pool holds {samples.size} values, not a power of two")
            return samples

    def chunks(self, level: Level) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The global keys of one level and their rows, a few megabytes at a time.

        Variables with the same `keys_from` give their keys in the same order. Damage can raise
        as late as after the last chunk.
        """
        with self._table.naming_errors():
            count, stated = 0, self.header.rows[level]
            for keys, rows in self._unchanged_then_written(level):
                count += len(keys)
                yield keys, rows
            if count != stated:
                raise FormatError(f"{self._prefix} should have {stated} rows, not {count}")

    def check_the_rest(self) -> None:
        """Reads all that a restore reads beside `pool` and `chunks`, in this file and its base."""
        with self._table.naming_errors():
            base = None if self.base is None else self._open_base(self.base)
            if base:
                base.pool()
            if self._prefix != self._keys_prefix:
                return
            if base:
                pieces.check_index(base._bundle)
            if saved_policy.check_state(self._bundle, self._prefix):
                for shard in filter(None, [self, base]):
                    for part in shard._chunk_names(Level.OWN):
                        saved_policy.check_usage(shard._bundle, f"{self._prefix}own/{part}")

    def _unchanged_then_written(self, level: Level) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self.base is not None:
            parts = ["removed", *(f"{part}keys" for part in self._chunk_names(level))]
            superseded = np.sort(np.concatenate([self._keys(level, part) for part in parts]))
            for keys, rows in self._open_base(self.base).chunks(level):
                kept = superseded.searchsorted(keys) == superseded.searchsorted(keys, "right")
                yield keys[kept], rows[kept]
        for part in self._chunk_names(level):
            keys = self._keys(level, f"{part}keys")
            name, shape = f"{self._prefix}{level.value}/{part}values", self.header.row_shape
            yield keys, self._bundle.read(name, self._table.dtype, (len(keys), *shape))

    def _chunk_names(self, level: Level) -> Iterator[str]:
        # More chunks than tensors would only be found out after a long count.
        count = min(self.header.chunks[level], len(self._bundle.shapes))
        return (f"{chunk:05d}/" for chunk in range(count))

    def _keys(self, level: Level, part: str) -> np.ndarray:
        name, geometry = f"{self._keys_prefix}{level.value}/{part}", self.header.geometry
        keys = self._bundle.read(name, tf.int64)
        belongs = geometry.holds(self.header.shard, keys)
        if level is Level.LEGACY:
            belongs &= geometry.declares(keys)
        if not belongs.all():
            raise FormatError(f"key {keys[~belongs][0]} does not belong in {name}")
        return keys

    def _find_base(self) -> str:
        ids = self._bundle.names_after(self._keys_prefix + "base/")
        # The id becomes part of a path.
        if len(ids) != 1 or not re.fullmatch("[0-9a-f-]+", ids[0]):
            raise FormatError(f"{self._keys_prefix}base/ does not name one base")
        return os.path.join(os.path.dirname(self._bundle.prefix), format.BASES_FOLDER, ids[0])

    def _open_base(self, prefix: str) -> SavedShard:
        if not tf.io.gfile.exists(prefix + ".index"):
            raise FormatError(
                f"it is an incremental save, and its base {prefix} is missing. "
                "Keep or copy that folder together with the checkpoint"
            )
        table = SavedTable(Bundle(prefix), self._table.name)
        base = SavedShard(table, self.header.shard)
        if base.base or (table.contract, table.dtype) != (self._table.contract, self._table.dtype):
            raise FormatError(f"its base {prefix} is not a full save of this table")
        return base


def _read_header(bundle: Bundle, shard_prefix: str) -> Header:
    return Header.decode(bundle.read(shard_prefix + "header", tf.int64)[:1024].tolist())


def _read_text(bundle: Bundle, name: str) -> str:
    return bundle.read(name, tf.uint8).tobytes().decode(errors="replace")
