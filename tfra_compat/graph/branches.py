"""Which branches and loops of TensorFlow 1.x's control flow a tensor is in."""

from __future__ import annotations

from tfra_compat.graph import families
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor

# Each is a predicate and its outcome, or the Enter of a loop.
Conditions = frozenset[tuple[Tensor, int]]


class Branches:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._of_node: dict[str, Conditions] = {}

    def around(self, tensor: Tensor) -> Conditions:
        """Empty if the tensor has exactly one value in every run."""
        graph, pending = self._graph, [tensor.node]
        while pending:
            node = graph[pending[-1]]
            sources = [*(each.node for each in self._forward_inputs(node)), *node.controls]
            if unknown := [name for name in sources if name not in self._of_node]:
                pending += unknown
            elif pending.pop() not in self._of_node:
                self._of_node[node.name] = self._combine(node)
        return self._known(tensor)

    def is_in_a_loop(self, tensor: Tensor) -> bool:
        return any(outcome == -1 for _, outcome in self.around(tensor))

    def _forward_inputs(self, node: Node) -> list[Tensor]:
        return [each for each in node.inputs if not families.ends_a_round(self._graph[each])]

    def _known(self, tensor: Tensor) -> Conditions:
        node, around = self._graph[tensor], self._of_node[tensor.node]
        if node.op in ("Switch", "RefSwitch"):
            return around | {(self._graph.skip_identities(node.inputs[1]), tensor.port)}
        return around | {(tensor, -1)} if families.enters_a_loop(node) else around

    def _combine(self, node: Node) -> Conditions:
        graph = self._graph
        if node.op in ("Exit", "RefExit"):
            enter = node
            while not families.enters_a_loop(enter):
                enter = graph[self._forward_inputs(enter)[0]]
            return self._of_node[enter.name]
        inputs = [self._known(each) for each in self._forward_inputs(node)]
        if node.op in ("Merge", "RefMerge") and len(inputs) == 2:
            differing = inputs[0] ^ inputs[1]
            is_one_cond = len({predicate for predicate, _ in differing}) == 1
            if is_one_cond and len(inputs[0] & differing) == len(inputs[1] & differing) == 1:
                inputs = [inputs[0] & inputs[1]]
        return frozenset().union(*inputs, *(self._known(Tensor(name)) for name in node.controls))
