"""Warns, before a restore, of the rows that it will put beyond the reach of a table's policy."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, Level
from tfra_compat.lowering.core.plans import Restore
from tfra_compat.lowering.uses.checkpoint_uses import CheckpointUse
from tfra_compat.patches import report

_POLICIES = ("admit_after", "expire_after_steps", "max_rows")


def warn_if_ungoverned(uses: Iterable[tuple[CheckpointUse, str]], of_ids: Container[str]) -> None:
    """`of_ids` names the swapped tables whose base rows train in place."""
    for restore, prefix in ((each, prefix) for use, prefix in uses for each in use.restores):
        table = restore.table
        values = {name: getattr(table.options, name) for name in _POLICIES}
        if values["admit_after"] == 1:
            del values["admit_after"]
        policies = " and ".join(f"{name}={value}" for name, value in values.items() if value)
        if not policies or table.name not in of_ids:
            continue
        # The restore itself reports what is wrong with the checkpoint.
        with contextlib.suppress(tf.errors.OpError, UnicodeError):
            if rows := _count(Checkpoint(prefix), restore):
                report.warn_once(
                    ("base rows", table.name),
                    f"the table {table.name!r} holds {rows:,} rows from a static checkpoint or a "
                    f"pretrained value, and {policies} will neither count nor remove them. "
                    "`tfra-compat convert --to dynamic --drop-untouched` drops those that were "
                    "never trained, and puts the others under the policy",
                )


def _count(checkpoint: Checkpoint, restore: Restore) -> int:
    name = restore.name.decode()
    if name in checkpoint.static_names:
        return restore.table.rows
    shards = checkpoint.table(name).shards if name in checkpoint.table_names else []
    return sum(shard.rows[Level.BASE] for shard in shards if not shard.base_rows_are_initial)
