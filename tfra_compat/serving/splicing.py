"""Lets a replacement for one node be written as ordinary TensorFlow code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import Node, Tensor

HOST = "/device:CPU:0"


class Splicer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        loops = [node.name for node in graph.of_type("Enter", "RefEnter")]
        self._maybe_in_loop = graph.descendants(loops, controls=True)

    def replace(self, node: Node, inputs: Sequence[Tensor], build: Callable[..., Any]) -> None:
        """Gives the name of `node` to what `build(*inputs)` returns: a tensor, or several.

        The new ops run on the host, and no sooner than `node` would have.
        """
        graph = self._graph
        with tf.Graph().as_default() as scratch:
            arguments = [tf.placeholder(graph.dtype(each), graph.shape(each)) for each in inputs]
            results = build(*arguments)
            if node.name in self._maybe_in_loop:
                _add_axes(scratch)
        given = {argument.op.name: tensor for argument, tensor in zip(arguments, inputs)}

        def name_of(local: str) -> str:
            return derived_name(node.name, f"stock/{local}")

        def resolve(tensor: Tensor) -> Tensor:
            return given.get(tensor.node) or Tensor(name_of(tensor.node), tensor.port)

        # In a loop, a constant needs an edge from that loop.
        frame = []
        if node.controls or node.name in self._maybe_in_loop:
            gate = graph.add(node, "stock/gate", "Identity", inputs[0], device=HOST)
            graph.wait_for(gate.node, node.controls)
            given[arguments[0].op.name] = gate
            frame = [gate.node] if node.name in self._maybe_in_loop else []
        for new in map(Node.parse, scratch.as_graph_def().node):
            if new.name not in given:
                controls = [*map(name_of, new.controls), *([] if new.inputs else frame)]
                sources = tuple(map(resolve, new.inputs))
                graph.put(
                    Node(name_of(new.name), new.op, sources, tuple(controls), HOST, new.attrs)
                )

        outputs = [resolve(Tensor.parse(each.name)) for each in tf.nest.flatten(results)]
        if len(outputs) == 1:
            last = graph.make(node.name, "Identity", outputs, HOST)
        else:
            last = graph.make(node.name, "IdentityN", [outputs], HOST)
        shapes = {key: node.attrs[key] for key in ["_output_shapes"] if key in node.attrs}
        graph.put(last._replace(attrs={**last.attrs, **shapes}))


def _add_axes(scratch: tf.Graph) -> None:
    """Freezing gives each gather an axis outside its loop, unless a node has that name already."""
    for gather in scratch.get_operations():
        if gather.type == "ResourceGather":
            axis = tf.constant(0, gather.get_attr("Tindices"), name=f"{gather.name}/axis")
            gather._add_control_input(axis.op)
