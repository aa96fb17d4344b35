"""Edits the Saver of a meta graph. Its SaverDef stays as it is.

The ops that restore each variable or lookup table are kept, so custom saveables go on working.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import STRING, Node, Tensor
from tfra_compat.lowering.uses.saving import names_and_slices
from tfra_compat.serving import handles, pruning
from tfra_compat.serving.errors import ExportError
from tfra_compat.serving.layout import Variable
from tfra_compat.serving.splicing import HOST


class Entry(NamedTuple):
    """A tensor, or a partition of one, and what the checkpoint calls it."""

    name: str
    shape_and_slice: str
    tensor: Tensor


class Saver:
    def __init__(self, graph: Graph, saver_def: Any) -> None:
        self._prefix = Tensor.parse(saver_def.filename_tensor_name)
        self._save = Tensor.parse(saver_def.save_tensor_name).node
        self._restore = Tensor.parse(saver_def.restore_op_name).node
        # A Saver with no variables has no ops.
        self.roots = [name for name in (self._save, self._restore) if name]
        self._writers = _among_ancestors(graph, self._save, "SaveV2")
        self._readers = _among_ancestors(graph, self._restore, "RestoreV2")
        self.entries = [
            each for node in self._writers for each in _entries(graph, node, node.inputs[3:])
        ]

    def leave_out(self, graph: Graph, names: Collection[str]) -> list[str]:
        """Stops saving and restoring these tensors. Returns the ops that are now obsolete."""
        self.entries = [each for each in self.entries if each.name not in names]
        if not self.roots:
            return []
        # Until `add`, so that lowering sees no table being saved.
        kept = [each.tensor.node for each in self.entries]
        graph.put(graph.make(self._save, "Identity", [self._prefix]).with_controls(kept))
        read = [
            each for node in self._readers for each in _entries(graph, node, graph.outputs(node))
        ]
        for entry in read:
            if entry.name in names:
                _skip_assignment(graph, entry.tensor)
        if read := [each for each in read if each.name not in names]:
            dtypes = [graph.dtype(each.tensor) for each in read]
            restore = self._io(graph, self._restore, "static", "RestoreV2", read, dtypes=dtypes)
            for port, entry in enumerate(read):
                for user, position in graph.consumers(entry.tensor):
                    graph.rewire(user.name, position, Tensor(restore, port))
        return [node.name for node in (*self._writers, *self._readers)]

    def add(self, graph: Graph, variables: Sequence[Variable]) -> None:
        added = [
            Entry(each.saved_name, each.shape_and_slice, Tensor(handles.read_name(each)))
            for each in variables
        ]
        if added:
            # One op, because each has a reader of its own, and GCS fetches 64 MiB for a reader.
            dtypes = [each.dtype.as_datatype_enum for each in variables]
            restore = self._io(graph, self._restore, "arrays", "RestoreV2", added, dtypes=dtypes)
        for port, variable in enumerate(variables):
            name = derived_name(variable.name, "restore")
            inputs = [Tensor(variable.name), Tensor(restore, port)]
            graph.put(graph.make(name, "AssignVariableOp", inputs, HOST))
            graph.wait_for(self._restore, [name])
        if saved := [*self.entries, *added]:
            save = self._io(graph, self._save, "all", "SaveV2", saved, [e.tensor for e in saved])
            graph.put(graph[self._save]._replace(controls=(save,)))

    def _io(
        self,
        graph: Graph,
        near: str,
        role: str,
        op: str,
        entries: Sequence[Entry],
        *tensors: Any,
        **attrs: Any,
    ) -> str:
        # The Saver of a loaded export has such ops already.
        free = (derived_name(near, role + "_" * count) for count in itertools.count())
        node = Node(next(each for each in free if each not in graph.nodes), op, (), (), HOST, {})
        names = graph.add_constant(node, "names", [each.name for each in entries], STRING)
        slices = graph.add_constant(node, "slices", [e.shape_and_slice for e in entries], STRING)
        inputs = [self._prefix, names, slices, *tensors]
        return graph.put(graph.make(node.name, op, inputs, HOST, **attrs)).node


def _among_ancestors(graph: Graph, name: str, op: str) -> list[Node]:
    ancestors = pruning.ancestors(graph, [name] if name else [])
    return [node for node in graph.of_type(op) if node.name in ancestors]


def _entries(graph: Graph, node: Node, tensors: Sequence[Tensor]) -> list[Entry]:
    specs = names_and_slices(graph, node)
    if specs is None:
        raise ExportError(f"{graph.describe(node.name)} computes the names of its tensors")
    return [Entry(name.decode(), spec.decode(), each) for (name, spec), each in zip(specs, tensors)]


def _skip_assignment(graph: Graph, value: Tensor) -> None:
    for user, _ in graph.consumers(value):
        if user.op in ASSIGNS:
            graph.put(Node(user.name, "NoOp", (), (), "", {}))
        else:
            _skip_assignment(graph, Tensor(user.name))
