"""Reads and writes a bundle partition by partition, which TensorFlow's Python reader cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files
from tfra_compat.checkpoints.saved_table import Checkpoint
from tfra_compat.native import ops
from tfra_compat.native.reader import Reply, WriterReply

# Small tensors are read together, up to this size: each reader costs GCS a fetch of 64 MiB.
_BATCH_BYTES = 32 << 20
# Their size is known only once they are read.
_STRING_BYTES = 256
# How many the writer holds before it gives them a file.
_MOST_STRINGS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Partition:
    """A whole tensor, or the part of it that a Saver describes as `shape_and_slice`."""

    name: str
    shape_and_slice: str
    dtype: Any


def read_static(
    checkpoint: Checkpoint, *, leave_out: Collection[str] = ()
) -> Iterator[tuple[Partition, np.ndarray]]:
    """All that is not a table, each with its value.

    A variant, as of an iterator, comes serialized.
    """
    batch: list[Partition] = []
    batch_bytes = 0
    for name in checkpoint.static_names:
        if name in leave_out:
            continue
        found = Reply("Tensor", checkpoint.reader, name)
        dtype, specs = tf.as_dtype(found["dtype"]), found.texts("slice") or [""]
        size = found["elements"] * (dtype.size or _STRING_BYTES) // len(specs)
        for spec in specs:
            if batch and batch_bytes + size > _BATCH_BYTES:
                yield from read(checkpoint.prefix, batch)
                batch, batch_bytes = [], 0
            batch.append(Partition(name, spec, dtype))
            batch_bytes += size
    if batch:
        yield from read(checkpoint.prefix, batch)


def read(prefix: str, batch: list[Partition]) -> Iterator[tuple[Partition, np.ndarray]]:
    with scratch_session() as session:
        restored = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=[each.name for each in batch],
            shape_and_slices=[each.shape_and_slice for each in batch],
            dtypes=[each.dtype for each in batch],
        )
        fetches = [tf.io.serialize_tensor(x) if x.dtype == tf.variant else x for x in restored]
        values = session.run(fetches)
    for partition, fetch, value in zip(batch, fetches, values):
        yield partition, np.asarray(value, fetch.dtype.as_numpy_dtype)


def write(prefix: str, values: dict[Partition, np.ndarray]) -> None:
    with scratch_session() as session:
        inputs = [tf.placeholder(tf.string if x.dtype == tf.variant else x.dtype) for x in values]
        save = tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[partition.name for partition in values],
            shape_and_slices=[partition.shape_and_slice for partition in values],
            tensors=[
                tf.io.parse_tensor(fed, tf.variant) if partition.dtype == tf.variant else fed
                for partition, fed in zip(values, inputs)
            ],
        )
        session.run(save, dict(zip(inputs, values.values())))


@contextlib.contextmanager
def replacing(prefix: str) -> Iterator[str]:
    """Yields where to write a checkpoint, which then takes the place of `prefix` in one step."""
    with scratch_session() as session:
        staged = session.run(
            ops.tfra_compat_stage_save(prefix, tf.constant([], tf.string), merges=False)
        )
    yield staged.decode()
    with scratch_session() as session:
        session.run(ops.tfra_compat_publish_save(staged, prefix))


class Writer:
    """A bundle that is written in parts, as a sharded Saver does, and merged when `with` ends.

    It has few data files however large it is: a loader keeps them all open, and GCS keeps a buffer
    of 64 MiB for each. Numbers go straight into one, or into two while two tensors are streamed.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._parts: list[str] = []
        self._strings: dict[Partition, np.ndarray] = {}
        self._files: list[WriterReply] = []
        self._idle_files: list[WriterReply] = []

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        try:
            if error_type is None:
                self._finish()
        finally:
            # First, because an object store uploads a file when it is closed.
            for file in self._files:
                WriterReply("Close", file)
            files.clean_up(self.prefix + "_temp")

    def next_part(self) -> str:
        """Where to write a bundle for `add_part`."""
        return os.path.join(self.prefix + "_temp", f"part-{len(self._parts):05d}")

    def add_part(self, prefix: str) -> None:
        self._parts.append(prefix)

    def copy_tables(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        """Adds saved tables or slots unchanged. The bases of incremental saves are other files."""
        if names:
            with scratch_session() as session:
                part = self.next_part()
                session.run(ops.tfra_compat_copy_tables(checkpoint.prefix, part, sorted(names)))
            self.add_part(part)

    def add(self, partition: Partition, value: np.ndarray) -> None:
        if partition.dtype in (tf.string, tf.variant):
            self._strings[partition] = value
            if sum(each.size for each in self._strings.values()) > _MOST_STRINGS:
                self._write_strings()
        else:
            Stream(self, partition, value.shape).append(value)

    def _take_file(self) -> WriterReply:
        if self._idle_files:
            return self._idle_files.pop()
        self.add_part(self.next_part())
        self._files.append(WriterReply("Open", self._parts[-1]))
        return self._files[-1]

    def _write_strings(self) -> None:
        self.add_part(self.next_part())
        write(self._parts[-1], self._strings)
        self._strings = {}

    def _finish(self) -> None:
        for file in self._files:
            WriterReply("Finish", file)
        if self._strings:
            self._write_strings()
        with scratch_session() as session:
            session.run(
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=self._parts, destination_prefix=self.prefix
                )
            )


class Stream:
    """Takes the values of a tensor of numbers in order. Until the first `append` it is absent."""

    def __init__(self, output: Writer, partition: Partition, shape: Sequence[int]) -> None:
        self._output, self._partition, self._shape = output, partition, shape
        self._missing = math.prod(shape)
        self._file: WriterReply | None = None

    def append(self, values: np.ndarray) -> None:
        partition, dtype = self._partition, self._partition.dtype
        if values.size > self._missing:
            raise ValueError("it has more rows than its header says")
        if self._file is None:
            self._file = self._output._take_file()
            sizes = np.array(self._shape, np.int64)
            name, spec = partition.name, partition.shape_and_slice
            WriterReply("Begin", self._file, name, spec, dtype.as_datatype_enum, sizes)
        elif not values.size:
            return
        WriterReply("Append", self._file, np.ascontiguousarray(values, dtype.as_numpy_dtype))
        self._missing -= values.size
        if not self._missing:
            self._output._idle_files.append(self._file)


@contextlib.contextmanager
def scratch_session() -> Iterator[Any]:
    """Unlike an eager op, a Session does not copy what it is fed."""
    config = tf.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        yield session
