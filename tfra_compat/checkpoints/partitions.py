"""Reads and writes a bundle partition by partition, which TensorFlow's Python reader cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.saved_table import MARKER, Checkpoint
from tfra_compat.native import ops
from tfra_compat.native.reader import Reply


@dataclasses.dataclass(frozen=True)
class Partition:
    """A whole tensor, or the part of it that a Saver describes as `shape_and_slice`."""

    name: str
    shape_and_slice: str
    dtype: Any


def read_static(
    checkpoint: Checkpoint, tables: Collection[str] = (), leave_out: Collection[str] = ()
) -> Iterator[tuple[Partition, np.ndarray]]:
    """All that is not a table, and the tensors of `tables`, each with its value.

    A variant, as of an iterator, comes serialized.
    """
    for name in checkpoint.tensor_names:
        if name in leave_out or (MARKER in name and name.partition(MARKER)[0] not in tables):
            continue
        found = Reply("Tensor", checkpoint.reader, name)
        dtype = tf.as_dtype(found["dtype"])
        for spec in found.texts("slice") or [""]:
            with scratch_session() as session:
                (restored,) = tf.raw_ops.RestoreV2(
                    prefix=checkpoint.prefix,
                    tensor_names=[name],
                    shape_and_slices=[spec],
                    dtypes=[dtype],
                )
                fetch = tf.io.serialize_tensor(restored) if dtype == tf.variant else restored
                value = session.run(fetch)
            yield Partition(name, spec, dtype), np.asarray(value, fetch.dtype.as_numpy_dtype)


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
    """A bundle that is written in parts, as a sharded Saver does."""

    def __init__(self, prefix: str, bytes_per_file: int) -> None:
        self.prefix = prefix
        self._bytes_per_file = bytes_per_file
        self._parts: list[str] = []
        self._pending: dict[Partition, np.ndarray] = {}
        self._pending_bytes = 0

    def next_part(self) -> str:
        """Where to write a bundle for `add_part`."""
        return os.path.join(self.prefix + "_temp", f"part-{len(self._parts):05d}")

    def add_part(self, prefix: str) -> None:
        self._parts.append(prefix)

    def make_room(self, size: int) -> None:
        if self._pending and self._pending_bytes + size > self._bytes_per_file:
            self.add_part(self.next_part())
            write(self._parts[-1], self._pending)
            self._pending, self._pending_bytes = {}, 0

    def add(self, partition: Partition, value: np.ndarray) -> None:
        self._pending[partition] = value
        self._pending_bytes += value.nbytes
        self.make_room(0)

    def finish(self) -> None:
        self.make_room(self._bytes_per_file + 1)
        with scratch_session() as session:
            session.run(
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=self._parts, destination_prefix=self.prefix
                )
            )


@contextlib.contextmanager
def scratch_session() -> Iterator[Any]:
    """Unlike an eager op, a Session does not copy what it is fed."""
    config = tf.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        yield session
