"""The stock ops that read an exported table, and that route ids as the table's own ops do.

At small batches a request costs by the op, so each level that a table lacks adds none.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Geometry
from tfra_compat.checkpoints.pool import MULTIPLIERS
from tfra_compat.serving.layout import NO_ROW, Array, Index, Layout, Pools


class Reader:
    def __init__(self, layout: Layout, handles: Mapping[Array, tf.Tensor]) -> None:
        self._layout, self._handles = layout, handles

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        """The rows of int64 keys of any shape."""
        if keys.shape.rank == 1:
            return self._find(keys)
        row_shape = tf.constant(self._layout.rows.shape[1:], tf.int32)
        return tf.reshape(
            self._find(tf.reshape(keys, [-1])), tf.concat([tf.shape(keys), row_shape], 0)
        )

    def find_nd(self, indices: tf.Tensor) -> tf.Tensor:
        """As tf.gather_nd: the last axis has a key, and then places within its row."""
        flat = tf.reshape(indices, [-1, tf.shape(indices)[-1]])
        counted = tf.range(tf.shape(flat, out_type=tf.int64)[0])
        places = tf.concat([counted[:, None], flat[:, 1:]], 1)
        return tf.gather_nd(self._find(flat[:, 0]), tf.reshape(places, tf.shape(indices)))

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        layout = self._layout
        positions = None
        if layout.legacy:
            positions = self._probe(layout.legacy, keys % layout.geometry.declared_rows, None)
        if layout.own:
            positions = self._probe(layout.own, keys, positions)
        if positions is None:
            positions = tf.fill(tf.shape(keys), NO_ROW)
        rows = self._gather(layout.rows, positions)
        if layout.scales:
            rows = tf.cast(rows, tf.float32) * self._gather(layout.scales, positions)
        rows = tf.cast(rows, layout.dtype)
        if not layout.pools:
            return rows
        # Drawing costs by the element, so it is done only for the keys that have no row.
        missing = tf.where(tf.equal(positions, NO_ROW))
        legacy_rows = tf.gather(keys, missing) % layout.geometry.declared_rows
        return tf.tensor_scatter_nd_update(rows, missing, self._draw(layout.pools, legacy_rows))

    def _gather(self, array: Array, indices: tf.Tensor) -> tf.Tensor:
        data = tf.raw_ops.ResourceGather(
            resource=self._handles[array], indices=indices, dtype=tf.quint8
        )
        data.set_shape(indices.shape.concatenate(array.stored_shape[1:]))
        return tf.bitcast(data, array.dtype)

    def _probe(self, index: Index, keys: tf.Tensor, otherwise: tf.Tensor | None) -> tf.Tensor:
        if index.pilots is None or index.keys is None:
            return self._gather(index.positions, keys)
        pilots = self._gather(index.pilots, keys % index.pilots.shape[0])
        slots = tf.bitwise.bitwise_xor(keys, pilots) % index.keys.shape[0]
        return tf.where_v2(
            tf.equal(self._gather(index.keys, slots), keys),
            self._gather(index.positions, slots),
            tf.constant(NO_ROW, index.positions.dtype) if otherwise is None else otherwise,
        )

    def _draw(self, pools: Pools, legacy_rows: tf.Tensor) -> tf.Tensor:
        """The twin of kernels/table/pool.h, for a column of legacy rows."""
        is_shared = not any(pools.starts)
        shards = None if is_shared else _shard_of(self._layout.geometry, legacy_rows)

        def by_shard(values: Sequence[int]) -> tf.Tensor:
            return _int64(values[0]) if is_shared else tf.gather(_int64(values), shards)

        bits = by_shard(pools.bits)
        walks = by_shard([(1 << max(2 * each - 1, 0)) - 1 for each in pools.bits])
        walk = legacy_rows
        for multiplier in MULTIPLIERS:
            walk = tf.bitwise.bitwise_and((walk + 1) * multiplier, walks)
            high = tf.bitwise.right_shift(walk, bits)
            walk = tf.bitwise.bitwise_xor(walk, high)
        row_shape = self._layout.rows.shape[1:]
        steps = np.arange(math.prod(row_shape), dtype=np.int64)
        # The last xor left the high bits as they were.
        samples = walk + (high * 2 + 1) * steps
        samples = tf.bitwise.bitwise_and(samples, by_shard([2**each - 1 for each in pools.bits]))
        if not is_shared:
            samples += by_shard(pools.starts)
        drawn = self._gather(pools.samples, samples)
        return drawn if len(row_shape) == 1 else tf.reshape(drawn, [-1, *row_shape])


def _int64(value: Any) -> tf.Tensor:
    return tf.constant(value, tf.int64)


def _shard_of(geometry: Geometry, legacy_rows: tf.Tensor) -> tf.Tensor:
    if geometry.strategy == "mod":
        return legacy_rows % geometry.shards
    short, extra = divmod(geometry.declared_rows, geometry.shards)
    return tf.maximum(legacy_rows // (short + 1), (legacy_rows - extra) // short)


def route(geometry: Geometry, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each key's shard and its index there, as Geometry::Locate gives them."""
    legacy_rows, numbers = keys % geometry.declared_rows, range(geometry.shards)
    shards = _shard_of(geometry, legacy_rows)
    if geometry.strategy == "mod":
        local = legacy_rows // geometry.shards
    else:
        local = legacy_rows - tf.gather(_int64([*map(geometry.offset_of, numbers)]), shards)
    sizes = tf.gather(_int64([*map(geometry.rows_in, numbers)]), shards)
    return shards, local + keys // geometry.declared_rows * sizes


def keys_at(geometry: Geometry, shard: int, indices: tf.Tensor) -> tf.Tensor:
    """The inverse of `route`."""
    if geometry.shards == 1:
        return indices
    size = geometry.rows_in(shard)
    return indices // size * geometry.declared_rows + geometry.legacy_rows(shard, indices % size)


def route_concatenated(sizes: Sequence[int], ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each id's part of a concatenation, and its index there."""
    starts = _int64([0, *itertools.accumulate(sizes[:-1])])
    parts = tf.reduce_sum(tf.cast(ids[..., None] >= starts[1:], tf.int32), -1)
    return parts, ids - tf.gather(starts, parts)


def require(holds: tf.Tensor, message: str) -> tf.Operation:
    """Fails the request unless every element is true."""
    return tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[f"tfra_compat: {message}"])
