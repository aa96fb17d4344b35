"""Where the objects of 1.15 went that had no public name. The others are found by that name.

A namesake elsewhere in TensorFlow is often another thing, so nothing is searched for: each
place here was compared with 1.15. A place that the installed TensorFlow lacks is skipped.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_PYTHON = "tensorflow.python."
_ESTIMATOR = "tensorflow_estimator.python.estimator"

# For a module below `tensorflow.python`, those that took some of its names.
_MODULES = {
    "autograph.core.converter": "autograph.converters.control_flow",
    "autograph.operators.special_values": "autograph.operators.variables",
    "autograph.pyct.errors": "autograph.pyct.error_utils",
    "data.experimental.ops.interleave_ops": "data.ops.directed_interleave_op",
    "data.experimental.ops.optimization": "data.experimental.ops.testing",
    "data.experimental.ops.resampling": "data.ops.dataset_ops",
    "data.experimental.ops.scan_ops": "data.ops.scan_op",
    "data.experimental.ops.sleep": "data.experimental.ops.testing",
    "data.experimental.ops.take_while_ops": "data.ops.take_while_op",
    "data.experimental.ops.unique": "data.ops.unique_op",
    "data.ops.dataset_ops": """data.ops.cache_op data.ops.options data.ops.padded_batch_op
        data.ops.structured_function data.ops.unbatch_op""",
    "distribute.all_reduce": "distribute.v1.all_reduce",
    "distribute.cluster_resolver.tpu_cluster_resolver": """tpu.client.client
        distribute.cluster_resolver.tpu.tpu_cluster_resolver""",
    "distribute.distribution_strategy_context": "distribute.distribute_lib",
    "distribute.input_lib": "distribute.input_util distribute.v1.input_lib",
    "distribute.values": "distribute.distribute_utils distribute.ps_values distribute.tpu_values",
    "eager.def_function": "eager.polymorphic_function.polymorphic_function",
    "eager.function": """eager.polymorphic_function.function_type_utils
        eager.polymorphic_function.polymorphic_function""",
    "eager.tape": "eager.record",
    "feature_column.feature_column_v2": """feature_column.feature_column_v2_types
        keras.feature_column.base_feature_layer keras.feature_column.dense_features_v2""",
    "framework.composite_tensor_utils": "keras.engine.training_utils_v1",
    "framework.constant_op": "framework.constant_tensor_conversion",
    "framework.ops": """framework.indexed_slices framework.stack framework.tensor
        framework.tensor_conversion""",
    "framework.tensor_util": "ops.shape_util",
    "keras.distribute.distributed_training_utils": """keras.backend
        keras.distribute.distributed_training_utils_v1""",
    "keras.engine.base_layer": "keras.engine.node",
    "keras.engine.network": "keras.engine.functional",
    "keras.engine.training": "keras.engine.training_v1",
    "keras.engine.training_arrays": "keras.engine.training_arrays_v1",
    "keras.engine.training_distributed": "keras.engine.training_distributed_v1",
    "keras.engine.training_eager": "keras.engine.training_eager_v1",
    "keras.engine.training_generator": "keras.engine.training_generator_v1",
    "keras.engine.training_utils": "keras.engine.training_utils_v1",
    "keras.layers.convolutional": """keras.layers.convolutional.base_conv
        keras.layers.convolutional.base_separable_conv""",
    "keras.layers.cudnn_recurrent": "keras.layers.rnn.base_cudnn_rnn",
    "keras.layers.dense_attention": "keras.layers.attention.base_dense_attention",
    "keras.layers.local": "keras.layers.locally_connected.locally_connected_utils",
    "keras.layers.merge": "keras.layers.merging.base_merge",
    "keras.layers.normalization": "keras.layers.normalization.batch_normalization",
    "keras.layers.pooling": """keras.layers.pooling.base_pooling1d
        keras.layers.pooling.base_pooling2d keras.layers.pooling.base_pooling3d
        keras.layers.pooling.base_global_pooling1d keras.layers.pooling.base_global_pooling2d
        keras.layers.pooling.base_global_pooling3d""",
    "keras.layers.recurrent": "keras.layers.rnn.dropout_rnn_cell_mixin",
    "keras.layers.recurrent_v2": "keras.layers.rnn.gru_lstm_utils",
    "keras.mixed_precision.experimental.autocast_variable": (
        "keras.mixed_precision.autocast_variable"
    ),
    "keras.mixed_precision.experimental.test_util": "keras.mixed_precision.test_util",
    "keras.optimizer_v2.optimizer_v2": "keras.optimizers.legacy.optimizer_v2",
    "keras.optimizers": "keras.optimizers.optimizer_v1",
    "keras.saving.saved_model.save": """keras.saving.legacy.saved_model.save_impl
        keras.saving.legacy.saved_model.utils""",
    "keras.utils.tf_utils": "keras.utils.control_flow_util",
    "layers.base": "keras.legacy_tf_layers.base",
    "layers.utils": "keras.utils.tf_utils",
    "ops.array_ops": "ops.array_ops_stack ops.tensor_getitem_override",
    "ops.control_flow_ops": """ops.cond ops.control_flow_assert ops.control_flow_case
        ops.control_flow_switch_case ops.while_loop""",
    "ops.custom_gradient": "ops.handle_data_util",
    "ops.gradients_util": "eager.backprop_util",
    "ops.linalg.registrations_util": "ops.linalg.property_hint_util",
    "ops.math_ops": "framework.sparse_tensor profiler.internal.flops_registry",
    "ops.nn_grad": "ops.nn_fused_batch_norm_grad",
    "ops.ragged.ragged_dispatch": """ops.ragged.ragged_array_ops ops.ragged.ragged_gather_ops
        ops.ragged.ragged_squeeze_op""",
    "ops.resource_variable_ops": "ops.ref_variable",
    "ops.rnn_cell_impl": "keras.layers.rnn.legacy_cells keras.layers.rnn.legacy_cell_wrappers",
    "ops.rnn_cell_wrapper_impl": "keras.layers.legacy_rnn.rnn_cell_wrapper_impl",
    "ops.variable_scope": "ops.ref_variable ops.resource_variable_ops",
    "ops.variables": "ops.ref_variable ops.variable_v1",
    "pywrap_tensorflow": "framework.test_util",
    "saved_model.utils_impl": "saved_model.path_helpers",
    "tpu.tpu": "tpu.tpu_replication",
    "training.checkpoint_management": "checkpoint.checkpoint_management",
    "training.saving.functional_saver": "checkpoint.functional_saver",
    "training.tracking.base": "trackable.base checkpoint.restore",
    "training.tracking.data_structures": "trackable.data_structures",
    "training.tracking.graph_view": "checkpoint.graph_view trackable.trackable_utils",
    "training.tracking.layer_utils": "trackable.layer_utils",
    "training.tracking.tracking": """trackable.autotrackable trackable.resource
        keras.utils.layer_utils""",
    "training.tracking.util": "checkpoint.checkpoint",
    "util.compat_internal": "util.compat",
    "util.nest": "util.nest_util",
}

# These have a namesake in their new place, which takes other arguments.
CHANGED = """DistributedDatasetsFromFunctionV1 DistributedIteratorV1 ErrorMetadataBase FrameInfo
    Function FunctionSpec LayerCall MultiDeviceSaver Normalization ObjectGraphView
    _CheckpointRestoreCoordinator _SingleDeviceSaver _filter_ds _generate_dropout_mask
    _stack_trace_inside_mapped_code is_sequence_right_padded layer_call_wrapper regroup
    update_regroup""".split()

# For a name below `tensorflow.python`, its module and name today.
_NAMES = {
    **{
        f"feature_column.feature_column_v2.{name}": f"{_ESTIMATOR}.canned.linear.{name}"
        for name in ("LinearModel", "_LinearModelLayer")
    },
    "autograph.utils.ag_logging.warn": "tensorflow.python.autograph.utils.ag_logging.warning",
    "ops.nn_impl.l2_normalize_v2": "tensorflow.python.ops.nn_impl.l2_normalize",
    "training.tracking.tracking.TrackableAsset": "tensorflow.python.trackable.asset.Asset",
    "util.nest.is_sequence": "tensorflow.python.util.nest.is_nested",
    "util.nest.is_sequence_or_composite": "tensorflow.python.util.nest.is_nested_or_composite",
    "util.tf_export.estimator_export": f"{_ESTIMATOR}.estimator_export.estimator_export",
    **{
        f"framework.tensor_shape.{name}": f"tfra_compat.tf1.names.shapes.{name}"
        for name in ("matrix", "scalar", "vector")
    },
}

# The files of tf.contrib that became tf-slim, or that we wrote anew.
_CONTRIB = {
    r"feature_column\.python\.feature_column\.sequence_feature_column": (
        "tensorflow.python.feature_column.sequence_feature_column"
    ),
    r"framework\.python\.ops\.(arg_scope|variables)": r"tf_slim.ops.\1",
    r"layers\.python\.layers\.(\w+)": r"tf_slim.layers.\1",
    r"learn\.python\.learn\.preprocessing\.\w+": "tfra_compat.tf1.contrib.preprocessing",
    r"losses\.python\.losses\.loss_ops": "tf_slim.losses.loss_ops",
    r"metrics\.python\.(?:ops|metrics)\.(\w+)": r"tf_slim.metrics.\1",
    r"rnn\.python\.ops\.core_rnn_cell": "tfra_compat.tf1.contrib.rnn",
    r"slim\.python\.slim\.([\w.]+)": r"tf_slim.\1",
    r"training\.python\.training\.(evaluation|training)": r"tf_slim.training.\1",
}


def places(module: str, name: str) -> Iterator[tuple[str, str]]:
    """Each module and name that 1.15's `module.name` may have today."""
    short = module.removeprefix(_PYTHON)
    if renamed := _NAMES.get(f"{short}.{name}"):
        home, _, new_name = renamed.rpartition(".")
        yield home, new_name
    for home in _MODULES.get(short, "").split():
        yield _PYTHON + home, name
    for old, new in _CONTRIB.items():
        if match := re.fullmatch(rf"tensorflow\.contrib\.{old}", module):
            yield match.expand(new), name
