"""The generators by which `copy_to_device` and a MultiDeviceIterator bring elements to a device.

TensorFlow writes their functions, which only pass one iterator's elements through remote calls.
"""

from __future__ import annotations

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node
from tfra_compat.internals import FunctionDef
from tfra_compat.lowering.datasets import bodies, ops
from tfra_compat.lowering.datasets.iterators import GENERATOR_FUNCTIONS

# By op, the output that has the element.
_GIVERS = {
    "IteratorGetNext": "components",
    "MultiDeviceIteratorGetNextFromShard": "components",
    "RemoteCall": "output",
}


def extended(graph: Graph, generator: Node, more: ops.Spec) -> Node:
    """The generator, for an iterator that has `more` components after its stock ones."""
    for attr in GENERATOR_FUNCTIONS:
        name = _extended(graph, generator.attrs[attr].func.name, more, attr == "next_func")
        generator = ops.with_function(generator, attr, name)
    return generator


def _extended(graph: Graph, name: str, more: ops.Spec, gives_elements: bool) -> str:
    function = FunctionDef()
    function.CopyFrom(graph.functions[name])
    for node in function.node_def:
        if "output_types" in node.attr:
            node.attr["output_types"].list.type.extend(more.types)
            node.attr["output_shapes"].list.shape.extend(more.shapes)
        if node.op == "RemoteCall":
            callee = node.attr["f"].func
            callee.name = _extended(graph, callee.name, more, gives_elements)
        if not gives_elements or node.op not in _GIVERS:
            continue
        node.attr.pop("_output_shapes", None)
        for dtype in more.types:
            at = len(function.signature.output_arg)
            result = function.signature.output_arg.add(name=f"tfra_compat_result_{at}", type=dtype)
            function.ret[result.name] = f"{node.name}:{_GIVERS[node.op]}:{at}"
            if node.op == "RemoteCall":
                node.attr["Tout"].list.type.append(dtype)
            # These say which outputs stay in host memory. An empty one leaves that to the type.
            if node.experimental_type.args:
                node.experimental_type.args.add()
    return bodies.register(graph, function)
