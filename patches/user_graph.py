"""Reads the user's Python graph for lowering."""

from __future__ import annotations

import os
import sys
import threading

import tensorflow.compat.v1 as tf

from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.incremental import IncrementalLowering
from tfra_compat.options import Options

_LIBRARIES = ("keras", "tensorflow", "tensorflow_estimator", "tf_keras", "tf_slim", "tfra_compat")


class UserGraph:
    """A tf.Graph, and its lowering so far."""

    def __init__(self, graph: tf.Graph, options: Options) -> None:
        self.graph = graph
        self.lowering = IncrementalLowering(options, self)
        self.gradient_functions: list = []
        self._op_count = 0
        self._function_count = 0

    def read_new_ops(self) -> None:
        graph = self.graph
        if self._op_count == 0 or len(graph._functions) != self._function_count:
            self._function_count = len(graph._functions)
            whole = graph.as_graph_def()
            self.gradient_functions = list(whole.library.gradient)
            nodes = [node for node in whole.node if not self.lowering.has(node.name)]
            self.lowering.add(nodes, whole.library.function)
            self._op_count = len(graph.get_operations())
            return
        operations = graph.get_operations()[self._op_count :]
        self.lowering.add([operation.node_def for operation in operations], [])
        self._op_count += len(operations)

    def shape(self, tensor: Tensor) -> tf.TensorShape:
        operation = self._operation(tensor.node)
        return operation.outputs[tensor.port].shape if operation else tf.TensorShape(None)

    def source_line(self, node: str) -> str | None:
        operation = self._operation(node)
        modules = [sys.modules[name] for name in (*_LIBRARIES, __package__) if name in sys.modules]
        folders = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)
        for frame in reversed(list((operation and operation.traceback) or ())):
            if not frame.filename.startswith((*folders, "<frozen", threading.__file__)):
                return f"{frame.filename}:{frame.lineno}"
        return None

    def global_step(self) -> str:
        """The name that `tf.train.get_global_step` would look for."""
        listed = self.graph.get_collection(tf.GraphKeys.GLOBAL_STEP)
        return listed[0].op.name if listed else tf.GraphKeys.GLOBAL_STEP

    def _operation(self, name: str) -> tf.Operation | None:
        try:
            return self.graph.get_operation_by_name(name)
        except KeyError:
            return None
