"""The attributes that patches put on the user's ops.

They are not nodes, so ops keep their stock names and random seeds. Stock TensorFlow ignores them.
A graph without them, such as an old meta graph, is still lowered from its structure.
"""

from __future__ import annotations

from tfra_compat.graph.nodes import Node

# On the ops that a lookup function reads its table with: the partition strategy.
LOOKUP = "_tfra_compat_lookup"
# On the comparison by which a safe lookup drops negative ids.
DROPS_NEGATIVE_IDS = "_tfra_compat_drops_negative_ids"
# On a PlaceholderWithDefault that only hides constant ids from TensorFlow's shape inference.
HIDES_CONSTANT_IDS = "_tfra_compat_hides_constant_ids"
# On the variables that hold an exported table, which are not to be swapped in their turn.
EXPORTED = "_tfra_compat_exported"
# On the assignments of a warm start with a new vocabulary: the same value for one whole variable.
VOCABULARY = "_tfra_compat_vocabulary"
# On the op whose summary TensorFlow left out, as it does on every replica but the first.
SUMMARY_SKIPPED = "_tfra_compat_summary_skipped"
# On the op by which a worker receives the chief's initial value: the name of its own, unused one.
INITIAL_VALUE = "_tfra_compat_initial_value"
# On the merged summaries of a Scaffold, which Estimator writes for TensorBoard.
MONITORED = "_tfra_compat_monitored"


def strategy_of(node: Node) -> str | None:
    return node.attrs[LOOKUP].s.decode() if LOOKUP in node.attrs else None
