"""How the values that a model is given become keys, for any table: with buckets or without.

A checkpoint records the fields only of a table that has lost its buckets. For the others only a
graph shows them: see lowering/keys/value_origins.py.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfra_compat.checkpoints import key_fields
from tfra_compat.checkpoints.key_fields import STRING_HASHES, KeyField

LEAST, MOST = -(2**63), 2**63 - 1
OWN, BUCKET, INITIAL = "own", "bucket", "initial"
_NO_RECORD = "nothing records how the model turns values into its ids"


class FieldError(ValueError):
    """Values cannot be turned into keys."""


class NoKeyError(FieldError):
    """Not in this field, however it is named."""


class ValueField(NamedTuple):
    """One way from a value to a key. In a plain field the key is `offset + scale * value`.

    Attributes:
      origin: What the graph calls the values.
      obstacle: Why keys cannot be computed from them. Empty if they can.
      is_widened: A key holds the whole hash, and not just the row.
      least, most: The keys that a plain field may reach, or the values that reach a modulo.
      masked: As text, the values for which the model takes another row than their hash's.
    """

    field: KeyField
    origin: str = ""
    obstacle: str = ""
    is_widened: bool = False
    least: int = LEAST
    most: int = MOST
    masked: tuple[str, ...] = ()

    @property
    def takes_text(self) -> bool:
        return self.field.kind in STRING_HASHES

    @property
    def sources(self) -> tuple[str, str, str]:
        """Whose row a value reads, by the level that has it: initial, base or own."""
        is_shared = self.field.is_hashed and not self.is_widened
        return (
            INITIAL,
            BUCKET if is_shared or self.is_widened else OWN,
            BUCKET if is_shared else OWN,
        )

    def describe(self) -> str:
        field = self.field
        what = field.describe() if field.is_hashed else f"rows from {field.first} by plain ids"
        return f"{what}, from {self.origin}" if self.origin else what

    def keys(self, declared_rows: int, values: Sequence[Any]) -> np.ndarray:
        field = self.field
        scale, offset = (1, 0) if field.is_hashed else (field.scale, field.offset or 0)
        for value in (min(values), max(values)) if len(values) and not self.takes_text else ():
            if not self.least <= offset + scale * int(value) <= self.most:
                raise FieldError(f"id {value} is outside the field of {self.describe()}")
        for value in values if self.masked else ():
            if (text := as_text(value)) in self.masked:
                raise FieldError(f"the model masks the id {text!r}, and does not look up its row")
        if self.is_widened and field.is_hashed:
            return key_fields.keys_of(field, declared_rows, values)
        if field.is_hashed:
            return key_fields.buckets_of(field, values) * field.scale + field.offset
        return np.asarray(values, np.int64) * field.scale + offset


def as_text(value: object) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def of_keys(declared_rows: int, wide: bool) -> ValueField:
    """For values that are keys already."""
    return ValueField(KeyField(0, declared_rows), is_widened=wide)


def as_trained(
    shown: Sequence[ValueField] | None, rows: int, wide: bool, record: Collection[KeyField]
) -> list[ValueField]:
    """The fields of a table, from those that a graph shows, if there is one, and its record."""
    unknown = [ValueField(KeyField(0, rows), obstacle=_NO_RECORD)]
    if not wide:
        return list(shown or unknown)
    hashed = {each for each in record if each.is_hashed}
    plain = set(record) - hashed
    found = [ValueField(each, obstacle=_NO_RECORD) for each in plain] if shown is None else []
    unseen = set(hashed)
    for each in shown or ():
        field = each.field
        forms = {field, field._replace(first=0, end=rows, offset=None)}
        if forms & hashed or (not record and field.fills(rows)):
            found.append(each._replace(is_widened=True))
            unseen -= forms
            continue
        if not field.is_hashed:
            # Any other key would be some hashed value's.
            placed = [other for other in hashed if other.offset is not None]
            end = min([rows, *(other.first for other in placed if other.end > field.first)])
            field = field._replace(end=end)
            each = each._replace(least=max(each.least, field.first), most=min(each.most, end - 1))
        if field.first < field.end and any(map(field.overlaps, plain)):
            found.append(each)
    found += [ValueField(each, obstacle=obstacle_of(each), is_widened=True) for each in unseen]
    return sorted(found, key=lambda each: (each.field.first, each.describe())) or unknown


def obstacle_of(field: KeyField) -> str:
    if field.kind in key_fields.CROSSES:
        return f"its keys come from {field.kind}, which hashes several values together"
    return ""


def choose(fields: Sequence[ValueField], name: str, parameter: str) -> ValueField:
    """Takes a field's first row or a part of its description, and after an `@` its offset.

    `parameter` is how the user gives that name.
    """
    wanted, _, offset = name.partition("@")
    found = (
        [each for each in fields if wanted and wanted == each.origin]
        or [each for each in fields if wanted == str(each.field.first)]
        or [each for each in fields if not wanted.isdigit() and wanted in each.describe()]
    )
    if len(found) != 1:
        count = f"{len(found)} fields match" if found else "no field matches"
        cause = f"{count} {wanted!r}" if wanted else f"it has {len(fields)} fields"
        listing = "".join(f"\n  {each.describe()}" for each in fields)
        remedy = f"Name one with {parameter}, by its first row or by a part of its line"
        raise FieldError(f"{cause}. {remedy}:{listing}")
    [chosen] = found
    if chosen.obstacle:
        raise NoKeyError(f"its keys cannot be computed from a value, because {chosen.obstacle}")
    field = chosen.field
    if field.offset is not None:
        if offset:
            raise FieldError(f"the field of {chosen.describe()} takes no offset")
        return chosen
    if (
        not offset.isdecimal()
        or not 0 <= int(offset) + field.scale * (field.buckets - 1) < field.end
    ):
        raise FieldError(
            f"the model computes the offset of its {field.buckets} buckets while it runs. Give "
            f"that row after an @, as in {parameter}{wanted}@0"
        )
    return chosen._replace(field=field._replace(offset=int(offset)))


def from_json(listed: list[Any]) -> ValueField:
    """JSON has tuples as lists."""
    field = KeyField(*listed[0])
    found = ValueField(field._replace(salt=tuple(field.salt)), *listed[1:])
    return found._replace(masked=tuple(found.masked))
