"""Has TensorFlow infer the shapes in a function's body, by importing its nodes into a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor


def inferred(
    graph: Graph, body: Iterable[Node], arguments: Mapping[Tensor, Any]
) -> dict[Tensor, tf.TensorShape]:
    """`arguments` has the shapes that are known. Those after a call stay unknown."""
    nodes = {each.name: each for each in body if not _calls_a_function(graph, each)}
    names = {name: f"op_{at}" for at, name in enumerate(nodes)}
    definition, given = tf.GraphDef(), set()

    def imported(tensor: Tensor) -> Tensor:
        if tensor.node in nodes:
            return Tensor(names[tensor.node], tensor.port)
        name = names.setdefault(str(tensor), f"given_{len(names)}")
        if tensor not in given:
            given.add(tensor)
            dtype, shape = graph.dtype(tensor), arguments.get(tensor)
            stand_in = graph.make(name, "Placeholder", [], dtype=dtype, shape=shape)
            definition.node.append(stand_in.to_proto())
        return Tensor(name)

    for name, node in nodes.items():
        inputs = tuple(map(imported, node.inputs))
        copy = node.twin(names[name])._replace(inputs=inputs, controls=(), device="")
        definition.node.append(copy.to_proto())
    found = {tensor: tf.TensorShape(shape) for tensor, shape in arguments.items()}
    with tf.Graph().as_default() as scratch, contextlib.suppress(ValueError):
        tf.import_graph_def(definition, name="")
        for name in nodes:
            outputs = scratch.get_operation_by_name(names[name]).outputs
            found.update((Tensor(name, port), each.shape) for port, each in enumerate(outputs))
    return found


def _calls_a_function(graph: Graph, node: Node) -> bool:
    attrs = node.attrs.values()
    return node.op in graph.functions or any(each.func.name or each.list.func for each in attrs)
