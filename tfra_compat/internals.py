"""The private parts of TensorFlow that the swap relies on, imported in one place."""

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework import c_api_util, op_def_registry
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops import embedding_ops
from tensorflow.python.ops.variables import PartitionedVariable, Variable

__all__ = [
    "AttrValue",
    "BaseSession",
    "FunctionDef",
    "OpDef",
    "PartitionedVariable",
    "Variable",
    "c_api",
    "c_api_util",
    "embedding_ops",
    "op_def_registry",
    "try_evaluate_constant",
]
