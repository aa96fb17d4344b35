"""Reads and writes a bundle partition by partition, which TensorFlow's Python reader cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.bundle import Bundle
from tfra_compat.checkpoints.format import MARKER
from tfra_compat.native import ops


@dataclasses.dataclass(frozen=True)
class Piece:
    """A tensor, or the partition of it that a Saver describes as `shape_and_slice`."""

    name: str
    shape_and_slice: str
    dtype: Any


def check_index(bundle: Bundle) -> list[tuple[str, str]]:
    """Returns every name and slice. Python's reader would silently skip a damaged block."""
    with _session() as session:
        listed = session.run(ops.tfra_compat_list_pieces(bundle.prefix))
    return [(name.decode(), spec.decode()) for name, spec in listed]


def partitions(prefix: bytes, names: Sequence[bytes]) -> list[tuple[int, str]]:
    """How many each variable was saved from, or 0 if any is absent; and a table's strategy."""
    with _session() as session:
        counts, strategies = session.run(ops.tfra_compat_saved_partitions(prefix, names))
    return [(int(count), each.decode()) for count, each in zip(counts, strategies)]


def static_pieces(
    bundle: Bundle, tables: Collection[str] = ()
) -> Iterator[tuple[Piece, np.ndarray]]:
    """All that is not a table, and the tensors of `tables`, each with its value.

    A variant, as of an iterator, comes serialized.
    """
    for name, spec in check_index(bundle):
        if MARKER in name and name.partition(MARKER)[0] not in tables:
            continue
        piece = Piece(name, spec, bundle.dtypes[name])
        with _session() as session:
            restore = tf.raw_ops.RestoreV2(
                prefix=bundle.prefix,
                tensor_names=[name],
                shape_and_slices=[spec],
                dtypes=[piece.dtype],
            )
            fetch = tf.io.serialize_tensor(restore[0]) if piece.dtype == tf.variant else restore[0]
            value = session.run(fetch)
        yield piece, np.asarray(value, fetch.dtype.as_numpy_dtype)


def write(prefix: str, values: dict[Piece, np.ndarray]) -> None:
    with _session() as session:
        inputs = [tf.placeholder(tf.string if x.dtype == tf.variant else x.dtype) for x in values]
        save = tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[piece.name for piece in values],
            shape_and_slices=[piece.shape_and_slice for piece in values],
            tensors=[
                tf.io.parse_tensor(fed, tf.variant) if piece.dtype == tf.variant else fed
                for piece, fed in zip(values, inputs)
            ],
        )
        session.run(save, dict(zip(inputs, values.values())))


def merge(parts: Sequence[str], prefix: str) -> None:
    with _session() as session:
        session.run(
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)
        )


@contextlib.contextmanager
def replacing(prefix: str) -> Iterator[str]:
    """Yields where to write a checkpoint, which then takes the place of `prefix` in one step."""
    with _session() as session:
        staged = session.run(
            ops.tfra_compat_stage_save(prefix, tf.constant([], tf.string), merges=False)
        )
    yield staged.decode()
    with _session() as session:
        session.run(ops.tfra_compat_publish_save(staged, prefix))


class Writer:
    """A bundle that is written in parts, as a sharded Saver does."""

    def __init__(self, prefix: str, bytes_per_file: int) -> None:
        self.prefix = prefix
        self._bytes_per_file = bytes_per_file
        self._parts: list[str] = []
        self._pending: dict[Piece, np.ndarray] = {}
        self._pending_bytes = 0

    def make_room(self, size: int) -> None:
        if self._pending and self._pending_bytes + size > self._bytes_per_file:
            self._parts.append(os.path.join(self.prefix + "_temp", f"part-{len(self._parts):05d}"))
            write(self._parts[-1], self._pending)
            self._pending, self._pending_bytes = {}, 0

    def add(self, piece: Piece, value: np.ndarray) -> None:
        self._pending[piece] = value
        self._pending_bytes += value.nbytes
        self.make_room(0)

    def finish(self) -> None:
        self.make_room(self._bytes_per_file + 1)
        merge(self._parts, self.prefix)


@contextlib.contextmanager
def _session() -> Iterator[Any]:
    """Unlike an eager op, a Session does not copy what it is fed."""
    config = tf.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        yield session
