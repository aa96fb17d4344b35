"""The private parts of TensorFlow that the swap relies on, imported in one place."""

import importlib

import tensorflow  # Outside the block below: a fault in this import is no misfit.

from tfra_compat import versions
from tfra_compat.versions import renamed

versions.check_release()

with versions.relying_on_internals():
    from tensorflow.core.framework.attr_value_pb2 import AttrValue
    from tensorflow.core.framework.function_pb2 import FunctionDef
    from tensorflow.core.framework.op_def_pb2 import OpDef
    from tensorflow.core.framework.types_pb2 import DataType
    from tensorflow.core.framework.variable_pb2 import VariableDef
    from tensorflow.core.protobuf.config_pb2 import CallableOptions
    from tensorflow.python.client import pywrap_tf_session as c_api
    from tensorflow.python.client.session import BaseSession, SessionInterface
    from tensorflow.python.distribute import (
        distribute_coordinator,
        distribute_coordinator_context,
        summary_op_util,
    )
    from tensorflow.python.framework import (
        c_api_util,
        convert_to_constants,
        graph_io,
        op_def_registry,
        ops,
    )
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op
    from tensorflow.python.framework.meta_graph import (
        strip_graph_default_valued_attrs,
        stripped_op_list_for_graph,
    )
    from tensorflow.python.framework.ops import colocate_with, get_collection_proto_type
    from tensorflow.python.framework.tensor_util import try_evaluate_constant
    from tensorflow.python.layers import normalization
    from tensorflow.python.ops import (
        array_ops,
        collective_ops,
        control_flow_ops,
        embedding_ops,
        variable_scope,
    )
    from tensorflow.python.ops.resource_variable_ops import (
        BaseResourceVariable,
        ResourceVariable,
        variable_accessed,
    )
    from tensorflow.python.ops.variables import PartitionedVariable, Variable
    from tensorflow.python.saved_model import builder_impl, registration
    from tensorflow.python.saved_model.loader_impl import parse_saved_model
    from tensorflow.python.saved_model.save_context import in_save_context as is_exporting
    from tensorflow.python.trackable.base import Trackable
    from tensorflow.python.trackable.resource import TrackableResource
    from tensorflow.python.training import (
        checkpoint_utils,
        py_checkpoint_reader,
        warm_starting_util,
    )
    from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec
    from tensorflow.python.util import tf_export
    from tensorflow.python.util._pywrap_checkpoint_reader import CheckpointReader
    from tensorflow.python.util.lazy_loader import LazyLoader

    is_taping = importlib.import_module(renamed.TAPE_MODULE).could_possibly_record

# Not imported here, since that takes seconds and only some programs use it.
ESTIMATOR_MODULE = "tensorflow_estimator.python.estimator.estimator"
OLD_KERAS_OPTIMIZERS = "tensorflow.python.keras.optimizer_v2."
CHECKPOINT_PACKAGE = "tensorflow.python.checkpoint."


def is_symbolic_tensor(value: object) -> bool:
    """As `tf.is_symbolic_tensor`, which 2.12 lacks."""
    return isinstance(value, tensorflow.Tensor) and not isinstance(value, ops.EagerTensor)


__all__ = [
    "CHECKPOINT_PACKAGE",
    "ESTIMATOR_MODULE",
    "OLD_KERAS_OPTIMIZERS",
    "AttrValue",
    "BaseResourceVariable",
    "BaseSession",
    "CallableOptions",
    "CheckpointReader",
    "DataType",
    "FunctionDef",
    "LazyLoader",
    "OpDef",
    "PartitionedVariable",
    "ResourceVariable",
    "SaveSpec",
    "SaveableObject",
    "SessionInterface",
    "Trackable",
    "TrackableResource",
    "Variable",
    "VariableDef",
    "array_ops",
    "builder_impl",
    "c_api",
    "c_api_util",
    "checkpoint_utils",
    "collective_ops",
    "colocate_with",
    "control_flow_ops",
    "convert_to_constants",
    "distribute_coordinator",
    "distribute_coordinator_context",
    "embedding_ops",
    "get_collection_proto_type",
    "get_registered_kernels_for_op",
    "graph_io",
    "is_exporting",
    "is_symbolic_tensor",
    "is_taping",
    "normalization",
    "op_def_registry",
    "ops",
    "parse_saved_model",
    "py_checkpoint_reader",
    "registration",
    "strip_graph_default_valued_attrs",
    "stripped_op_list_for_graph",
    "summary_op_util",
    "tf_export",
    "try_evaluate_constant",
    "variable_accessed",
    "variable_scope",
    "warm_starting_util",
]
