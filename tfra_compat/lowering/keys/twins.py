"""Adds the few ops that compute one twin (see crossings.py)."""

from __future__ import annotations

from typing import Any

from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import INT64, Tensor


class Twin:
    """The twin of `tensor`, whose last op is called `name`.

    Attributes:
      frame: A tensor that puts constants into the right loop. Never one of the user's: to wait for
        that would compute it, and the stock ids are often not needed at all.
    """

    def __init__(self, graph: Graph, tensor: Tensor, role: str) -> None:
        self.graph, self.tensor, self.node = graph, tensor, graph[tensor]
        self._role, self.name = role, derived_name(tensor.node, role)
        self.frame: Tensor | None = None

    def add(self, role: str, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """An op on int64. In a loop its inputs may not have been added yet."""
        types = {} if op == "Cast" else {"T": INT64}
        return self.graph.add(self.node, f"{self._role}/{role}", op, *inputs, **types, **attrs)

    def finish(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """The last op, which runs after all that the stock op runs after."""
        types = {} if op == "Cast" else {"T": INT64}
        last = self.graph.make(self.name, op, inputs, self.node.device, **types, **attrs)
        return self.graph.put(last, self.node)

    def as_int64(self, role: str, tensor: Tensor) -> Tensor:
        self.frame = self.add(role, "Cast", tensor, DstT=INT64)
        return self.frame

    def constant(self, role: str, value: Any, frame: Tensor | None = None) -> Tensor:
        role = f"{self._role}/{role}"
        return self.graph.add_constant(self.node, role, value, INT64, frame or self.frame)
