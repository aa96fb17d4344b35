"""An exported table never changes, so a sum over it, such as a penalty, becomes a constant."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import SavedTable, partitions
from tfra_compat.graph import constants
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import STRING, Node
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses import resharding

_IN_MEMORY = {
    "storage": "memory",
    "admit_after": 1,
    "expire_after_steps": 0,
    "max_rows": 0,
    "evict": "",
}


def fold(graph: Graph, node: Node, table: Table, saved: Mapping[str, SavedTable]) -> None:
    """Leaves a sum that depends on a request. `saved` has its columns in order, by their nodes."""
    scalars = [constants.value_of(graph, each) for each in node.inputs[len(saved) :]]
    if node.attr("M").i or any(each is None for each in scalars):
        return
    scratch = Graph(graph.hints)
    columns = [
        scratch.put(graph[name].twin(f"column_{n}").with_attrs(**_IN_MEMORY)._replace(device=""))
        for n, name in enumerate(saved)
    ]
    total = node.twin("total")._replace(controls=(), device="")
    inputs = [
        scratch.add_constant(total, f"scalar_{n}", value, graph.dtype(tensor))
        for n, (tensor, value) in enumerate(zip(node.inputs[len(saved) :], scalars))
    ]
    scratch.put(total._replace(inputs=(*columns, *inputs)))
    restore = scratch.make(
        "restore",
        "TfraCompatRestore",
        [
            scratch.add_constant(total, "prefix", next(iter(saved.values())).prefix, STRING),
            columns,
            [scratch.add_constant(total, "no_pool", [], table.dtype)] * len(saved),
            [scratch.add_constant(total, "reshard", resharding.default_for(table, True), STRING)]
            * len(saved),
        ],
        column_names=[each.name for each in saved.values()],
    )
    with partitions.scratch_session() as session:
        nodes = [each.to_proto() for each in (*scratch.nodes.values(), restore)]
        tf.import_graph_def(tf.GraphDef(node=nodes), name="")
        session.run("restore")
        value, dtype = session.run("total:0"), node.attr("T").type
    frame = graph.add(node, "frame", "Identity", node.inputs[0])
    graph.replace(node, "Identity", graph.add_constant(node, "value", value, dtype, frame))
