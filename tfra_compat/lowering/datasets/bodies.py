"""Brings the functions of datasets into the graph, and makes new functions from them.

Unlike a call, a dataset passes its function values that are no tensors of the graph. Each of those
becomes a Placeholder. A captured tensor becomes an Identity, so every search sees through it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tfra_compat.graph import functions
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.internals import FunctionDef
from tfra_compat.lowering.datasets import ops, shapes


class Body:
    """The function in the attribute `attr` of the op `owner`.

    Attributes:
      elements: The arguments that the dataset passes.
    """

    def __init__(self, graph: Graph, owner: Node, attr: str) -> None:
        self._graph, self.owner, self.attr = graph, owner, attr
        self.prefix = f"{owner.name}|{attr}|"
        self._function = function = graph.functions[owner.attrs[attr].func.name]
        self._captures = f"{attr}_other_arguments" if attr.endswith("_func") else "other_arguments"
        captured = ops.inputs_of(graph, owner, self._captures)
        arguments = function.signature.input_arg
        count = len(arguments) - len(captured)
        self.elements = [self.placeholder(each.name, each.type) for each in arguments[:count]]
        self._captured = [Tensor(self.prefix + each.name) for each in arguments[count:]]
        for inner, outer in zip(self._captured, captured):
            graph.load(graph.make(inner.node, "Identity", [outer]))
        self._has_shapes = False
        self.results = functions.load_nodes(graph, self.prefix, function)

    def placeholder(self, name: str, dtype: int) -> Tensor:
        self._graph.load(self._graph.make(self.prefix + name, "Placeholder", [], dtype=dtype))
        return Tensor(self.prefix + name)

    def infer_shapes(self, elements: ops.Spec | None) -> None:
        """A function does not record its shapes. Only those of joined tensors are asked for."""
        graph = self._graph
        joins = any(each.op in ("ConcatV2", "Pack") for each in self._function.node_def)
        if not joins or self._has_shapes:
            return
        self._has_shapes = True
        given = dict(zip(self.elements, elements.shapes if elements else ()))
        given.update((each, graph.shape(graph[each].inputs[0])) for each in self._captured)
        nodes = [graph[self.prefix + each.name] for each in self._function.node_def]
        graph.shapes.update(shapes.inferred(graph, nodes, given))

    def called_by(self, node: Node, elements: Sequence[Tensor], results: Sequence[Tensor]) -> Node:
        """`node`, with the body as it now is for its function."""
        graph, original = self._graph, self._function
        arguments = {each: self._local(each.node) for each in (*elements, *self._captured)}
        outer: list[Tensor] = []

        def spell(tensor: Tensor) -> str:
            if tensor not in arguments and not self._holds(tensor.node):
                arguments[tensor] = f"tfra_compat_captured_{len(outer)}"
                outer.append(tensor)
            if tensor in arguments:
                return arguments[tensor]
            port = graph.output_ports(graph[tensor])[tensor.port]
            return f"{self._local(tensor.node)}:{port.arg.name}:{port.offset}"

        function = FunctionDef()
        function.CopyFrom(original)
        signature = function.signature
        del function.node_def[:]
        for each in [graph[name] for name in graph.nodes if self._holds(name)]:
            if Tensor(each.name) in arguments:
                continue
            # What is outside has run before the dataset was made.
            controls = [f"^{self._local(name)}" for name in each.controls if self._holds(name)]
            function.node_def.add(
                name=self._local(each.name),
                op=each.op,
                input=[*map(spell, each.inputs), *controls],
                device=each.device,
                attr=dict(each.attrs),
            )
            signature.is_stateful |= graph.definition(each.op).is_stateful
        for at, result in enumerate(results):
            if at == len(signature.output_arg):
                signature.output_arg.add(name=f"tfra_compat_result_{at}", type=graph.dtype(result))
            function.ret[signature.output_arg[at].name] = spell(result)
        self._declare(function, arguments)
        node = ops.with_function(node, self.attr, register(graph, function))
        return ops.with_more_inputs(graph, node, self._captures, outer) if outer else node

    def _declare(self, function: FunctionDef, arguments: dict[Tensor, str]) -> None:
        """What the original says of an argument goes with it to its new position."""
        original = self._function
        known = {each.name: at for at, each in enumerate(original.signature.input_arg)}
        del function.signature.input_arg[:]
        function.arg_attr.clear()
        function.resource_arg_unique_id.clear()
        function.attr.pop("_input_shapes", None)
        for at, (tensor, name) in enumerate(arguments.items()):
            if name not in known:
                function.signature.input_arg.add(name=name, type=self._graph.dtype(tensor))
                continue
            function.signature.input_arg.append(original.signature.input_arg[known[name]])
            if known[name] in original.arg_attr:
                function.arg_attr[at].CopyFrom(original.arg_attr[known[name]])
            if known[name] in original.resource_arg_unique_id:
                function.resource_arg_unique_id[at] = original.resource_arg_unique_id[known[name]]

    def _holds(self, name: str) -> bool:
        return name.startswith(self.prefix) and "|" not in self._local(name)

    def _local(self, name: str) -> str:
        return name.removeprefix(self.prefix)


def register(graph: Graph, function: FunctionDef) -> str:
    """Adds the function to the library, under a name that only an equal function gets."""
    content = function.SerializeToString(deterministic=True)
    function.signature.name += f"_tfra_compat_{ops.digest(content)}"
    graph.functions[function.signature.name] = function
    return str(function.signature.name)
