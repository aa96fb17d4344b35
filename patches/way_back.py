"""Keeps a way back: before a Session saves tables, it keeps the checkpoint that they came from.

That is done at the save, not at the restore, so a job that only reads writes nothing.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import keeping, ways_out
from tfra_compat.lowering.uses.checkpoint_uses import CheckpointUse
from tfra_compat.patches import report
from tfra_compat.patches.ledger import Set, Wrap

# The ops' refusals to give a table's rows as one tensor.
_NO_PLACE = re.compile(
    r"tfra_compat: table '.*?': (?:checkpoint '(.*)': )?"
    r".*(?:(?P<hashes>was trained without hash buckets|whole would drop \d+ keys)"
    r"|(?P<ids>has no place for that row|whole would drop)|cannot be read whole)"
)
_REMOTE_REFUSAL = re.compile(r"tfra_compat: .*checkpoint '(?!file:)\w+://")
# What the Saver that is saving may delete next. Those checkpoints can be in any folder.
_rotated: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar("rotated", default=())


def patches() -> list[Wrap | Set]:
    return [Wrap(tf.train.Saver, "save", ["self"], _note_rotation)]


def _note_rotation(original: Callable[..., Any], saver: Any, *args: Any, **kwargs: Any) -> Any:
    with rotating(saver):
        try:
            return original(saver, *args, **kwargs)
        except ValueError as error:
            # A Saver blames any refusal on a missing folder. On S3 an empty folder is missing.
            cause = error.__context__
            if isinstance(cause, tf.errors.OpError) and _REMOTE_REFUSAL.search(cause.message):
                raise cause from None
            raise


@contextlib.contextmanager
def rotating(saver: Any) -> Iterator[None]:
    token = _rotated.set(saver.last_checkpoints)
    try:
        yield
    finally:
        _rotated.reset(token)


class WayBack:
    """Follows the saves and restores of one Session."""

    def __init__(self) -> None:
        # By prefix, the tables that were restored from it.
        self._restored: dict[str, dict[str, bool]] = {}
        # By its name in a checkpoint, the declared rows of each table that may have grown.
        self._rows: dict[str, int] = {}
        # Each checkpoint that needs no second look, with the Saver that has looked.
        self._settled: set[tuple[str, str]] = set()
        self._folders: dict[str, None] = {}

    def before_run(self, uses: Iterable[tuple[CheckpointUse, str]]) -> None:
        """Takes the saves and restores of one run, with their prefixes."""
        for use, prefix in sorted(uses, key=lambda each: each[0].saves):
            if not use.tables:
                continue
            self._folders[os.path.dirname(prefix)] = None
            if use.saves:
                self._before_save(prefix, use)
            else:
                self._restored.setdefault(prefix, {}).update(use.tables)
                for each in (each for each in use.restores if each.may_grow):
                    self._rows[each.name.decode(errors="replace")] = each.table.rows
                self._settled.clear()

    def with_advice(self, error: tf.errors.OpError) -> tf.errors.OpError:
        """Names the commands and the kept checkpoints that are a way out of an error."""
        if not (match := _NO_PLACE.search(error.message)):
            return error
        folders = [os.path.dirname(match[1])] if match[1] else list(self._folders)
        end = error.message.find("\n", match.end()) % (len(error.message) + 1)
        advise = ways_out.for_ids if match["ids"] else ways_out.for_size
        advise = ways_out.for_hashes if match["hashes"] else advise
        advice = f". {advise(match[1] or ['', *folders][-1])}{keeping.advice(folders)}"
        message = error.message[:end] + advice + error.message[end:]
        return type(error)(error.node_def, error.op, message)

    def _before_save(self, prefix: str, use: CheckpointUse) -> None:
        folder = os.path.dirname(prefix)
        rotated = set(map(_full, _rotated.get()))
        for each in dict.fromkeys([*self._restored, *_latest_in(folder), prefix]):
            key = (_full(each), use.path[0])
            is_at_risk = _full(os.path.dirname(each)) == _full(folder) or key[0] in rotated
            if is_at_risk and key not in self._settled:
                _keep(each, {**use.tables, **self._restored.get(each, {})}, folder, self._rows)
                self._settled.add(key)


def _keep(prefix: str, tables: Mapping[str, bool], folder: str, rows: Mapping[str, int]) -> None:
    try:
        kept = keeping.keep(prefix, tables, folder, rows)
    except tf.errors.OpError as error:
        place = os.path.join(folder, keeping.FOLDER)
        message = (
            f"tfra_compat: nothing was saved, because the checkpoint '{prefix}' could not be kept "
            f"in {place} first: {error.message}"
        )
        kind = tf.errors.UnknownError if type(error) is tf.errors.OpError else type(error)
        raise kind(None, None, message) from None
    if kept:
        report.say_once(_full(kept.folder), str(kept))


def _latest_in(folder: str) -> list[str]:
    # TensorFlow raises for a state file that names no checkpoint.
    with contextlib.suppress(ValueError):
        if state := tf.train.get_checkpoint_state(folder):
            return [state.model_checkpoint_path]
    return []


def _full(path: str) -> str:
    """The same text, however a local path is spelled."""
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.realpath(path)
