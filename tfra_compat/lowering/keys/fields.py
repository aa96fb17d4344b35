"""Works out a table's fields, and whether its hashes can lose their buckets among them.

Keys of one value must be equal wherever it is looked up. So ids that are no hashes may not reach
the rows of a hash: they could be its buckets, computed elsewhere. Their own rows are a plain field.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from tfra_compat.checkpoints import key_fields
from tfra_compat.checkpoints.key_fields import MODULO, STRING_HASHES, KeyField
from tfra_compat.graph import constants
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.discover.tables import Obstacle, Table
from tfra_compat.lowering.keys import buckets, moves, operands
from tfra_compat.lowering.keys.origins import Path

# They give a model's features, as opposed to ids that it samples or predicts.
_INPUTS = re.compile(r"Placeholder|Iterator|Queue|Parse|Decode|StringToNumber|LookupTable|Cast")


class Narrow(Exception):
    """Why a table keeps its buckets. With no `node`, it is the user's choice."""

    def __init__(self, reason: str, node: str | None = None) -> None:
        self.obstacle = Obstacle(reason, node)


class Guard(NamedTuple):
    """Ids that may be out of range while the graph runs. They must not become another's key."""

    end: int
    # A negative id with no rest is refused as it is.
    has_rest: bool


class Fields:
    """Takes the origins of the ids of each op on the table: first all by `add`, then by `check`.

    Attributes:
      stored: The fields that the table already has rows for, in a checkpoint or a Session.
      removed: By the output of a hash, the bucket counts in it that are kept all the same.
      offers: How the user could remove the buckets that the defaults keep.
    """

    def __init__(self, graph: Graph, table: Table, stored: Collection[KeyField] | None) -> None:
        self._graph, self._table, self.stored = graph, table, stored
        self.hashed: set[KeyField] = set()
        self.plain: set[KeyField] = set()
        self.removed: dict[Tensor, frozenset[int]] = {}
        self.guards: dict[Tensor, Guard] = {}
        self.offers: dict[Tensor, str] = {}
        self.has_negative_padding = self._has_open_mask = False
        self._vocabularies: dict[KeyField, set[Tensor | None]] = {}

    def copy(self) -> Fields:
        other = copy.copy(self)
        for name in ("hashed", "plain", "removed", "guards", "offers", "_vocabularies"):
            setattr(other, name, getattr(self, name).copy())
        return other

    @property
    def all(self) -> frozenset[KeyField]:
        return frozenset(self.hashed | self.plain)

    @property
    def fill_the_table(self) -> bool:
        return all(each.fills(self._table.rows) for each in self.all)

    @property
    def may_stray(self) -> bool:
        """Whether a run may find an id that has no key, and put a negative number in its place."""
        return bool(self.guards) or self._has_open_mask

    @property
    def are_signed(self) -> bool:
        """Any id is a key once the modulo that fills a table is gone."""
        rows = self._table.rows
        return any(each.kind == MODULO and each.fills(rows) for each in self.hashed)

    def leaves_room_for_words(self, path: Path) -> bool:
        """Whether more words would move this hash to rows that are free. Its field could not go."""
        graph, rows = self._graph, self._table.rows
        terms = (term for each in path.steps for term in graph[each].inputs)
        if path.tensor not in self.removed or not any(operands.is_size(graph, x) for x in terms):
            return False
        starts = {rows, *(each.first for each in self.all)}
        return any(each.end not in starts for each in self.bucket_fields(path))

    def add(self, origins: list[Path], reader: str) -> None:
        """Notes the hashes."""
        for path in origins:
            made = list(self.bucket_fields(path))
            kept = frozenset(each.buckets for each in made if self._keeps(path, each))
            for field in (each for each in made if each.buckets not in kept):
                if self.removed.setdefault(path.tensor, kept) != kept:
                    self._refuse(path, "would keep its buckets in only some of its lookups")
                self._check_hash(path, field)
                self.hashed.add(field)
                self._has_open_mask |= path.has_open_mask
                added = {operands.vocabulary_of(self._graph, each) for each in path.added}
                self._vocabularies[field] = added | self._vocabularies.get(field, set())
                if path.added:
                    self._guard(path, Guard(self._table.rows, has_rest=True))

    def check(self, origins: list[Path], reader: str) -> None:
        """Notes the other ids that the op `reader` gets."""
        graph, rows = self._graph, self._table.rows
        origins = [each for each in origins if not moves.is_empty(graph, each.tensor)]
        has_hashes = any(each.tensor in self.removed for each in origins)
        are_constants = all(self._constant(each) is not None for each in origins)
        for path in origins:
            # The gradient of a v1 loop starts from zeros for the first row of each partition.
            if path.is_local and self._constant(path) == 0 and not are_constants:
                continue
            if path.obstacle:
                raise Narrow(path.obstacle)
            if path.offer:
                self.offers[path.tensor] = path.offer
            if path.is_local or path.is_cut or moves.is_container(graph, path.tensor):
                self._refuse_plain(path)
            elif made := list(self.bucket_fields(path)):
                kept = self.removed.get(path.tensor)
                for field in made:
                    if kept is None or field.buckets in kept:
                        self._add_plain(path, field.first, field.end)
                    elif self._keeps(path, field):
                        self._refuse(path, "would keep its buckets in only some of its lookups")
                if (path.added or path.has_open_mask) and kept is None:
                    self._guard(path, Guard(rows, has_rest=False))
            elif (value := self._constant(path)) is None:
                self._add_ids(path, has_hashes)
            elif path.added and not are_constants:
                self._guard(path, Guard(rows, has_rest=False))
            else:
                reached = [self._row(path, value, each) for each in path.offsets.values]
                self.has_negative_padding |= min(reached) < 0
                if max(reached) >= rows or path.added:
                    self._refuse_plain(path)
                # Among other ids a constant is padding. Alone it names a row.
                for row in reached if are_constants else ():
                    if row < 0 or any(map(KeyField(row, row + 1).overlaps, self._all_hashed())):
                        where = graph.describe(reader)
                        raise Narrow(f"{where} addresses a bucket by a constant", reader)
                    self._add_plain(path, row, row + 1)
        if self.may_stray and (self.are_signed or self._table.options.negative_ids):
            raise Narrow(
                "its keys may be negative, so it could not tell an id that has none", reader
            )

    # Hashes

    def bucket_fields(self, path: Path) -> Iterator[KeyField]:
        counts, node = buckets.counts(self._graph, path.tensor), self._graph[path.tensor]
        if counts is None or path.is_local:
            return
        counts = counts.reshape(-1, 1) if path.offsets.shape is None else counts
        pairs = np.broadcast(counts, path.offsets.array())
        salt = buckets.salt(self._graph, node) or ()
        stored, rows, fields = self.stored or (), self._table.rows, []
        for count, offset in sorted({(int(count), int(offset)) for count, offset in pairs}):
            first, last = sorted([offset, offset + path.scale * (count - 1)])
            anywhere = KeyField(0, rows, node.op, count, path.scale, None, salt)
            # A key does not depend on whether the graph shows the offset, as this one may.
            if path.added or (anywhere in stored and first >= 0 and last < rows):
                fields.append(anywhere)
            else:
                fields.append(KeyField(first, last + 1, node.op, count, path.scale, offset, salt))
        yield from self._as_trained(fields) if path.offsets.shape is None else fields

    def _as_trained(self, fields: list[KeyField]) -> Iterator[KeyField]:
        """With no shapes, a graph does not show which of its offsets a hash gets."""
        stored = self.stored or ()
        counts = {each.buckets for each in fields if each in stored}
        plain = [each for each in stored if not each.is_hashed]
        for field in fields:
            # Training may have got these buckets as plain ids.
            is_possible = any(each.first <= field.first and field.end <= each.end for each in plain)
            if is_possible or field in stored or field.buckets not in counts:
                yield field

    def _plain_offsets(self, path: Path) -> set[int]:
        """Likewise. Where each trained field has a hash of its own, its offset is taken."""
        offsets, stored = set(path.offsets.values), self.stored or ()
        if path.offsets.shape is not None or len(self.removed) < len(self.hashed):
            return offsets
        return offsets - {each.offset for each in self.hashed if each in stored} or offsets

    def _keeps(self, path: Path, field: KeyField) -> bool:
        """Rows that were trained outrank the options."""
        options, stored = self._table.options, self.stored or ()
        where = self._graph.describe(path.tensor.node)
        if field in stored:
            return False
        if field.kind == MODULO and not self._is_a_hashing_trick(path, field):
            return True
        if key_fields.stays_plain(field, stored):
            self.offers[path.tensor] = f"it was trained with the buckets of {where}"
            return True
        if field.kind not in STRING_HASHES and options.keep_buckets is None:
            self.offers[path.tensor] = f"keep_buckets=False would remove those of {where}"
            return True
        return False

    def _is_a_hashing_trick(self, path: Path, field: KeyField) -> bool:
        graph, table = self._graph, self._table
        # `ids % n * rows + ids // n` only puts the ids in another order.
        readers = graph.consumers(graph[path.tensor].inputs[0]) if path.added else ()
        keeps_the_rest = any(node.op == "FloorDiv" for node, _ in readers)
        is_period = field.buckets in (table.options.periods or ())
        return field.first >= 0 and field.end <= table.rows and not (is_period or keeps_the_rest)

    def _check_hash(self, path: Path, field: KeyField) -> None:
        rows = self._table.rows
        if field.first < 0 or field.end > rows or field.buckets > rows:
            where = self._graph.describe(path.tensor.node)
            reach = f"rows {field.first} to {field.end - 1}"
            what = f"has {field.buckets} buckets" if field.buckets > rows else f"reaches {reach}"
            raise Narrow(f"{where} {what}, and the table has {rows} rows")
        if not path.added and (field.first < path.least or field.end - 1 > path.most):
            self._refuse(path, "has buckets that a later op clamps into one row")
        if path.added and (path.least, path.most) != (-math.inf, math.inf):
            self._refuse(path, "has buckets that a later op may clamp into one row")
        if field.kind == MODULO:
            # Its keys are the ids themselves, so they leave no room for arithmetic or a guard.
            if field.buckets == rows and not field.fills(rows):
                self._refuse(path, "has a bucket for every row, and is then moved")
            # Their rests are small numbers, so different values would often meet in a key.
            for other in filter(field.overlaps, self.hashed - {field}):
                if other.kind == MODULO:
                    self._refuse(path, "shares rows with another modulo")
        self._check_stored(path, field)

    def _all_hashed(self) -> set[KeyField]:
        return self.hashed | {each for each in self.stored or () if each.is_hashed}

    # Other ids

    def _constant(self, path: Path) -> int | None:
        node = self._graph[path.tensor]
        value = 0 if node.op == "ZerosLike" else constants.uniform_value(node)
        return None if value is None else int(value)

    @staticmethod
    def _row(path: Path, value: int, offset: int) -> int:
        return int(min(max(path.scale * value + offset, path.least), path.most))

    def _add_ids(self, path: Path, has_hashes: bool) -> None:
        graph, rows = self._graph, self._table.rows
        known = operands.bounds(graph, path.tensor)
        if path.added or (not known and path.scale < 0):
            self._refuse_plain(path)
        if not known and buckets.follows_a_hash(graph, path.tensor.node, rows):
            self._refuse_plain(path)
        for offset in self._plain_offsets(path):
            if known or path.most < math.inf:
                ends = [self._row(path, each, offset) for each in known or (0, 2**62)]
                self._add_plain(path, min(ends), max(ends) + 1)
                continue
            # Ids count from zero, and their field ends where a hash begins.
            first = self._row(path, 0, offset)
            end = min([rows, *(each.first for each in self._all_hashed() if each.first > first)])
            self._add_plain(path, first, max(end, first + 1))
            if max(path.offsets.values) > 0 or not self._all_hashed() or self._is_vocabulary(path):
                self._guard(path, Guard(rows, has_rest=False))
                continue
            # No offset shows that they are a field. If they are rows of the whole table, buckets
            # among them, the guard says so.
            is_trained = KeyField(first, end) in (self.stored or ())
            is_feature = has_hashes and (is_trained or _INPUTS.match(graph[path.tensor].op))
            if not (is_feature and path.alone and end > 1 and (path.scale, offset) == (1, 0)):
                self._refuse_plain(path)
            self._guard(Path(path.alone), Guard(end, has_rest=False))

    def _is_vocabulary(self, path: Path) -> bool:
        """Whether all hashes come after the words of the vocabulary that gives these ids."""
        own = {operands.vocabulary_of(self._graph, path.tensor)} - {None}
        return bool(own) and all(self._vocabularies[each] == own for each in self.hashed)

    def _add_plain(self, path: Path, first: int, end: int) -> None:
        rows = self._table.rows
        if end > rows:
            self._guard(path, Guard(rows, has_rest=False))
        field = KeyField(max(first, 0), max(min(end, rows), first + 1, 1))
        if any(map(field.overlaps, self.hashed)) and not self._is_vocabulary(path):
            self._refuse_plain(path)
        self._check_stored(path, field)
        self.plain.add(field)

    def _guard(self, path: Path, guard: Guard) -> None:
        """At the last arithmetic, where ids have become rows."""
        tensor = path.steps[0] if path.steps else path.tensor
        other = self.guards.get(tensor, guard)
        self.guards[tensor] = Guard(min(guard.end, other.end), guard.has_rest or other.has_rest)

    # Reasons

    def _check_stored(self, path: Path, field: KeyField) -> None:
        stored, rows = self.stored, self._table.rows
        if stored is not None and (why := key_fields.misfit(field, stored, rows)):
            self._refuse(path, f"makes other keys than the table has: {why}")

    def _refuse(self, path: Path, what: str) -> NoReturn:
        raise Narrow(f"{self._graph.describe(path.tensor.node)} {what}")

    def _refuse_plain(self, path: Path) -> NoReturn:
        if path.tensor in self.offers:
            raise Narrow(self.offers[path.tensor])
        where = self._graph.describe(path.tensor.node)
        raise Narrow(f"it also gets ids from {where}, which are no hashes", path.tensor.node)
