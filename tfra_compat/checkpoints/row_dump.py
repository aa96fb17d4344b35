"""Writes the rows of original ids in the order asked. No part of it is ever whole in memory."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import npz_file, saved_rows
from tfra_compat.checkpoints.saved_table import SavedTable
from tfra_compat.checkpoints.value_fields import BUCKET, INITIAL, OWN, ValueField

_PIECE_BYTES = 4 << 20
# The projector's files have no way to quote these.
_IN_LABELS = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})


class RowDump(contextlib.ExitStack):
    """Takes all ids by `add`, and is then written in one of three ways.

    Attributes:
      counts: Once it is written, how many ids read each kind of row.
    """

    def __init__(self, table: SavedTable, field: ValueField) -> None:
        super().__init__()
        self._table, self._field, self._rows = table, field, saved_rows.SavedRows(table)
        self._ids, self._keys, self._sources = (self._scratch_file() for _ in range(3))
        self._batches = self._size = 0
        self._longest = 1
        self.counts = dict.fromkeys([OWN, BUCKET, INITIAL], 0)

    def add(self, values: Sequence[Any], keys: np.ndarray) -> None:
        pickle.dump(values, self._ids)
        self._keys.write(keys.tobytes())
        self._batches += 1
        self._size += len(values)
        if self._field.takes_text:
            self._longest = max(self._longest, *map(len, values))

    def each(self) -> Iterator[tuple[Any, str, np.ndarray]]:
        """Each id, whose row it reads, and that row as a vector."""
        values = itertools.chain.from_iterable(self._id_batches())
        for rows, sources in self._blocks():
            for row, source in zip(rows.reshape(len(rows), -1), sources):
                yield next(values), self._field.sources[source], row

    def write_npz(self, path: str) -> None:
        table, size, names = self._table, self._size, np.array(self._field.sources)
        id_type = np.dtype(f"<U{self._longest}" if self._field.takes_text else np.int64)
        step = max(_PIECE_BYTES // id_type.itemsize, 1)
        ids = (
            np.array(batch[start : start + step], id_type)
            for batch in self._id_batches()
            for start in range(0, len(batch), step)
        )
        with npz_file.writing(path) as archive:
            npz_file.add_array(archive, "ids", id_type, [size], ids)
            dtype, rows = npz_file.type_for(table.dtype), (rows for rows, _ in self._blocks())
            npz_file.add_array(archive, "rows", dtype, [size, *table.row_shape], rows)
            sources = _arrays_in(self._sources, np.uint8, _PIECE_BYTES // names.itemsize)
            npz_file.add_array(archive, "sources", names.dtype, [size], map(names.take, sources))

    def write_for_projector(self, folder: str) -> None:
        def opened(name: str) -> Any:
            return tf.io.gfile.GFile(os.path.join(folder, name), "w")

        with opened("rows.tsv") as rows, opened("labels.tsv") as labels:
            labels.write("id\tsource\n")
            for value, source, row in self.each():
                rows.write("\t".join(map(str, row.astype(np.float32))) + "\n")
                labels.write(f"{str(value).translate(_IN_LABELS)}\t{source}\n")
        # Last, because TensorBoard takes a folder that has it for whole.
        with opened("projector_config.pbtxt") as config:
            name = json.dumps(self._table.name, ensure_ascii=False)
            config.write(
                f"embeddings {{\n  tensor_name: {name}\n"
                f"  tensor_shape: [{self._size}, {math.prod(self._table.row_shape)}]\n"
                '  tensor_path: "rows.tsv"\n  metadata_path: "labels.tsv"\n}\n'
            )

    def _scratch_file(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(prefix="tfra-compat-rows-"))

    def _id_batches(self) -> Iterator[Sequence[Any]]:
        self._ids.seek(0)
        return (pickle.load(self._ids) for _ in range(self._batches))

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        waves = _arrays_in(self._keys, np.int64, saved_rows.WAVE_KEYS)
        for rows, sources in self._rows.look_up(waves):
            self._sources.write(sources.tobytes())
            for name, count in zip(self._field.sources, np.bincount(sources)):
                self.counts[name] += int(count)
            yield rows.astype(npz_file.type_for(self._table.dtype), copy=False), sources


def _arrays_in(file: IO[bytes], dtype: Any, size: int) -> Iterator[np.ndarray]:
    file.seek(0)
    while data := file.read(size * np.dtype(dtype).itemsize):
        yield np.frombuffer(data, dtype)
