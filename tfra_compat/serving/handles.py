"""Declares the variables of an export, and brings their handles to where a column's went."""

from __future__ import annotations

from tfra_compat.graph import accesses, families, marks
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import INT32, Tensor
from tfra_compat.internals import AttrValue, VariableDef
from tfra_compat.serving.layout import Array
from tfra_compat.serving.splicing import HOST


def read_name(array: Array) -> str:
    """Freezing looks for a variable's value under this name."""
    return f"{array.name}/Read/ReadVariableOp"


def assign_name(array: Array) -> str:
    return f"{array.name}/Assign"


def describe(array: Array) -> VariableDef:
    return VariableDef(
        variable_name=f"{array.name}:0",
        initializer_name=assign_name(array),
        snapshot_name=f"{read_name(array)}:0",
        is_resource=True,
    )


class Handles:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The arrays that were asked for, in order.
        self.arrays: dict[Array, int] = {}
        self._twins: dict[tuple[Tensor, Array], Tensor] = {}

    def declare(self, array: Array) -> Tensor:
        graph, handle = self._graph, Tensor(array.name)
        if array not in self.arrays:
            self.arrays[array] = len(self.arrays)
            attrs = {"dtype": INT32, "shape": array.stored_shape, "shared_name": array.name}
            node = graph.make(array.name, "VarHandleOp", [], HOST, **attrs)
            graph.put(node._replace(attrs={**node.attrs, marks.EXPORTED: AttrValue(b=True)}))
            graph.put(graph.make(read_name(array), "ReadVariableOp", [handle], HOST, dtype=INT32))
        return handle

    def beside(self, handle: Tensor, array: Array) -> Tensor:
        """The handle of `array`, in the branch, loop or function that a column's `handle` is in."""
        if (handle, array) not in self._twins:
            self._twins[handle, array] = self._make_twin(handle, array)
        return self._twins[handle, array]

    def _make_twin(self, handle: Tensor, array: Array) -> Tensor:
        graph, node = self._graph, self._graph[handle]
        if node.op == "TfraCompatColumn":
            return self.declare(array)
        outer = self.beside(accesses.handed_from(graph, handle), array)
        # An Identity brings what the lookup waits for, such as an assertion.
        if not families.is_entrance(node) and node.op != "Identity":
            return outer
        name = derived_name(node.name, f"array_{self.arrays[array]}")
        return accesses.carry(graph, node, handle.port, outer, name, HOST)
