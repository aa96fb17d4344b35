"""The tensors of a checkpoint as they are stored, read by TensorFlow through its file systems."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import os
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.format import FormatError
from tfra_compat.internals import CheckpointReader, py_checkpoint_reader

# How TensorFlow words a damaged index. Its reader drops the error's code.
_DAMAGE = ("file is too short", "not an sstable", "block checksum", "truncated block", "bad block")


class Bundle:
    def __init__(self, prefix: str) -> None:
        try:
            self._reader = CheckpointReader(tf.compat.as_bytes(prefix))
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith(_DAMAGE):
                py_checkpoint_reader.error_translator(error)
            raise tf.errors.DataLossError(
                None, None, f"{prefix}.index is damaged: {error}"
            ) from None
        self.prefix = prefix
        self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()
        self.dtypes: dict[str, Any] = self._reader.get_variable_to_dtype_map()
        self._names = sorted(self.shapes)

    def names_after(self, prefix: str) -> list[str]:
        """The rest of each name that starts with `prefix`."""
        later = itertools.islice(self._names, bisect.bisect_left(self._names, prefix), None)
        matching = itertools.takewhile(lambda name: name.startswith(prefix), later)
        return [name[len(prefix) :] for name in matching]

    def dtype_of(self, name: str) -> Any:
        if name not in self.dtypes:
            raise FormatError(f"a part of it is missing: {name}")
        return self.dtypes[name]

    def read(self, name: str, dtype: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Refuses any other type or shape before it allocates. With no shape, reads a vector."""
        found_dtype, found = self.dtype_of(name), tuple(self.shapes[name])
        if found_dtype != dtype or (len(found) != 1 if shape is None else found != shape):
            raise FormatError(f"{name} is {found_dtype.name} {list(found)}, which does not fit")
        if math.prod(found) * dtype.size > self.data_bytes:
            raise FormatError(f"its data files are truncated or missing: they cannot hold {name}")
        try:
            return self._reader.get_tensor(name)
        except (tf.errors.OpError, IndexError, ValueError) as error:
            raise FormatError(f"{name} cannot be read: {error}") from None

    @functools.cached_property
    def data_bytes(self) -> int:
        folder, name = os.path.split(self.prefix)
        files = [
            each for each in tf.io.gfile.listdir(folder or ".") if each.startswith(name + ".data-")
        ]
        return sum(tf.io.gfile.stat(os.path.join(folder, each)).length for each in files)
