"""A tf.Graph that grows by GraphDefs, under exactly their names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph.nodes import Node, Tensor, ports
from tfra_compat.internals import c_api, c_api_util
from tfra_compat.patches.ledger import require_names
from tfra_compat.versions import renamed


def require_internals() -> None:
    """What Sessions call in TensorFlow without patching it."""
    for owner, names in [
        (
            c_api,
            """TF_GraphImportGraphDefWithResults TF_ImportGraphDefOptionsAddInputMapping
            TF_ImportGraphDefOptionsAddReturnOperation TF_ImportGraphDefResultsReturnOperations
            TF_ImportGraphDefOptionsRemapControlDependency TF_OperationName
            TF_ImportGraphDefOptionsSetValidateColocationConstraints""",
        ),
        (
            c_api_util,
            "ScopedTFImportGraphDefOptions ScopedTFImportGraphDefResults tf_buffer tf_output",
        ),
        (tf.Graph, f"_add_new_tf_operations _attr_scope _session_run_lock {renamed.OP_DEF_METHOD}"),
        (
            tf.Operation,
            f"_add_control_inputs _set_attr _update_input {renamed.NEW_OPERATION_METHOD}",
        ),
    ]:
        require_names(owner, names.split())


class PrivateGraph:
    def __init__(self) -> None:
        self.graph = tf.Graph()
        # As the C API knows them. Python objects for all would double the time.
        self._operations: dict[str, Any] = {}
        self._scopes: set[str] = set()

    def output(self, tensor: Tensor) -> Any:
        return c_api_util.tf_output(self._operations[tensor.node], tensor.port)

    def extend(self, news: tf.GraphDef) -> None:
        """Adds nodes, whose inputs may be nodes that are already there."""
        # An import refuses the name `a` once there is an `a/b`, as for a partitioned variable
        # that is first read whole after a run. Such nodes are made first, and connected last.
        taken = {node.name for node in news.node if node.name in self._scopes}
        if not taken:
            return self._import(news)
        taken.update(scope for name in list(taken) for scope in _scopes_of(name))
        by_hand = [Node.parse(node) for node in news.node if node.name in taken]
        self._import(tf.GraphDef(versions=news.versions, library=news.library))
        made = [self._make_unconnected(node) for node in by_hand]
        rest = [node for node in news.node if node.name not in taken]
        self._import(tf.GraphDef(versions=news.versions, node=rest))
        self.graph._add_new_tf_operations(compute_devices=False)
        for node, operation in zip(by_hand, made):
            for index, tensor in enumerate(node.inputs):
                operation._update_input(index, self.graph.get_tensor_by_name(str(tensor)))
            operation._add_control_inputs(
                list(map(self.graph.get_operation_by_name, node.controls))
            )

    def _make_unconnected(self, node: Node) -> tf.Operation:
        stand_ins = []
        with self.graph.as_default(), self.graph.name_scope("TfraCompat/stand_in/"):
            for port in ports(node, renamed.op_def(self.graph, node.op).input_arg):
                make = tf.raw_ops.VariableV2 if port.arg.is_ref else tf.raw_ops.Placeholder
                stand_ins.append(make(dtype=port.dtype, shape=None))
        operation = renamed.new_operation(
            node._replace(inputs=(), controls=()).to_proto(), self.graph, stand_ins
        )
        self._remember(node.name, operation._c_op)
        return operation

    def _import(self, news: tf.GraphDef) -> None:
        scoped = c_api_util.ScopedTFImportGraphDefOptions()
        options = scoped.options
        c_api.TF_ImportGraphDefOptionsSetValidateColocationConstraints(options, False)
        inputs = {name for node in news.node for name in node.input} if self._operations else ()
        for name in inputs:
            tensor = Tensor.parse(name.lstrip("^"))
            known = self._operations.get(tensor.node)
            if known and name[0] == "^":
                c_api.TF_ImportGraphDefOptionsRemapControlDependency(options, tensor.node, known)
            elif known:
                c_api.TF_ImportGraphDefOptionsAddInputMapping(options, *tensor, self.output(tensor))
        names = [node.name for node in news.node]
        for name in names:
            c_api.TF_ImportGraphDefOptionsAddReturnOperation(options, name)
        serialized = c_api_util.tf_buffer(news.SerializeToString())
        with serialized as buffer, self.graph._c_graph.get() as c_graph:
            results = c_api.TF_GraphImportGraphDefWithResults(c_graph, buffer, options)
        imported = c_api_util.ScopedTFImportGraphDefResults(results)
        operations = c_api.TF_ImportGraphDefResultsReturnOperations(imported.results)
        for name, operation in zip(names, operations):
            self._remember(name, operation)

    def _remember(self, name: str, operation: Any) -> None:
        self._operations[name] = operation
        for scope in _scopes_of(name):
            if scope in self._scopes:
                break
            self._scopes.add(scope)


def _scopes_of(name: str) -> Iterator[str]:
    """Innermost first."""
    while name := name.rpartition("/")[0]:
        yield name
