"""Marks the summaries that a monitored Session writes, so that lowering adds those of tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph import marks
from tfra_compat.internals import AttrValue
from tfra_compat.patches.ledger import Set, Wrap


def patches() -> list[Wrap | Set]:
    return [Wrap(tf.train.Scaffold, "finalize", ["self"], _mark_summaries)]


def _mark_summaries(original: Callable[[Any], Any], scaffold: Any) -> Any:
    result = original(scaffold)
    merged = scaffold.summary_op
    if isinstance(merged, tf.Tensor) and merged.op.type == "MergeSummary":
        merged.op._set_attr(marks.MONITORED, AttrValue(b=True))
    return result
