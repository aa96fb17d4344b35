"""A checkpoint's tables, as the reader that restores them sees them: kernels/checkpoint/."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.geometry import Geometry
from tfra_compat.checkpoints.key_fields import KeyField
from tfra_compat.native.reader import Reply

# In the name of every tensor of a table.
MARKER = "/.TFRA_COMPAT/"
# In the name of every array of an exported table.
ARRAY_MARKER = "/.SERVING/"
BASES_FOLDER = "tfra_compat_bases"
TEXT_PARTS = {
    "key_lengths": np.int64,
    "key_bytes": np.uint8,
    "value_lengths": np.int64,
    "value_bytes": np.uint8,
}


class Level(enum.Enum):
    """A key reads its own row, or else its base row, or else the pool. Values are as stored."""

    BASE = "legacy"
    OWN = "own"


class Checkpoint:
    """A checkpoint's variables, static and dynamic, by the names that the model gave them.

    A folder of TFRA's raw files opens too, and so does an export's `variables/variables`.

    Attributes:
      tensor_names: All that is stored, in order, also what stock TensorFlow does not list.
      table_names: Of the variables that were saved as tables, in keyed form or in stock form.
      static_names: Of the others.
      exported_names: Those of its tables that are read from the arrays of an export.
      base_ids: Of the full saves in BASES_FOLDER that it builds on.
      raw_folder: Where TFRA's Saver put the rows, if not in the checkpoint. Otherwise empty.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.reader = found = Reply("Open", prefix)
        self.tensor_names = names = found.texts("name")
        tables = {name.partition(MARKER)[0] for name in names if MARKER in name}
        self.static_names = [name for name in names if MARKER not in name and name not in tables]
        arrays = {name.rpartition(ARRAY_MARKER)[0] for name in names if ARRAY_MARKER in name}
        self.exported_names = arrays.difference(tables, names)
        self.table_names = sorted(tables | self.exported_names)
        self.base_ids = set(found.texts("base_id"))
        (self.raw_folder,) = found.texts("raw_folder")
        self.has_tfra_shards = bool(found["has_tfra_shards"])

    def table(self, name: str) -> SavedTable:
        return SavedTable(self, name)

    def count_partitions(self, static_name: str) -> int:
        """How many a variable was saved from, or 0 if any is absent."""
        found = Reply("Tensor", self.reader, static_name)
        sizes = found.all["stored_rows"]
        return len(sizes) if [sum(sizes)] == found.all["rows"] else 0

    def count_rows(self, static_name: str) -> int:
        return sum(Reply("Tensor", self.reader, static_name).all["rows"])

    def has_from_tfra(self, name: str) -> bool:
        """TFRA writes `_` for `/`, so its tables and slots cannot be listed, only asked for."""
        if self.has_tfra_shards and Reply("FindTfra", self.reader, name)["found"]:
            return True
        return bool(self.raw_folder) and Checkpoint(self.raw_folder).has_from_tfra(name)


class SavedTable:
    """One variable that was saved as a table: the weights, or one optimizer slot.

    Attributes:
      keys_from: The variable that it shares its keys with. For a slot, the weights.
      wide: The keys are widened hashes, and the base rows are their former buckets.
      is_own_variable: It is a Keras optimizer's slot of one partition, and has only that shard.
      texts: For each of the TEXT_PARTS that it has, the sizes of its tensors, by name.
    """

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.prefix, self.name = checkpoint.prefix, name
        self.reader = found = Reply("Table", checkpoint.reader, name)
        (self.keys_from,) = found.texts("keys_from")
        self.dtype = tf.as_dtype(found["dtype"].decode())
        self.shape = tuple(found.all["shape"])
        self.row_shape = self.shape[1:]
        self.row_bytes = math.prod(self.row_shape) * self.dtype.size
        self.geometry = Geometry(self.shape[0], found["shards"], found["strategy"].decode())
        self.wide, self.is_own_variable = bool(found["wide"]), bool(found["is_own_variable"])
        rows = self.geometry.rows_in(found["shard"]) if self.is_own_variable else self.shape[0]
        self.static_shape = (rows, *self.row_shape)
        self.texts: dict[str, dict[str, int]] = {}
        for tensor, size in zip(found.texts("text"), found.all["text_size"]):
            self.texts.setdefault(tensor.rpartition("/")[2], {})[tensor] = size

    @functools.cached_property
    def shards(self) -> list[SavedShard]:
        """Without those that are saved under other names: see kernels/checkpoint/slot_name.h."""
        return [SavedShard(self, number) for number in self.reader.all["shard"]]

    @functools.cached_property
    def key_fields(self) -> frozenset[KeyField]:
        """How original values became its keys. Empty if they are ids, or it has no record."""
        try:
            return frozenset(map(KeyField.parse, self.reader.texts("key_field")))
        except ValueError:
            cause = "its record of how keys are made is damaged"
            raise self.error(tf.errors.DataLossError, cause) from None

    def met_ids_out_of_range(self) -> bool:
        """Whether it holds rows for ids outside the declared ones, or read zeros for them."""
        return bool(Reply("Range", self.reader)["met_ids_out_of_range"])

    def read_texts(self, part: str) -> Iterator[np.ndarray]:
        for name in self.texts.get(part, ()):
            yield np.frombuffer(Reply("Bytes", self.reader, name)["bytes"], TEXT_PARTS[part])

    def error(self, kind: type[Exception], cause: object) -> Exception:
        """A `tf.errors` exception, worded as the ops word theirs."""
        where = f"tfra_compat: table '{self.name}': checkpoint '{self.prefix}'"
        return kind(None, None, f"{where}: {cause}")


class SavedShard:
    """One shard of a SavedTable. The arrays that it gives are read-only.

    Attributes:
      rows: How many each level has.
      base_rows_are_initial: The base rows only hold the initial value of a small table.
      pool_is_trained: Whole-table updates have changed the pool.
      base: The prefix of the full save that this one builds on. Empty unless it is incremental.
      is_stock: It is in stock form, so TensorFlow reads its rows without this package.
      zeros_out_of_range: Whether ids outside the declared rows read zeros when it was saved.
      was_in_redis: The table that was saved lived in Redis.
    """

    def __init__(self, table: SavedTable, number: int) -> None:
        self.number, self._reader = number, table.reader
        self._dtype, self._row_shape = table.dtype.as_numpy_dtype, table.row_shape
        found = Reply("Shard", self._reader, number)
        self.rows = {Level.BASE: found["base_rows"], Level.OWN: found["own_rows"]}
        self.has_every_base_row = self.rows[Level.BASE] == table.geometry.rows_in(number)
        self.base_rows_are_initial = bool(found["base_rows_are_initial"])
        self.pool_is_trained = bool(found["pool_is_trained"])
        (self.base,) = found.texts("base")
        self.is_stock = bool(found["is_stock"])
        self.zeros_out_of_range = bool(found["zeros_out_of_range"])
        self.was_in_redis = bool(found["was_in_redis"])

    def pool(self) -> np.ndarray:
        """The samples that `draw_rows` makes unwritten rows from."""
        return np.frombuffer(Reply("Shard", self._reader, self.number)["pool"], self._dtype)

    def chunks(
        self, level: Level, check_policy: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The global keys of one level and their rows, a few megabytes at a time.

        Variables with the same `keys_from` give their keys in the same order. Damage can raise
        as late as after the last chunk, and with `check_policy` also damage to a policy's state.
        """
        stream = Reply("Rows", self._reader, self.number, level is Level.OWN, check_policy)
        while (chunk := Reply("Next", stream)).all:
            keys = np.frombuffer(chunk["keys"], np.int64)
            rows = np.frombuffer(chunk["rows"], self._dtype)
            yield keys, rows.reshape(len(keys), *self._row_shape)

    def has_usage(self) -> bool:
        """Whether a policy ranks its own rows. Only the variable that holds the keys says so."""
        return any(Reply("Policy", self._reader, self.number).all["has_usage"])

    def usage(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each chunk of own rows, their counts, and the steps for which they have been idle."""
        policy = Reply("Policy", self._reader, self.number)
        stream = Reply("Rows", self._reader, self.number, True, True)
        while (chunk := Reply("Next", stream)).all:
            _, times, levels = np.frombuffer(chunk["usage"], np.int64).reshape(-1, 3).T
            # A row that was updated during the save is ahead of the policy's clocks.
            yield np.maximum(levels - policy["level"], 0), np.maximum(policy["time"] - times, 0)

    def waiting(self) -> np.ndarray:
        """For each key that waits for a row, the key and its count."""
        chunks = Reply("Policy", self._reader, self.number).all["waiting"]
        return np.frombuffer(b"".join(chunks), np.int64).reshape(-1, 2)


def is_own_variable(name: str, weights: str, shard: int) -> bool:
    """Whether `name` is a slot of one partition of `weights`, and a whole variable in stock."""
    return bool(Reply("IsOwnVariable", name, weights, shard)["is"])
