"""What TensorFlow 2.12 has under other names than its successors."""

from __future__ import annotations

from typing import Any

import tensorflow

from tfra_compat import versions

_IS_OLD = versions.release_of(versions.running()) < (2, 13)

# The module that knows whether a gradient tape is recording.
TAPE_MODULE = "tensorflow.python.eager." + ("tape" if _IS_OLD else "record")
KERAS_BACKENDS = ("keras.backend",) if _IS_OLD else ("keras.src.backend", "tf_keras.src.backend")

OP_DEF_METHOD = "_get_op_def" if _IS_OLD else "op_def_for_type"
NEW_OPERATION_METHOD = "__init__" if _IS_OLD else "from_node_def"


def op_def(graph: Any, op_type: str) -> Any:
    return getattr(graph, OP_DEF_METHOD)(op_type)


def new_operation(node_def: Any, graph: Any, inputs: list[Any]) -> Any:
    make = tensorflow.Operation if _IS_OLD else tensorflow.Operation.from_node_def
    return make(node_def, graph, inputs)
