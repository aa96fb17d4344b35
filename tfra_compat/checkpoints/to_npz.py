"""Streams the keys and rows of every table into one file that `numpy.load` reads."""

from __future__ import annotations

import io
import os
import uuid
import zipfile
from collections.abc import Iterable, Sequence
from typing import IO, Any, cast

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files
from tfra_compat.checkpoints.saved_table import TEXT_PARTS, Checkpoint, Level, SavedTable
from tfra_compat.checkpoints.summary import Progress


def convert(checkpoint: Checkpoint, path: str, progress: Progress) -> None:
    """Writes `path` whole or not at all. Raises if it exists."""
    unfinished = os.path.join(os.path.dirname(path), f"unfinished-{uuid.uuid4().hex}")
    try:
        with tf.io.gfile.GFile(unfinished, "wb") as file:
            stream = cast("IO[bytes]", _Unseekable(file))
            with zipfile.ZipFile(stream, "w") as archive:
                for done, name in enumerate(checkpoint.table_names):
                    progress(done, len(checkpoint.table_names), name)
                    _add_table(archive, checkpoint.table(name))
        tf.io.gfile.rename(unfinished, path)
    finally:
        files.clean_up(unfinished)


def _add_table(archive: zipfile.ZipFile, table: SavedTable) -> None:
    own = [(shard, Level.OWN) for shard in table.shards]
    base = [(shard, Level.BASE) for shard in table.shards if not shard.base_rows_are_initial]
    # Under widened hashes the base rows are where keys start from, and not keys themselves.
    groups = {"": own, "bucket_": base} if table.wide else {"": base + own}
    # The .npy format has no bfloat16, and float32 holds it exactly.
    dtype = np.float32 if table.dtype == tf.bfloat16 else table.dtype.as_numpy_dtype
    for prefix, sources in groups.items():
        count = sum(shard.rows[level] for shard, level in sources)
        keys = (keys for shard, level in sources for keys, _ in shard.chunks(level))
        rows = (rows for shard, level in sources for _, rows in shard.chunks(level))
        _add_array(archive, f"{table.name}/{prefix}keys", np.int64, [count], keys)
        _add_array(archive, f"{table.name}/{prefix}rows", dtype, [count, *table.row_shape], rows)
    for part, dtype in TEXT_PARTS.items():
        if part in table.texts:
            count = sum(table.texts[part].values())
            _add_array(archive, f"{table.name}/{part}", dtype, [count], table.read_texts(part))


def _add_array(
    archive: zipfile.ZipFile,
    name: str,
    dtype: Any,
    shape: Sequence[int],
    chunks: Iterable[np.ndarray],
) -> None:
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)}
    with archive.open(name + ".npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for chunk in chunks:
            member.write(chunk.astype(dtype, copy=False).tobytes())


class _Unseekable(io.RawIOBase):
    """Makes `zipfile` append only, which is all that remote file systems can do."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        self._file.write(bytes(data))
        return len(data)
