"""What one Session says about its tables, and holds them to under `strict`.

A graph that only reads a table cannot tell whether its values have rows of their own. The
checkpoint that it restores can.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Sequence

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, Level
from tfra_compat.lowering.outcome import Lowered
from tfra_compat.lowering.uses.checkpoint_uses import CheckpointUse
from tfra_compat.options import COLLISION_FREE, Options
from tfra_compat.patches import look_ahead, report
from tfra_compat.records import TableRecord

_TRAINED_WITH_BUCKETS = "was trained with its buckets, so values still share their rows"


class Claims:
    def __init__(self, graph: tf.Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._mode = look_ahead.mode_of(graph)
        self._lock = threading.Lock()
        self._decided: list[TableRecord] = []
        self._only_read: set[str] = set()
        self._trained_with_buckets: set[str] = set()
        # The records that only this Session has given to the report.
        self._announced: list[TableRecord] = []
        self._has_news = False

    def records(self, decided: Sequence[TableRecord]) -> list[TableRecord]:
        """The graph's decisions, with its mode and what its restores have shown."""
        records = (dataclasses.replace(each, mode=self._mode) for each in decided)
        return [
            dataclasses.replace(each, collision_free=False, reason=_TRAINED_WITH_BUCKETS)
            if each.name in self._trained_with_buckets
            else each
            for each in records
        ]

    def take(self, lowered: Lowered) -> None:
        """Raises if the graph may not run. Otherwise the log waits for what the run restores."""
        self._decided, self._has_news = lowered.records, True
        self._only_read = lowered.only_read
        self._trained_with_buckets &= lowered.only_read
        for note in lowered.notes:
            report.say_once(note, note)
        self._refuse(self._unmet(lowered.records, lowered.listed_ids), *lowered.errors)

    def before_run(self, uses: Iterable[tuple[CheckpointUse, str]]) -> None:
        restored = set()
        for use, prefix in uses:
            restores = [each for each in use.restores if each.table.name in self._only_read]
            # The restore itself reports what is wrong with the checkpoint.
            with contextlib.suppress(tf.errors.OpError, ValueError):
                checkpoint = Checkpoint(prefix) if restores else None
                for each in restores:
                    self._trained_with_buckets.discard(each.table.name)
                    if checkpoint and _has_only_buckets(checkpoint, each.name.decode()):
                        restored.add(each.table.name)
                    self._has_news = True
        self._trained_with_buckets |= restored
        # An evaluator may meet the checkpoint from before the swap, and has to outlast it.
        if restored and self._mode != "eval":
            records = [each for each in self.records(self._decided) if each.name in restored]
            self._refuse(self._unmet(records, set()))

    def announce(self) -> None:
        if not self._has_news:
            return
        with self._lock:
            self._has_news, records = False, self.records(self._decided)
            overstated = [e for e in self._announced if e.collision_free and e not in records]
            report.withdraw(overstated)
            self._announced = [each for each in self._announced if each not in overstated]
            self._announced += report.announce(records, self._options, self._graph)

    def _refuse(self, *errors: str) -> None:
        """Raises the first that is not empty, after the log has explained it."""
        if error := next(filter(None, errors), None):
            self.announce()
            raise ValueError(f"tfra_compat: {error}")

    def _unmet(self, records: Iterable[TableRecord], listed_ids: set[str]) -> str:
        static, colliding = [], []
        for each in records:
            strict = self._options.for_table(each.name).strict
            if not strict or self._options.why_not_selected(each.name):
                continue
            line = f"\n  {each.name}: {each.reason}"
            if not each.dynamic:
                static.append(line)
            elif strict == COLLISION_FREE and not (each.collision_free or each.name in listed_ids):
                colliding.append(line)
        errors = []
        if static:
            errors.append(f"strict is set, and these tables stay static:{''.join(static)}")
        if colliding:
            errors.append(
                f"strict={COLLISION_FREE!r}, and values may share rows in these tables:"
                f"{''.join(colliding)}\nTableOptions(strict=True) asks less of one table"
            )
        return "\n".join(errors)


def _has_only_buckets(checkpoint: Checkpoint, name: str) -> bool:
    if name not in checkpoint.table_names:
        return name in checkpoint.static_names
    table = checkpoint.table(name)
    if not table.wide:
        return True
    # It was saved at the swap, before any step.
    is_migrated = any(e.rows[Level.BASE] and not e.base_rows_are_initial for e in table.shards)
    return is_migrated and not any(each.rows[Level.OWN] for each in table.shards)
