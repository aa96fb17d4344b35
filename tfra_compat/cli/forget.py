"""`tfra-compat forget`: erases ids from all checkpoints of a model directory."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tfra_compat.cli import checkpoint_command, ids
from tfra_compat.cli.errors import CommandError, UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints import SavedTable
    from tfra_compat.checkpoints.forgetting import Forgetting, Receipt
    from tfra_compat.checkpoints.value_fields import ValueField

SUMMARY = "Erase ids, with their rows and slots, from all checkpoints of a model directory."

# A file's worth of rows is held in memory, for the weights and for each slot.
MOST_IDS = 1_000_000
_LISTED_IDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model directory")
    ids.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    ids.print_in_utf8()
    folder = arguments.model
    with checkpoint_command.one_line_errors(folder):
        from tfra_compat.checkpoints import folder_locks

        _require_model_directory(folder)
        try:
            with folder_locks.exclusively(folder):
                return _forget(arguments)
        except BlockingIOError:
            raise CommandError(
                f"a job is training in {folder}, or another `forget` is running there. A job has "
                "the rows in memory, and its next save would bring them back. Stop it first"
            ) from None


def _require_model_directory(folder: str) -> None:
    import tensorflow.compat.v1 as tf

    if tf.io.gfile.exists(folder + ".index") or folder.endswith(".index"):
        raise UsageError(
            f"{folder!r} is one checkpoint, and the others would keep the rows. Name their "
            f"directory, {os.path.dirname(folder) or '.'!r}"
        )
    if not tf.io.gfile.isdir(folder):
        raise UsageError(f"there is no directory {folder!r}")
    if any(map(tf.saved_model.contains_saved_model, [folder, os.path.dirname(folder.rstrip("/"))])):
        raise UsageError(
            f"{folder!r} is an export. Forget the ids in its model directory, and export again"
        )


def _forget(arguments: argparse.Namespace) -> int:
    from tfra_compat.checkpoints.forgetting import Forgetting
    from tfra_compat.patches import saved_layouts

    job = Forgetting(arguments.model, arguments.table, saved_layouts.read_meta_graph)
    if arguments.table not in job.table_names:
        raise ids.no_such_table(arguments.table, arguments.model, job.table_names)
    keys = _Keys(job.tables, arguments)
    are_ids = not keys.field.field.is_hashed and not keys.table.wide
    receipt = job.run(keys.within, are_ids, checkpoint_command.show_progress)
    print("\n".join(_lines(job, receipt, keys)))
    if not receipt.matched.any():
        raise CommandError(f"no checkpoint in {arguments.model} has a row for any of these ids")
    return 0


class _Keys:
    """The ids' keys in each checkpoint. The older ones may still have buckets, or fewer rows."""

    def __init__(self, tables: list[SavedTable], arguments: argparse.Namespace) -> None:
        from tensorflow.io import gfile

        self._arguments = arguments
        # A job that was killed during a save has left its newest checkpoint without a graph.
        self.table = max(tables, key=lambda each: (each.wide, gfile.exists(each.prefix + ".meta")))
        self.field = ids.field_of(self.table, arguments)
        distinct: dict[Any, None] = {}
        for batch in ids.batches(arguments, self.field, erases=True):
            distinct.update(dict.fromkeys(batch))
            if len(distinct) > MOST_IDS:
                raise UsageError(f"one run forgets at most {MOST_IDS:,} ids; split the file")
        self.values = list(distinct)
        self._keys = ids.keys_of(self.field, self.table, self.values)
        self.within = functools.cache(self._find)

    def _find(self, table: SavedTable) -> Any:
        from tfra_compat.checkpoints import key_fields

        rows, field = self.table.shape[0], self.field.field
        if table.shape[0] == rows and not table.wide:
            return self._keys % rows if self.table.wide else self._keys
        is_alike = table.key_fields == self.table.key_fields or not (
            self._arguments.keys or key_fields.misfit(field, table.key_fields, rows)
        )
        are_ids = not (field.is_hashed or table.wide or self.table.wide)
        if are_ids or (table.shape[0] == rows and is_alike):
            return self._keys
        other: ValueField = ids.field_of(table, self._arguments)
        if self._arguments.keys or other.takes_text != self.field.takes_text:
            raise CommandError(
                f"{table.prefix} has other keys for '{table.name}' than {self.table.prefix}. Move "
                "it to a directory of its own, and forget the ids in each"
            )
        return ids.keys_of(other, table, self.values)


def _lines(job: Forgetting, receipt: Receipt, keys: _Keys) -> Iterator[str]:
    table, matched = keys.table, receipt.matched
    yield f"table '{table.name}': forgot {matched.sum():,} of {len(matched):,} ids"
    if unmatched := [value for value, found in zip(keys.values, matched) if not found]:
        more = len(unmatched) - _LISTED_IDS
        listing = ", ".join(map(repr, unmatched[:_LISTED_IDS]))
        yield f"  nothing was stored for {listing}" + (f" and {more:,} more" if more > 0 else "")
    yield from _rows_erased(receipt, keys)
    yield from (f"rewrote {each}" for each in receipt.rewritten)
    yield from (f"deleted {each}" for each in receipt.deleted)
    unchanged = [f"{path}: {what}" for path, what in receipt.unchanged]
    if receipt.was_in_redis:
        unchanged.append("the live table in Redis: erase the ids with tfra_compat.table(v).forget")
    if others := sorted(set(job.table_names) - {table.name}):
        unchanged.append(f"the other tables: {', '.join(others)}")
    if unchanged:
        yield "Not changed, and may still hold these ids:"
        yield from (f"  {each}" for each in unchanged)


def _rows_erased(receipt: Receipt, keys: _Keys) -> Iterator[str]:
    import numpy as np

    from tfra_compat.checkpoints.value_fields import BUCKET

    _, base, own = (each == BUCKET for each in keys.field.sources)
    in_bucket = (receipt.had_base_row & base) | (receipt.had_own_row & own)
    has_own = (receipt.had_base_row & (not base)) | (receipt.had_own_row & (not own))
    if has_own.any():
        yield f"  rows of their own: {has_own.sum():,}"
    if receipt.was_waiting.any():
        yield f"  waiting for admission: {receipt.was_waiting.sum():,}"
    if in_bucket.any():
        buckets = len(np.unique(keys.within(keys.table)[in_bucket] % keys.table.shape[0]))
        yield f"  buckets, which other ids share: {buckets:,}"
        if keys.field.is_widened:
            others = f"{receipt.neighbours:,}"
            yield f"    other ids that were trained from them, and keep what they have: {others}"
        yield "    any id that still read one now reads an initial row. No checkpoint counts those"
