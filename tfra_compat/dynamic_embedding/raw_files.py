"""TFRA's raw files: for each shard and rank, an array of keys and one of values."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.explicit import Table
from tfra_compat.native import ops


def routing_mask(key_dtype: tf.DType) -> int:
    """The bits of a key by which TFRA chooses its shard and its rank, on this TensorFlow."""
    return 2**31 - 1 if key_dtype == tf.int64 and tf.test.is_built_with_cuda() else -1


class Files:
    """The files of one table and one rank."""

    def __init__(
        self,
        table: BaseVariable,
        folder: Any,
        folder_variable: str | None,
        ranks: int,
        rank: int,
        names: Sequence[str] | None,
    ) -> None:
        if tf.string in (table.key_dtype, table.value_dtype):
            raise TypeError(
                f"raw files cannot hold the strings of '{table.name}'. Use a checkpoint"
            )
        if not 0 <= rank < ranks:
            raise ValueError(f"proc_rank must be from 0 to proc_size - 1, not {rank} of {ranks}")
        shards = table.shard_num
        if names is None:
            flat = table.name.replace("/", "_")
            names = [f"{flat}_mht_{i + 1}of{shards}_rank{rank}_size{ranks}" for i in range(shards)]
        elif isinstance(names, str) or len(names) != shards or len(set(names)) != shards:
            raise ValueError(f"file_name_list must hold {shards} different names, not {names!r}")
        folder = os.environ.get(folder_variable or "") or folder
        if isinstance(folder, os.PathLike):
            folder = os.fspath(folder)
        if not tf.is_tensor(folder) and not folder:
            raise ValueError("dirpath is empty")
        self._table = table
        self._stems = tf.strings.join([folder, tf.constant(list(names))], "/")

    def write(self, table: Table, slot: str | None, append: bool, buffer_size: int) -> Any:
        earlier: list[Any] = []
        for shard, handle in enumerate(table.handles):
            with tf.control_dependencies(earlier), tf.device(table.devices[shard]):
                written = ops.tfra_compat_write_raw_files(
                    handle,
                    self._stems,
                    routing_mask=routing_mask(table.key_dtype),
                    most_rows=buffer_size,
                    append=append,
                    first=shard == 0,
                    last=shard == len(table.devices) - 1,
                    **table._columns([slot]),
                )
            earlier = [written]
        return tf.group(earlier)

    def read(self, all_parts: bool, buffer_size: int) -> Any:
        table = self._table
        row = {"key_dtype": table.key_dtype, "dtype": table.value_dtype, "dim": table.dim}

        def load(chunk: tf.Tensor) -> tf.Tensor:
            keys, rows = ops.tfra_compat_read_raw_chunk(stems[chunk], ranges[chunk], **row)
            with tf.control_dependencies([table.upsert(keys, rows)]):
                return chunk + 1

        with tf.device(table.devices[0]), tf.device("/CPU:0"):
            stems, ranges = ops.tfra_compat_list_raw_chunks(
                self._stems, most_rows=buffer_size, all_parts=all_parts, **row
            )
            # In turn: an appended row must replace the earlier one.
            done = tf.while_loop(lambda chunk: chunk < tf.size(stems), load, [0], None, 1)
        return tf.group(done)
