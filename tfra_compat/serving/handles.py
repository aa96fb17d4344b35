"""Declares the variables of an export, and brings their handles to where a column's went."""

from __future__ import annotations

from tfra_compat.graph import accesses, families, marks
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import Tensor
from tfra_compat.internals import AttrValue
from tfra_compat.serving.layout import Variable
from tfra_compat.serving.splicing import HOST


def read_name(variable: Variable) -> str:
    """Freezing looks for a variable's value under this name."""
    return f"{variable.name}/Read/ReadVariableOp"


class Handles:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # Those that were asked for, in order.
        self.variables: dict[Variable, int] = {}
        self._twins: dict[tuple[Tensor, Variable], Tensor] = {}

    def declare(self, variable: Variable) -> Tensor:
        graph, name, dtype = self._graph, variable.name, variable.dtype.as_datatype_enum
        if variable not in self.variables:
            self.variables[variable] = len(self.variables)
            attrs = {"dtype": dtype, "shape": variable.shape, "shared_name": name}
            node = graph.make(name, "VarHandleOp", [], HOST, **attrs)
            graph.put(node._replace(attrs={**node.attrs, marks.EXPORTED: AttrValue(b=True)}))
            read = graph.make(
                read_name(variable), "ReadVariableOp", [Tensor(name)], HOST, dtype=dtype
            )
            graph.put(read)
        return Tensor(name)

    def beside(self, handle: Tensor, variable: Variable) -> Tensor:
        """Its handle, in the branch, loop or function that a column's `handle` is in."""
        if (handle, variable) not in self._twins:
            self._twins[handle, variable] = self._make_twin(handle, variable)
        return self._twins[handle, variable]

    def _make_twin(self, handle: Tensor, variable: Variable) -> Tensor:
        graph, node = self._graph, self._graph[handle]
        if node.op == "TfraCompatColumn":
            return self.declare(variable)
        outer = self.beside(accesses.handed_from(graph, handle), variable)
        # An Identity brings what the lookup waits for, such as an assertion.
        if not families.is_entrance(node) and node.op != "Identity":
            return outer
        name = derived_name(node.name, f"array_{self.variables[variable]}")
        return accesses.carry(graph, node, handle.port, outer, name, HOST)
