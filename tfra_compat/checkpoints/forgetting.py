"""Erases keys of one table from every checkpoint and base of a model directory.

No file is changed in place, since a kept checkpoint may share it. Each checkpoint is copied without
the keys, and replaced in one step. An incremental save states how many rows its base supplies, so
the two cannot change apart: the base is copied under a new id, and the old one goes once no
checkpoint names it. So every checkpoint is always whole, and a second run finishes a first.

kernels/checkpoint/erasure.h decides what changes in a file.
"""

from __future__ import annotations

import dataclasses
import os
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import model_folder, partitions
from tfra_compat.checkpoints.geometry import Geometry
from tfra_compat.checkpoints.pool import draw_rows
from tfra_compat.checkpoints.saved_table import BASES_FOLDER, Checkpoint, SavedTable
from tfra_compat.checkpoints.summary import Progress
from tfra_compat.native import ops

# The keys that the ids have in a table of some checkpoint.
KeysIn = Callable[[SavedTable], np.ndarray]
# What the graph beside a checkpoint says of each static variable: its partitions and strategy.
LayoutsOf = Callable[[str], Mapping[bytes, tuple[int, str]]]


class _Rows(NamedTuple):
    """What some rows of an ordinary tensor are to hold."""

    ids: np.ndarray
    positions: np.ndarray
    values: np.ndarray


class _Found(NamedTuple):
    """What one file holds of the keys. `neighbours` are other keys of their buckets."""

    changes: bool
    own_keys: np.ndarray
    base_rows: np.ndarray
    waiting_keys: np.ndarray
    neighbours: np.ndarray


@dataclasses.dataclass
class _File:
    """A checkpoint or a base, and what is to be erased from it."""

    prefix: str
    keys: np.ndarray
    variables: list[str]
    is_wide: bool = False
    tensors: dict[str, _Rows] = dataclasses.field(default_factory=dict)
    bases: list[str] = dataclasses.field(default_factory=list)

    def erase(self, target: str = "", new_bases: Mapping[str, str] | None = None) -> _Found:
        """Writes a copy without the keys to `target`, if there is one."""
        renamed, tensors = new_bases or {}, self.tensors.values()
        with partitions.scratch_session() as session:
            result = ops.tfra_compat_erase(
                self.prefix,
                target,
                self.keys,
                [each.positions for each in tensors],
                [each.values.reshape(len(each.ids), -1).view(np.uint8) for each in tensors],
                variables=self.variables,
                tensors=list(self.tensors),
                old_bases=list(renamed),
                new_bases=list(renamed.values()),
            )
            *fields, differed = session.run(list(result))
        found = _Found(*fields)
        rows = [found.base_rows, *(each.ids[flags] for each, flags in zip(tensors, differed))]
        return found._replace(base_rows=np.concatenate(rows))


@dataclasses.dataclass
class Receipt:
    """The arrays have an element for each id, and say what some checkpoint held of it."""

    had_own_row: np.ndarray
    had_base_row: np.ndarray
    was_waiting: np.ndarray
    # Other keys of the erased buckets that the checkpoints know.
    neighbours: int = 0
    was_in_redis: bool = False
    rewritten: list[str] = dataclasses.field(default_factory=list)
    deleted: list[str] = dataclasses.field(default_factory=list)
    # Paths, and what they are.
    unchanged: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    @property
    def matched(self) -> np.ndarray:
        return np.asarray(self.had_own_row | self.had_base_row | self.was_waiting)


class Forgetting:
    """Opens all checkpoints of the folder. The caller sees to it that nothing else writes there.

    Attributes:
      tables: The table in each checkpoint that has it as one, newest first.
      table_names: Of all tables in the folder, without their slots.
    """

    def __init__(self, folder: str, name: str, layouts_of: LayoutsOf) -> None:
        self._folder, self._name, self._layouts_of = folder, name, layouts_of
        self._stamps = self._take_stamps()
        self._checkpoints = {prefix: Checkpoint(prefix) for prefix in self._stamps}
        newest_first = list(self._checkpoints.values())[::-1]
        self.tables = [each.table(name) for each in newest_first if name in each.table_names]
        holders = {table: each for each in newest_first[::-1] for table in each.table_names}
        owners = {x: each.table(x).keys_from for x, each in holders.items()}
        self.table_names = [x for x, owner in owners.items() if owner == x]
        self._of_other_tables = {x for x, owner in owners.items() if owner != name}
        self._shapes = {x for each in self.tables for x in _shapes(each.geometry, each.row_shape)}

    def run(self, keys_in: KeysIn, are_ids: bool, progress: Progress) -> Receipt:
        """`are_ids` says that a key does not depend on how many rows the table declares."""
        count = len(keys_in(self.tables[0]))
        receipt = Receipt(np.zeros(count, bool), np.zeros(count, bool), np.zeros(count, bool))
        files: dict[str, _File] = {}
        found: dict[str, _Found] = {}
        neighbours: list[np.ndarray] = []
        has_lost_buckets = any(each.wide for each in self.tables)
        # All is read first, so that a damaged checkpoint is met before any has changed.
        for checkpoint in self._checkpoints.values():
            for file, rows in self._files_of(checkpoint, keys_in, are_ids, receipt):
                if files.setdefault(file.prefix, file) is file:
                    each = found[file.prefix] = file.erase()
                    # Before a table lost its buckets, its keys were what are now its base rows.
                    is_base = has_lost_buckets and not file.is_wide
                    had_row = receipt.had_base_row if is_base else receipt.had_own_row
                    had_row |= np.isin(file.keys, each.own_keys)
                    receipt.had_base_row |= np.isin(rows, each.base_rows)
                    receipt.was_waiting |= np.isin(file.keys, each.waiting_keys)
                    neighbours.append(each.neighbours)
        receipt.neighbours = len(np.unique(np.concatenate(neighbours)))
        self._require_no_other_writer()
        # Before they are replaced: a link is then gone, and what it led to is not.
        leftovers = list(model_folder.leftovers(self._folder))
        receipt.unchanged += [
            x for x in model_folder.other_copies(self._folder) if x[0] not in leftovers
        ]
        self._delete(leftovers, receipt)

        def changes(file: _File) -> bool:
            return any(found[each].changes for each in (file.prefix, *file.bases))

        changing = [files[each] for each in self._checkpoints if each in files]
        changing = list(filter(changes, changing))
        new_bases: dict[str, str] = {}
        for done, file in enumerate(changing):
            progress(done, len(changing), file.prefix)
            for base in file.bases:
                folder, old = os.path.split(base)
                if found[base].changes and old not in new_bases:
                    new_bases[old] = f"{old.rpartition('-')[0]}-{secrets.token_hex(8)}"
                    files[base].erase(os.path.join(folder, new_bases[old]))
            self._require_no_other_writer()
            with partitions.replacing(file.prefix) as staged:
                file.erase(staged, new_bases)
            self._stamps[file.prefix] = _stamp(file.prefix)
            receipt.rewritten.append(file.prefix)
        self._require_no_other_writer()
        # A checkpoint's replacement leaves its old data files if it cannot delete them.
        self._delete([*model_folder.leftovers(self._folder), *self._unneeded_bases()], receipt)
        return receipt

    def _files_of(
        self, checkpoint: Checkpoint, keys_in: KeysIn, are_ids: bool, receipt: Receipt
    ) -> list[tuple[_File, np.ndarray]]:
        """The checkpoint and its bases, each with the base row of each id, or -1."""
        if self._name in checkpoint.static_names:
            return self._static_file(checkpoint, keys_in, are_ids, receipt)
        self._list_copies(checkpoint, self._shapes, (), receipt)
        if self._name in checkpoint.table_names:
            table = checkpoint.table(self._name)
            keys, variables = keys_in(table), [each.name for each in self._variables(checkpoint)]
            rows = keys % table.shape[0] if table.wide else np.where(keys < 0, -1, keys)
            receipt.was_in_redis |= any(shard.was_in_redis for shard in table.shards)
            bases = [shard.base for shard in table.shards if shard.base]
            files = [_File(checkpoint.prefix, keys, variables, table.wide, bases=bases)]
            files += [_File(each, keys, variables, table.wide) for each in bases]
            return [(each, rows) for each in files]
        if checkpoint.has_from_tfra(self._name):
            receipt.unchanged.append((checkpoint.prefix, "a checkpoint of TFRA"))
        return []

    def _list_copies(
        self,
        checkpoint: Checkpoint,
        shapes: Collection[tuple[int, ...]],
        erased: Collection[str],
        receipt: Receipt,
    ) -> None:
        """Nothing says whose rows these are, and so they stay. An average may be among them."""
        saved = tf.train.NewCheckpointReader(checkpoint.prefix).get_variable_to_shape_map()
        names = set(checkpoint.static_names).difference(erased, self._of_other_tables)
        if alike := sorted(x for x in names.intersection(saved) if tuple(saved[x]) in shapes):
            what = f"static variables of the table's shape: {', '.join(alike)}"
            receipt.unchanged.append((checkpoint.prefix, what))
        if model_folder.has_constant(path := checkpoint.prefix + ".meta", shapes):
            what = "a constant of the table's shape, which graph.pbtxt and event files have too"
            receipt.unchanged.append((path, what))

    def _strategy_in(self, checkpoint: Checkpoint, parts: int) -> str:
        """Of the static table, which the later ones may not share. Empty if nothing tells it."""
        if parts == 1:
            return "div"
        count, strategy = self._layouts_of(checkpoint.prefix).get(self._name.encode(), (0, ""))
        if count == parts and strategy in ("mod", "div"):
            return strategy
        geometries = (each.geometry for each in reversed(self.tables))
        return next((each.strategy for each in geometries if each.shards == parts), "")

    def _variables(self, checkpoint: Checkpoint) -> list[SavedTable]:
        """The weights, and then their slots."""
        slots = (checkpoint.table(each) for each in checkpoint.table_names if each != self._name)
        return [checkpoint.table(self._name), *(x for x in slots if x.keys_from == self._name)]

    def _static_file(
        self, checkpoint: Checkpoint, keys_in: KeysIn, are_ids: bool, receipt: Receipt
    ) -> list[tuple[_File, np.ndarray]]:
        """One from before the swap. Its rows get the initial values of a later checkpoint."""
        reader = tf.train.NewCheckpointReader(checkpoint.prefix)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        shape, dtype = tuple(shapes[self._name]), dtypes[self._name]
        alike = [
            each
            for each in self.tables
            if each.dtype == dtype and each.row_shape == shape[1:] and len(shape) > 0
            if each.shape == shape or are_ids
        ]
        if not alike or not (parts := checkpoint.count_partitions(self._name)):
            receipt.unchanged.append((checkpoint.prefix, "a checkpoint with a table of other size"))
            return []
        if not (strategy := self._strategy_in(checkpoint, parts)):
            what = "a checkpoint in other partitions, with no graph that says which row is whose"
            receipt.unchanged.append((checkpoint.prefix, what))
            return []
        table = alike[0]
        keys, geometry = keys_in(table), Geometry(shape[0], parts, strategy)
        rows = keys % table.shape[0] if table.wide else keys
        rows = np.where(geometry.declares(rows), rows, -1)
        ids = np.unique(rows[rows >= 0])
        # The newest checkpoint that has a variable counts. Some may have only the weights.
        later = (self._checkpoints[each.prefix] for each in reversed(alike))
        by_name = {each.name: each for saved in later for each in self._variables(saved)}
        kinds = {_kind_of(x, self._name): each for x, each in by_name.items() if x != self._name}
        file, erased = _File(checkpoint.prefix, keys, []), set()
        for name in checkpoint.static_names:
            kind = _kind_of(name, self._name)
            wanted = _rows_in_tensor(name, self._name, tuple(shapes[name]), shape, geometry, ids)
            variable = by_name.get(name) or (kinds.get(kind) if kind[1] else None)
            if variable is None or wanted is None or dtypes[name] != dtype:
                continue
            erased.add(name)
            if len(wanted[0]):
                values = draw_rows(variable.shards[0].pool(), wanted[0], shape[1:])
                file.tensors[name] = _Rows(*wanted, values)
        self._list_copies(checkpoint, _shapes(geometry, shape[1:]), erased, receipt)
        return [(file, rows)]

    def _unneeded_bases(self) -> list[str]:
        """The files of this table's bases that no checkpoint names, and of unfinished ones."""
        needed = {base for each in self._stamps for base in Checkpoint(each).base_ids}
        unneeded = []
        for base, files in model_folder.base_files(self._folder).items():
            if base not in needed and self._may_hold_table(base):
                unneeded += files
        return unneeded

    def _may_hold_table(self, base: str) -> bool:
        try:
            prefix = os.path.join(self._folder, BASES_FOLDER, base)
            return self._name in Checkpoint(prefix).table_names
        except (tf.errors.NotFoundError, tf.errors.DataLossError):
            return True

    @staticmethod
    def _delete(paths: list[str], receipt: Receipt) -> None:
        for path in paths:
            model_folder.delete(path)
            receipt.deleted.append(path)

    def _take_stamps(self) -> dict[str, tuple[int, int]]:
        return {each: _stamp(each) for each in model_folder.checkpoints(self._folder)}

    def _require_no_other_writer(self) -> None:
        if self._take_stamps() != self._stamps:
            raise tf.errors.AbortedError(
                None,
                None,
                f"another process has saved to {self._folder} meanwhile, so the ids may be back. "
                "Stop that job, and run this command again",
            )


def _stamp(prefix: str) -> tuple[int, int]:
    status = tf.io.gfile.stat(prefix + ".index")
    return status.mtime_nsec, status.length


def _shapes(geometry: Geometry, row_shape: tuple[int, ...]) -> set[tuple[int, ...]]:
    """Of the whole table, and of its longest and its shortest partition."""
    sizes = geometry.declared_rows, geometry.rows_in(0), geometry.rows_in(geometry.shards - 1)
    return {(size, *row_shape) for size in sizes}


def _kind_of(slot: str, weights: str) -> tuple[str, str]:
    """What its name has before and after that of the weights, whichever partition it is for."""
    scope, _, rest = slot.partition(weights + "/")
    return scope, re.sub(r"^[^/]*\d+/", "", rest)


def _rows_in_tensor(
    name: str,
    weights: str,
    shape: tuple[int, ...],
    whole: tuple[int, ...],
    geometry: Geometry,
    ids: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """The ids that a static tensor has rows for, and where. None if it has another shape."""
    shards = geometry.shards_of(ids)
    positions = np.empty_like(ids)
    for number in range(geometry.shards):
        own = shards == number
        local = geometry.positions(number, ids[own])
        is_partition = shape == (geometry.rows_in(number), *whole[1:]) != whole
        # A Keras optimizer saves the slot of each partition as a variable of its own.
        if is_partition and f"/{weights}/part_{number}/" in f"/{name}/":
            return ids[own], local
        positions[own] = geometry.offset_of(number) + local
    return (ids, positions) if shape == whole else None
