"""One checkpoint or SavedModel from all of Horovod's ranks.

Each rank writes its parts of the divided tables aside. Rank 0 then saves as a single process
would, and copies those parts in the place of its own. So the result holds whole tables, and any
number of ranks can restore it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat.checkpoints import files
from tfra_compat.dynamic_embedding import dealing, horovod, rank_parts
from tfra_compat.dynamic_embedding.variable import Variable

_REMEDY = "All ranks must make this call at the same step"


def save(root: Any, path: Any, write: Callable[[Any], Any], options: Any = None) -> Any:
    """Calls `write(path)` on rank 0, whose path counts. All ranks get its result, or an error."""
    if not (hvd := horovod.with_several_ranks()):
        return write(path)
    if getattr(options, "experimental_enable_async_checkpoint", False):
        raise NotImplementedError("several Horovod ranks cannot save an asynchronous checkpoint")
    path, tables = os.fspath(from_rank_0("saving", path)), _tables_under(root)
    divided = [table for table in tables if table._owns]
    folder = _on_all_ranks(lambda: _folder_for_parts(path))[0]
    try:
        counts = _on_all_ranks(lambda: _write_parts(tables, divided, f"{folder}/{hvd.rank()}"))
        if len(set(counts)) > 1:
            raise ValueError(f"the ranks save different numbers of divided tables: {counts}")

        def write_whole() -> Any:
            with _joined(tables, divided, folder, hvd.size()):
                return write(path)

        return _on_all_ranks(lambda: write_whole() if hvd.rank() == 0 else None)[0]
    finally:
        if hvd.rank() == 0:
            files.clean_up(folder)


def path_to_restore(root: Any, path: Any) -> Any:
    """Rank 0's, since the `CheckpointManager` of another rank does not learn of joint saves."""
    if horovod.with_several_ranks() and any(table._owns for table in _tables_under(root)):
        return from_rank_0("restoring", path)
    return path


def from_rank_0(doing: str, value: Any) -> Any:
    """Raises if the other ranks do not come."""
    if not tf.executing_eagerly():
        raise NotImplementedError(f"{doing} on several Horovod ranks needs eager execution")
    rank_parts.from_all_ranks([0, 0], doing, _REMEDY)
    return _on_all_ranks(lambda: value)[0]


def _on_all_ranks(action: Callable[[], Any]) -> list[Any]:
    """The result on each rank. If one fails all raise, so that none is left waiting."""
    gather = horovod.module("Saving on several ranks").allgather_object
    try:
        result = action()
    except Exception as error:
        gather((None, f"{type(error).__name__}: {error}"))
        raise
    results, errors = zip(*gather((result, None)))
    for rank, message in enumerate(errors):
        if message:
            raise RuntimeError(f"the save failed on rank {rank}, with {message}")
    return list(results)


def _tables_under(root: Any) -> list[Variable]:
    """In the same order on every rank."""
    found = tf.train.TrackableView(root).descendants()
    return [each for each in found if isinstance(each, Variable)]


def _folder_for_parts(path: str) -> str:
    # Beside a folder that exists may be another disk.
    stem = os.path.join(path, "") if tf.io.gfile.isdir(path) else path.rstrip("/")
    return f"{stem}_parts_{secrets.token_hex(8)}"


def _write_parts(tables: list[Variable], divided: list[Variable], stem: str) -> int:
    for table in tables:
        if table._part and table.checkpoint and not table._owns:
            raise NotImplementedError(
                f"the ranks' parts of '{table.name}' cannot be joined. Only those of an "
                "HvdAllToAllEmbedding of numbers in memory can. Have each rank save a "
                "tf.train.Checkpoint to a path of its own"
            )
    for number, table in enumerate(divided):
        table._table.save(f"{stem}-{number}", "part")
    return len(divided)


@contextlib.contextmanager
def _joined(
    tables: list[Variable], divided: list[Variable], folder: str, ranks: int
) -> Iterator[None]:
    parts = [table._part for table in tables if table._part]
    try:
        for part in parts:
            part.is_joined = True
        for number, table in enumerate(divided):
            prefixes = [f"{folder}/{rank}-{number}" for rank in range(ranks)]
            if not all(files.exists(f"{prefix}.index") for prefix in prefixes):
                raise RuntimeError(
                    f"rank 0 does not see what the other ranks wrote to {folder}. All ranks must "
                    "share that folder, or each save a tf.train.Checkpoint of its own"
                )
            table._table.save_instead = functools.partial(_join, table, prefixes)
        yield
    finally:
        for part in parts:
            part.is_joined = False
        for table in divided:
            table._table.save_instead = None


def _join(table: Variable, parts: list[str], prefix: str, name: str) -> None:
    assert table._owns
    sources = [
        dealing.Source(part, "part", functools.partial(table._owns, rank))
        for rank, part in enumerate(parts)
    ]
    if left := dealing.copy_rows(sources, prefix, name):
        logging.getLogger("tfra_compat").warning(
            "%s: %d rows were on ranks that do not own their keys. No lookup reads those, and they "
            "were not saved",
            table.name,
            left,
        )
