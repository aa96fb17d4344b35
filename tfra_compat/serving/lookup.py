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
from tfra_compat.checkpoints.pool import MULTIPLIERS, rows_for_ids
from tfra_compat.serving.layout import NO_ROW, WORD_BYTES, Array, Index, Layout, Pools, Run


class Reader:
    def __init__(self, layout: Layout, handles: Mapping[Array, tf.Tensor]) -> None:
        self._layout, self._handles = layout, handles

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        """The rows of int64 keys of any shape."""
        if keys.shape.rank == 1:
            return self._find(keys)
        row_shape = tf.constant(self._layout.row_shape, tf.int32)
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
        assert layout.rows
        positions, is_missing = self._locate(keys)
        if is_missing is not None and not layout.pools:
            positions = tf.where(is_missing, tf.fill(tf.shape(keys), _int64(NO_ROW)), positions)
        rows = self._gather(layout.rows, positions)
        if layout.scales:
            rows = tf.cast(rows, tf.float32) * self._gather(layout.scales, positions)
        rows = tf.cast(rows, layout.dtype)
        return self._with_draws(layout.pools, rows, keys, is_missing) if layout.pools else rows

    def _with_draws(
        self, pools: Pools, rows: tf.Tensor, keys: tf.Tensor, is_missing: tf.Tensor
    ) -> tf.Tensor:
        # Drawing costs by the element, so it is done only for the keys that have no row.
        missing = tf.where(is_missing)
        drawn = self._draw(pools, tf.gather(keys, missing))
        return tf.tensor_scatter_nd_update(rows, missing, drawn)

    def _locate(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Each key's position in `rows`, and whether it has none. Then it gets any position."""
        layout = self._layout
        own = layout.own and self._probe(layout.own, keys)
        base = layout.base and self._probe_base(layout.base, keys)
        if own and base:
            is_missing = None if base[1] is None else own[1] & base[1]
            return tf.where(own[1], base[0], own[0]), is_missing
        return own or base or (tf.zeros_like(keys), tf.ones_like(keys, tf.bool))

    def _gather(self, array: Array, indices: tf.Tensor) -> tf.Tensor:
        data = tf.raw_ops.ResourceGather(
            resource=self._handles[array], indices=indices, dtype=tf.int32
        )
        data.set_shape(indices.shape.concatenate(array.stored_shape[1:]))
        return decode(array, data)

    def _probe_base(
        self, index: Index | Run, keys: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        fresh_ids = self._layout.fresh_ids
        if fresh_ids and isinstance(index, Index):
            return self._probe(index, keys)
        base_rows = keys % self._layout.geometry.declared_rows
        positions, is_missing = self._probe(index, base_rows)
        return positions, tf.not_equal(base_rows, keys) if fresh_ids else is_missing

    def _probe(self, index: Index | Run, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        if isinstance(index, Run):
            return _offset_of(self._layout.geometry, keys) + index.first_position, None
        if len(index.slots) == 1:
            pilots = self._gather(index.pilots, keys % index.buckets[0])
            slots = tf.bitwise.bitwise_xor(keys, pilots) % index.slots[0]
        else:
            sizes = np.array([index.buckets, index.slots]).T
            extents = np.concatenate([sizes, np.cumsum(sizes, axis=0) - sizes], axis=1)
            by_key = tf.gather(_int64(extents), keys % len(extents))
            bucket_count, slot_count, first_bucket, first_slot = tf.unstack(by_key, axis=1)
            pilots = self._gather(index.pilots, first_bucket + keys % bucket_count)
            slots = first_slot + tf.bitwise.bitwise_xor(keys, pilots) % slot_count
        stored, positions = tf.unstack(self._gather(index.entries, slots), axis=1)
        return positions, tf.not_equal(stored, keys)

    def _draw(self, pools: Pools, keys: tf.Tensor) -> tf.Tensor:
        """The twin of kernels/table/pool.h, for a column of keys."""
        geometry, is_shared = self._layout.geometry, not any(pools.starts)
        shards = None if is_shared else _shard_of(geometry, keys % geometry.declared_rows)

        def by_shard(values: Sequence[int]) -> tf.Tensor:
            return _int64(values[0]) if is_shared else tf.gather(_int64(values), shards)

        bits = by_shard(pools.bits)
        walks = by_shard([(1 << max(2 * each - 1, 0)) - 1 for each in pools.bits])
        rows, row_shape = geometry.declared_rows, self._layout.row_shape
        walk = keys % (rows_for_ids(rows, row_shape) if self._layout.fresh_ids else rows)
        for multiplier in MULTIPLIERS:
            walk = tf.bitwise.bitwise_and((walk + 1) * multiplier, walks)
            high = tf.bitwise.right_shift(walk, bits)
            walk = tf.bitwise.bitwise_xor(walk, high)
        steps = np.arange(math.prod(row_shape), dtype=np.int64)
        # The last xor left the high bits as they were.
        samples = walk + (high * 2 + 1) * steps
        samples = tf.bitwise.bitwise_and(samples, by_shard([2**each - 1 for each in pools.bits]))
        if not is_shared:
            samples += by_shard(pools.starts)
        drawn = self._gather(pools.samples, samples)
        return drawn if len(row_shape) == 1 else tf.reshape(drawn, [-1, *row_shape])


class OrdinaryReader(Reader):
    """For a table whose own variables hold its declared rows. Gradients reach them."""

    def __init__(
        self,
        layout: Layout,
        handles: Mapping[Array, tf.Tensor],
        geometry: Geometry,
        partitions: Sequence[tf.Tensor],
    ) -> None:
        """`partitions` has the handles of all, or of the one that the keys belong to."""
        super().__init__(layout, handles)
        self._geometry, self._partitions = geometry, partitions

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        layout, base_rows = self._layout, keys % self._geometry.declared_rows
        rows = self._read(base_rows)
        if not layout.fresh_ids:
            return rows
        if layout.pools:
            return self._with_draws(layout.pools, rows, keys, tf.not_equal(base_rows, keys))
        return filled_unless(tf.equal(base_rows, keys), rows, layout.constant)

    def _read(self, base_rows: tf.Tensor) -> tf.Tensor:
        def gather(handle: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
            dtype = self._layout.dtype
            rows = tf.raw_ops.ResourceGather(resource=handle, indices=indices, dtype=dtype)
            rows.set_shape([None, *self._layout.row_shape])
            return rows

        count = len(self._partitions)
        if self._geometry.shards == 1:
            return gather(self._partitions[0], base_rows)
        shards, indices = _locate_declared(self._geometry, base_rows)
        if count == 1:
            return gather(self._partitions[0], indices)
        shards = tf.cast(shards, tf.int32)
        rows = list(map(gather, self._partitions, tf.dynamic_partition(indices, shards, count)))
        return tf.dynamic_stitch(
            tf.dynamic_partition(tf.range(tf.size(shards)), shards, count), rows
        )


def with_tripwire(rows: tf.Tensor, handle: tf.Tensor, table: str) -> tf.Tensor:
    """The same rows. Computing the gradient of the variable behind `handle`, a zero, fails.

    The square root is infinitely steep there, and CheckNumerics checks gradients too. An op with no
    gradient would already fail when tf.function builds one that never runs.
    """
    message = (
        f"tfra_compat: this export holds the table '{table}' in a form that cannot be trained. To "
        "train it, warm-start the model's own code from the export. To keep it fixed, leave its "
        ".SERVING/tripwire variable out of the gradient"
    )
    zero = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
    zero.set_shape([])
    return rows - tf.cast(tf.pow(tf.check_numerics(zero, message), 0.5), rows.dtype)


def decode(array: Array, words: tf.Tensor) -> tf.Tensor:
    """The values of rows that were read from an array."""
    values = tf.bitcast(words, array.dtype)
    if array.dtype.size >= WORD_BYTES:
        return values
    row_shape, width = array.shape[1:], array.row_words * WORD_BYTES // array.dtype.size
    values = tf.reshape(values, [-1, width])
    if width > math.prod(row_shape):
        values = values[:, : math.prod(row_shape)]
    if words.shape.rank == 2:
        return values if len(row_shape) == 1 else tf.reshape(values, [-1, *row_shape])
    return tf.reshape(
        values, tf.concat([tf.shape(words)[:-1], tf.constant(row_shape, tf.int32)], 0)
    )


def _int64(value: Any) -> tf.Tensor:
    return tf.constant(value, tf.int64)


def _shard_of(geometry: Geometry, base_rows: tf.Tensor) -> tf.Tensor:
    if geometry.strategy == "mod":
        return base_rows % geometry.shards
    short, extra = divmod(geometry.declared_rows, geometry.shards)
    return tf.maximum(base_rows // (short + 1), (base_rows - extra) // short)


def _offset_of(geometry: Geometry, base_rows: tf.Tensor) -> tf.Tensor:
    """Where the rows are when the partitions follow one another."""
    if geometry.strategy == "div" or geometry.shards == 1:
        return base_rows
    starts = _int64([*map(geometry.offset_of, range(geometry.shards))])
    return tf.gather(starts, base_rows % geometry.shards) + base_rows // geometry.shards


def _locate_declared(geometry: Geometry, base_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    shards = _shard_of(geometry, base_rows)
    if geometry.strategy == "mod":
        return shards, base_rows // geometry.shards
    starts = _int64([*map(geometry.offset_of, range(geometry.shards))])
    return shards, base_rows - tf.gather(starts, shards)


def route(geometry: Geometry, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each key's shard and its index there, as Geometry::Locate gives them."""
    shards, local = _locate_declared(geometry, keys % geometry.declared_rows)
    sizes = tf.gather(_int64([*map(geometry.rows_in, range(geometry.shards))]), shards)
    return shards, local + keys // geometry.declared_rows * sizes


def keys_at(geometry: Geometry, shard: int, indices: tf.Tensor) -> tf.Tensor:
    """The inverse of `route`."""
    if geometry.shards == 1:
        return indices
    size = geometry.rows_in(shard)
    return indices // size * geometry.declared_rows + geometry.base_rows(shard, indices % size)


def route_concatenated(sizes: Sequence[int], ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each id's part of a concatenation, and its index there."""
    starts = _int64([0, *itertools.accumulate(sizes[:-1])])
    parts = tf.reduce_sum(tf.cast(ids[..., None] >= starts[1:], tf.int32), -1)
    return parts, ids - tf.gather(starts, parts)


def filled_unless(holds: tf.Tensor, rows: tf.Tensor, value: Any) -> tf.Tensor:
    """`holds` has the shape of the first axes of `rows`. A product would keep a NaN."""
    ones = tf.ones([tf.rank(rows) - tf.rank(holds)], tf.int32)
    mask = tf.reshape(holds, tf.concat([tf.shape(holds), ones], 0))
    result = tf.where_v2(mask, rows, tf.constant(value, rows.dtype))
    result.set_shape(rows.shape)
    return result


def require(holds: tf.Tensor, message: str) -> tf.Operation:
    """Fails the request unless every element is true."""
    return tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[f"tfra_compat: {message}"])
