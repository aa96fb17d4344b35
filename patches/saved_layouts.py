"""Finds out, before a restore, how the checkpoint's rows are laid out, and logs if nothing says."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, Geometry
from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.core.plans import Restore
from tfra_compat.lowering.uses import resharding
from tfra_compat.lowering.uses.checkpoint_uses import CheckpointUse
from tfra_compat.lowering.uses.resharding import EITHER, NEVER
from tfra_compat.patches import report
from tfra_compat.serving import meta_graph

Layouts = Mapping[bytes, tuple[int, str]]


def choose(uses: Iterable[tuple[CheckpointUse, str]]) -> dict[Tensor, np.ndarray]:
    """Takes the restores of one run with their checkpoints, and returns what to feed."""
    by_checkpoint = collections.defaultdict(list)
    for use, prefix in uses:
        for restore in (each for each in use.restores if each.table.options.reshard != NEVER):
            by_checkpoint[prefix].append(restore)
    feeds = {}
    for prefix, group in by_checkpoint.items():
        try:
            checkpoint = Checkpoint(prefix)
            saved = [_saved_as(checkpoint, each.name.decode()) for each in group]
            for restore in (each for each in group if each.may_grow):
                _say_if_grown(checkpoint, restore)
        except (tf.errors.OpError, UnicodeError):
            continue  # The restore itself reports what is wrong with the checkpoint.
        layouts = functools.cache(functools.partial(read_meta_graph, prefix))
        doubtful = {}
        for restore, (partitions, recorded) in zip(group, saved):
            if not partitions:
                continue
            if recorded:
                is_doubtful = restore.reshard == NEVER and _differs(restore, partitions, recorded)
            else:
                strategy, is_doubtful = _judge_tensor(restore, partitions, layouts)
                if strategy and restore.switch:
                    feeds[restore.switch] = np.array(strategy.encode(), object)
            if is_doubtful:
                doubtful[restore.table.name] = partitions, len(restore.table.shards)
        if doubtful:
            _warn(prefix, doubtful)
    return feeds


def _saved_as(checkpoint: Checkpoint, name: str) -> tuple[int, str]:
    """The number of partitions, or 0 if any is absent. Only a table records its strategy."""
    if name in checkpoint.table_names:
        geometry = checkpoint.table(name).geometry
        return geometry.shards, geometry.strategy
    return checkpoint.count_partitions(name) if name in checkpoint.static_names else 0, ""


def _say_if_grown(checkpoint: Checkpoint, restore: Restore) -> None:
    name, table = restore.name.decode(), restore.table
    if name in checkpoint.table_names:
        saved = checkpoint.table(name)
        rows = 0 if saved.wide else saved.shape[0]
    else:
        rows = checkpoint.count_rows(name) if name in checkpoint.static_names else 0
    if 0 < rows < table.rows:
        report.warn_once(
            ("grown", table.name, rows),
            f"the table {table.name!r} declares {table.rows:,} rows, and {checkpoint.prefix!r} has "
            f"{rows:,}. Stock TensorFlow refuses that. Here each id keeps its row, which is right "
            "only if your input still gives every item the id that it had",
        )


def _judge_tensor(
    restore: Restore, partitions: int, layouts: Callable[[], Layouts]
) -> tuple[str | None, bool]:
    """The strategy to read a static variable by id with, or else whether to warn."""
    table = restore.table
    can_move = restore.switch is not None and restore.reshard != NEVER
    takes_any = can_move and restore.reshard != resharding.IF_ALIKE
    mixes_words = restore.has_vocabulary and table.strategy == "mod" and partitions > 1
    if partitions == len(table.shards) and not takes_any and not mixes_words:
        return None, False
    count, strategy = layouts().get(restore.name, (0, ""))
    # A `.meta` file can be left over from an earlier checkpoint of the same name.
    if count != partitions:
        return None, not takes_any
    if takes_any or (can_move and strategy in (table.strategy, EITHER)):
        return table.strategy if strategy == EITHER else strategy, False
    return None, mixes_words or _differs(restore, partitions, strategy)


def _differs(restore: Restore, partitions: int, strategy: str) -> bool:
    table = restore.table
    own = Geometry(table.rows, len(table.shards), table.strategy)
    return own.stride != Geometry(table.rows, partitions, strategy).stride


def read_meta_graph(prefix: str) -> Layouts:
    """By its saved name, the partitions and the strategy of each variable that is looked up."""
    try:
        with tf.io.gfile.GFile(os.fsencode(prefix + ".meta"), "rb") as file:
            meta = tf.MetaGraphDef.FromString(file.read())
        return resharding.saved_layouts(meta_graph.read(meta))
    except Exception:
        # Stock restores without it. It may be missing or damaged, or have ops that are not loaded.
        return {}


def _warn(prefix: str, tables: Mapping[str, tuple[int, int]]) -> None:
    name, (saved, own) = next(iter(tables.items()))
    others = f" and {len(tables) - 1} more" if len(tables) > 1 else ""
    report.warn_once(
        (prefix, *tables.items()),
        f"{name!r} (partitions: {saved} saved, {own} here){others} will be restored from "
        f"{prefix!r} by position, as in stock TensorFlow. If either graph uses "
        "partition_strategy='mod', ids can get each other's rows. To restore a swapped table by "
        "id, give the strategy that it was trained with: TableOptions(reshard='mod') or 'div'",
    )
