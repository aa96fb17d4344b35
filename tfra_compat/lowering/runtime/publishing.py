"""Has each save of a table replace the checkpoint under its prefix in one step.

A static variable saves the bytes that it restored, so stock TensorFlow usually survives a kill
while Estimator saves over the checkpoint that it resumed from. A table saves other bytes.
kernels/ops/publish_ops.cc has the steps.
"""

from __future__ import annotations

from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import STRING, Node
from tfra_compat.lowering.core.context import Context

_MERGE = "MergeV2Checkpoints"


def lower(context: Context) -> None:
    """It covers the tables that stay static too: they may resume from a saved table."""
    graph = context.graph
    writers = [node.name for node in graph.of_type("TfraCompatSave", "TfraCompatShardSave")]
    writers += [
        node.name
        for node in graph.of_type("SaveV2")
        if any(context.aliases.variable_of(each) in context.looked_up for each in node.inputs)
    ]
    later = graph.descendants(writers, controls=True)
    merges = [node.name for node in graph.of_type(_MERGE) if node.name in later]
    for name in [*writers, *merges]:
        # What a merge takes up is only a part of a checkpoint.
        if (graph.descendants([name], controls=True) - {name}).isdisjoint(merges):
            _stage(graph, graph[name])


def _stage(graph: Graph, writer: Node) -> None:
    merges = writer.op == _MERGE
    position = int(merges)
    prefix, parts = writer.inputs[position], writer.inputs[0]
    if not merges or writer.attr("allow_missing_files").b:
        parts = graph.add_constant(writer, "no_parts", [], STRING, frame=prefix)
    staged = graph.add(writer, "staged", "TfraCompatStageSave", prefix, parts, merges=merges)
    graph.wait_for(staged.node, writer.controls)
    write = graph.put(
        writer.with_input(position, staged).renamed(derived_name(writer.name, "write"))
    )
    graph.replace(writer.with_controls([write.node]), "TfraCompatPublishSave", staged, prefix)
