"""Gives every variable of an export an initializer that needs no file and no table.

Some loaders initialise a graph before they restore it. The values that count are the checkpoint's,
so zeros will do.
"""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT64, Tensor, dims_of
from tfra_compat.internals import VariableDef

_ASSIGNS = {"VarHandleOp": "AssignVariableOp", "Variable": "Assign", "VariableV2": "Assign"}


def mend(graph: Graph, described: VariableDef) -> None:
    """Leaves alone a variable that still has its initializer, and one that is gone."""
    variable = graph.nodes.get(Tensor.parse(described.variable_name).node)
    if not variable or variable.op not in _ASSIGNS:
        return
    if Tensor.parse(described.initial_value_name).node not in graph.nodes:
        described.ClearField("initial_value_name")
    name = described.initializer_name
    if name in graph.nodes:
        return
    dtype, shape = variable.attr("dtype").type, dims_of(variable.attr("shape").shape)
    if shape is None or tf.as_dtype(dtype) == tf.variant:
        graph.put(graph.make(name, "NoOp", []))
        return
    zero = b"" if dtype == tf.string else np.zeros((), tf.as_dtype(dtype).as_numpy_dtype)
    sizes = graph.add_constant(variable, "zeros/shape", np.array(shape, np.int64), INT64)
    zeros = graph.add(
        variable, "zeros", "Fill", sizes, graph.add_constant(variable, "zero", zero, dtype)
    )
    inputs = [Tensor(variable.name), zeros]
    graph.put(graph.make(name, _ASSIGNS[variable.op], inputs, variable.device))
