"""What `explain`, the report and the summaries say about a table."""

from __future__ import annotations

import dataclasses

# In the order in which kernels/ops/policy_ops.cc gives them.
COUNTS = ("rows", "bytes", "new_keys", "refused_keys", "evicted_rows", "expired_rows")
FIGURES = (*COUNTS, "hit_rate")
# What the log calls each mode.
MODES = {"train": "training", "eval": "evaluation", "predict": "prediction", "export": "export"}


@dataclasses.dataclass(frozen=True)
class TableRecord:
    """The decision on one looked-up variable.

    Attributes:
      name: The whole variable's name, not a partition's.
      dynamic: Whether it is swapped for a hash table.
      collision_free: Whether all its hash buckets were removed. In a graph that does not train
        it, the checkpoint that was restored must have been trained without them too.
      reason: Why, and which option would change it.
      mode: What an Estimator built the graph for, among `MODES`. Empty for any other graph.
    """

    name: str
    dynamic: bool
    collision_free: bool
    reason: str
    mode: str = ""
