"""Streams arrays into one file that `numpy.load` reads."""

from __future__ import annotations

import contextlib
import io
import os
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, cast

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files


@contextlib.contextmanager
def writing(path: str) -> Iterator[zipfile.ZipFile]:
    """Writes `path` whole or not at all. Raises if it exists."""
    unfinished = os.path.join(os.path.dirname(path), f"unfinished-{uuid.uuid4().hex}")
    try:
        with tf.io.gfile.GFile(unfinished, "wb") as file:
            stream = cast("IO[bytes]", _Unseekable(file))
            with zipfile.ZipFile(stream, "w") as archive:
                yield archive
        tf.io.gfile.rename(unfinished, path)
    finally:
        files.clean_up(unfinished)


def type_for(dtype: Any) -> Any:
    """The .npy format has no bfloat16, and float32 holds it exactly."""
    return np.float32 if dtype == tf.bfloat16 else dtype.as_numpy_dtype


def add_array(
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
