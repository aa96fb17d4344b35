"""How original values become the keys of a table that has lost its hash buckets.

A *field* is a run of a table's rows that one kind of value is sent to. A hashed value `v` has
the row `offset + scale * (v % buckets)`, and the key `row + declared_rows * rest`, where `rest` is
`v // buckets`, reduced to fit. In a plain field the key is the row.

docs/contributing/checkpoint-format.md specifies the record. kernels/checkpoint/key_fields.cc checks
it at a restore, by the same rule as `misfit`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

PLAIN = "id"
MODULO = "FloorMod"
STRING_HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
CROSSES = ("SparseCross", "SparseCrossHashed")
_UNKNOWN = "?"


class KeyField(NamedTuple):
    """Its rows are from `first` to below `end`.

    Attributes:
      kind: PLAIN, or the op that makes the buckets.
      offset: None if the graph computes it while it runs.
      salt: The hash's own parameters.
    """

    first: int
    end: int
    kind: str = PLAIN
    buckets: int = 0
    scale: int = 1
    offset: int | None = 0
    salt: tuple[int, ...] = ()

    @classmethod
    def parse(cls, line: str) -> KeyField:
        """Raises ValueError for what `str` cannot have written."""
        first, end, kind, *words = line.split(" ")
        if kind == PLAIN and not words:
            return cls(int(first), int(end))
        buckets, scale, offset, *salt = words
        known = None if offset == _UNKNOWN else int(offset)
        if int(buckets) < 1:
            raise ValueError(f"a field has {buckets} buckets")
        numbers = tuple(map(int, salt))
        return cls(int(first), int(end), kind, int(buckets), int(scale), known, numbers)

    def __str__(self) -> str:
        offset = _UNKNOWN if self.offset is None else self.offset
        words = (self.buckets, self.scale, offset, *self.salt) if self.is_hashed else ()
        return " ".join(map(str, (self.first, self.end, self.kind, *words)))

    @property
    def is_hashed(self) -> bool:
        return self.kind != PLAIN

    def fills(self, rows: int) -> bool:
        """Whether the row is just the bucket, in a table with no other row."""
        return (self.buckets, self.scale, self.offset) == (rows, 1, 0)

    def overlaps(self, other: KeyField) -> bool:
        return self.first < other.end and other.first < self.end

    def describe(self) -> str:
        source = f"{self.kind} with {self.buckets} buckets" if self.is_hashed else "plain ids"
        return f"rows {self.first} to {self.end - 1} by {source}"


def laps(rows: int) -> int:
    """How many keys can start from each row."""
    return (2**63 - 1) // rows


def misfit(field: KeyField, stored: Collection[KeyField], rows: int) -> str:
    """Why a graph with `field` cannot use rows that were trained with `stored`. Empty if it can."""
    if not stored:
        # Tables that were saved with no record had only such fields.
        others = [] if field.fills(rows) else ["all rows by one hash"]
    elif field in stored:
        others = []
    else:
        overlapping = sorted(filter(field.overlaps, stored), key=str)
        others = [each.describe() for each in overlapping if each.is_hashed or field.is_hashed]
    return f"it reaches {field.describe()}, and training reaches {others[0]}" if others else ""


def stays_plain(field: KeyField, stored: Collection[KeyField]) -> bool:
    """Whether training got this hash's buckets as plain ids. A graph then keeps them."""
    return {each.kind for each in stored if each.overlaps(field)} == {PLAIN}


def keys_of(field: KeyField, rows: int, values: Any, offset: int | None = None) -> np.ndarray:
    """The keys that a graph gives `values` in one field of a table that declares `rows` rows.

    Args:
      field: One of the table's `key_fields`.
      rows: The table's declared rows.
      values: A list. A string hash takes text, and integers as their decimal text. A modulo takes
        integers, a plain field ids counted from its first row, and a cross a tuple for each key.
      offset: The field's offset, if only the running graph knows it.
    """
    if not field.is_hashed:
        return np.asarray(values, np.int64) + field.first
    offset = field.offset if field.offset is not None else offset
    if offset is None:
        raise ValueError(f"the graph computes the offset of {field.describe()}. Give it as offset=")
    if field.kind == MODULO:
        whole = np.asarray(values, np.int64)
    else:
        whole = _hashed(field, field.buckets * laps(rows), values)
    if field.fills(rows):
        return whole
    rest, bucket = np.divmod(whole, field.buckets)
    return np.asarray(offset + field.scale * bucket + rows * (rest % laps(rows)))


def buckets_of(field: KeyField, values: Any) -> np.ndarray:
    """The buckets of `values` in a hashed field, as the stock graph computes them."""
    if field.kind == MODULO:
        return np.asarray(values, np.int64) % field.buckets
    return _hashed(field, field.buckets, values)


def _hashed(field: KeyField, buckets: int, values: Any) -> np.ndarray:
    if not len(values):
        return np.zeros([0], np.int64)
    with tf.Graph().as_default(), tf.Session() as session:
        if field.kind in CROSSES:
            return np.asarray(session.run(_crossed(field, buckets, values)))
        if field.kind not in STRING_HASHES:
            raise ValueError(f"this release does not know the hash {field.kind}")
        texts = [each if isinstance(each, bytes) else str(each).encode() for each in values]
        salt = {"key": list(field.salt)} if field.salt else {}
        # The oldest hash has another name for its argument.
        given = {"string_tensor" if field.kind == STRING_HASHES[0] else "input": texts}
        hashes = getattr(tf.raw_ops, field.kind)(**given, num_buckets=buckets, **salt)
        return np.asarray(session.run(hashes))


def _crossed(field: KeyField, buckets: int, values: Any) -> tf.Tensor:
    def as_column(column: tuple[Any, ...]) -> tf.Tensor:
        is_text = isinstance(column[0], (str, bytes))
        return tf.constant(column, tf.string if is_text else tf.int64)[:, None]

    columns = list(map(as_column, zip(*values)))
    inputs = {"indices": [], "values": [], "shapes": [], "dense_inputs": columns}
    if field.kind == "SparseCrossHashed":
        strong, *salt = field.salt
        return tf.raw_ops.SparseCrossHashed(
            **inputs, num_buckets=buckets, strong_hash=bool(strong), salt=salt
        )[1]
    return tf.raw_ops.SparseCross(
        **inputs,
        hashed_output=True,
        num_buckets=buckets,
        hash_key=field.salt[0],
        out_type=tf.int64,
        internal_type=tf.int64,
    )[1]
