"""Graph mode, ref variables, v1 control flow and v1 TensorShape, with a way back."""

from __future__ import annotations

from contextlib import ExitStack

import tensorflow.compat.v1 as tf
from tensorflow.python import tf2
from tensorflow.python.eager import context
from tensorflow.python.util import deprecation


def install(undo: ExitStack) -> None:
    execution_mode = context.default_execution_mode
    was_eager = context.executing_eagerly()
    # One by one, because the program may have changed some of them itself.
    restorers = [
        tf.enable_v2_behavior if tf2.enabled() else tf.disable_v2_behavior,
        tf.enable_v2_tensorshape if tf.TensorShape([])._v2_behavior else tf.disable_v2_tensorshape,
        tf.enable_tensor_equality if tf.Tensor._USE_EQUALITY else tf.disable_tensor_equality,
        tf.enable_control_flow_v2 if tf.control_flow_v2_enabled() else tf.disable_control_flow_v2,
        tf.enable_resource_variables
        if tf.resource_variables_enabled()
        else tf.disable_resource_variables,
    ]

    @undo.callback
    def restore_all() -> None:
        # TensorFlow refuses to turn eager execution on once a graph exists, unless it is on.
        context.default_execution_mode = context.EAGER_MODE
        for restore in restorers:
            restore()
        context.default_execution_mode = execution_mode
        context.context()._thread_local_data.is_eager = was_eager

    with deprecation.silence():
        tf.disable_v2_behavior()
