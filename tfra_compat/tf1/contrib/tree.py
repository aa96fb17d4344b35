"""The names of `tf.contrib` that tf-slim or this folder provides, or that mean more than an alias.

`tfra_compat.tf1.names` adds the rest: the deep paths of these, such as
`tensorflow.contrib.layers.python.layers`, and what 1.15 only took over from `tensorflow.python`.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf
import tf_slim
import tf_slim.nets
from tensorflow.python.framework import smart_cond
from tensorflow.python.ops import lookup_ops
from tensorflow.python.util import deprecation, nest
from tensorflow_estimator.python.estimator import early_stopping
from tensorflow_estimator.python.estimator.tpu import tpu_config, tpu_estimator
from tf_slim.ops import variables as slim_variables

from tfra_compat.tf1.contrib import (
    averaging,
    checkpoints,
    distribute,
    embeddings,
    extenders,
    heads,
    hparams,
    lazy_adam,
    learn,
    lookup,
    nadam,
    predictor,
    preprocessing,
    sequence_columns,
    weight_decay,
)
from tfra_compat.tf1.contrib.columns import factories as column_factories
from tfra_compat.tf1.contrib.columns import layers as column_layers

# A dictionary is a module, and its other values are that module's attributes.
_Tree = dict[str, Any]


@functools.cache
def contrib() -> _Tree:
    layers = _layers()
    slim = {**_everything_in(tf_slim), **layers, "nets": tf_slim.nets}
    slim.update(_pick(tf_slim, "data_decoder data_provider dataset dataset_data_provider"))
    slim.update(_pick(tf_slim, "parallel_reader prefetch_queue tfexample_decoder queues"))
    slim.update(_pick(tf_slim, "evaluation learning losses metrics model_analyzer summaries"))
    slim.update(_pick(tf_slim, "initializers layers regularizers utils"))
    return {
        "data": _data(),
        "distribute": _exports(distribute),
        "estimator": _estimator(),
        "feature_column": _exports(sequence_columns),
        "framework": _framework(),
        "layers": layers,
        "learn": {"ModeKeys": learn.ModeKeys, "preprocessing": _exports(preprocessing)},
        "lookup": _lookup(),
        "losses": _everything_in(tf_slim.losses),
        "metrics": _everything_in(tf_slim.metrics),
        "opt": {
            **_exports(lazy_adam),
            **_exports(nadam),
            **_exports(weight_decay),
            **_exports(averaging),
        },
        "predictor": _exports(predictor),
        "rnn": _rnn(),
        "slim": slim,
        "tpu": {
            **_pick(tpu_config, "InputPipelineConfig RunConfig TPUConfig"),
            **_pick(tpu_estimator, "TPUEstimator TPUEstimatorSpec"),
            **_pick(tf.tpu, "CrossShardOptimizer outside_compilation"),
        },
        "training": _training(),
    }


def _estimator() -> _Tree:
    return {
        **_exports(heads),
        **_exports(extenders),
        "add_metrics": tf.estimator.add_metrics,
        # These left tf.contrib in 1.14.
        **_pick(
            tf.estimator.experimental,
            """InMemoryEvaluatorHook make_early_stopping_hook make_stop_at_checkpoint_step_hook
            stop_if_higher_hook stop_if_lower_hook stop_if_no_decrease_hook
            stop_if_no_increase_hook""",
        ),
        "read_eval_metrics": early_stopping.read_eval_metrics,
    }


def _layers() -> _Tree:
    return {
        # By its path, because the attribute `tf_slim.layers` is one file of this package.
        **_everything_in(importlib.import_module("tf_slim.layers")),
        **_exports(embeddings),
        **_exports(column_factories),
        **_exports(column_layers),
        "feature_column": _exports(column_factories),
        "SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY": 0xDECAFCAFFE,
    }


def _framework() -> _Tree:
    return {
        **_exports(slim_variables),
        **_pick(tf_slim, "add_arg_scope arg_scope arg_scoped_arguments"),
        **_pick(tf_slim, "current_arg_scope has_arg_scope"),
        **_exports(checkpoints),
        **_pick(tf, "argsort is_tensor sort"),
        **_pick(deprecation, "deprecated deprecated_arg_values deprecated_args"),
        **_pick(smart_cond, "smart_case smart_cond smart_constant_value"),
        "nest": nest,
    }


def _training() -> _Tree:
    return {
        **_exports(hparams),
        **_exports(tf_slim.training),
        **_pick(tf_slim.train_eval, "StopAfterNEvalsHook SummaryAtEndHook checkpoints_iterator"),
        **_pick(tf_slim.train_eval, "evaluate_once evaluate_repeatedly"),
        **_pick(tf_slim.train_eval, "get_or_create_eval_step wait_for_new_checkpoint"),
    }


def _data() -> _Tree:
    return _pick(
        tf.data.experimental,
        """AUTOTUNE CheckpointInputPipelineHook Counter CsvDataset RandomDataset Reducer SqlDataset
        TFRecordWriter copy_to_device group_by_reducer
        bucket_by_sequence_length choose_from_datasets dense_to_sparse_batch enumerate_dataset
        get_single_element group_by_window ignore_errors make_batched_features_dataset
        make_csv_dataset make_saveable_from_iterator map_and_batch parallel_interleave
        parse_example_dataset prefetch_to_device rejection_resample sample_from_datasets scan
        shuffle_and_repeat unbatch unique""",
    )


def _lookup() -> _Tree:
    return {
        **_exports(lookup),
        **_pick(
            lookup_ops,
            """FastHashSpec HasherSpec IdTableWithHashBuckets KeyValueTensorInitializer
            MutableHashTable StrongHashSpec TextFileIdTableInitializer TextFileIndex
            TextFileInitializer TextFileStringTableInitializer index_table_from_file
            index_to_string_table_from_file""",
        ),
        "MutableDenseHashTable": lookup_ops.DenseHashTable,
    }


def _rnn() -> _Tree:
    return {
        **_pick(
            tf.nn.rnn_cell,
            """BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell
            LSTMStateTuple MultiRNNCell RNNCell ResidualWrapper""",
        ),
        **_pick(tf.nn, "static_bidirectional_rnn static_rnn static_state_saving_rnn"),
    }


def _pick(module: ModuleType, names: str) -> _Tree:
    return {name: getattr(module, name) for name in names.split()}


def _exports(module: ModuleType) -> _Tree:
    return {name: getattr(module, name) for name in module.__all__}


def _everything_in(module: ModuleType) -> _Tree:
    """The functions, classes and constants of a package that has no `__all__`."""
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and not isinstance(value, ModuleType)
        and type(value).__module__ != "__future__"
    }
