"""The arguments of a layer's table, to and from a Keras config."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfra_compat.dynamic_embedding import creators, restrict
from tfra_compat.dynamic_embedding.variable import Variable, default_partition_fn
from tfra_compat.versions import keras_2

_keras = keras_2.module()

# Functions and classes go into a config by their names.
_BY_NAME = ("partitioner", "restrict_policy", "slot_map_fn")
_OWN = {
    each.__name__: each
    for each in (
        default_partition_fn,
        restrict.FrequencyRestrictPolicy,
        restrict.TimestampRestrictPolicy,
    )
}


def config_of(table: Variable, keep_distribution: bool) -> dict[str, Any]:
    initializer = table.initializer
    if isinstance(initializer, _keras.initializers.Initializer):
        initializer = _keras.initializers.serialize(initializer)
    elif hasattr(initializer, "get_config"):
        initializer = _as_keras_config(initializer)
    elif callable(initializer):
        initializer = name_of(initializer)
    else:
        initializer = np.asarray(initializer).tolist()
    return {
        "key_dtype": table.key_dtype.name,
        "value_dtype": table.value_dtype.name,
        "initializer": initializer,
        "devices": table.devices if keep_distribution else None,
        "kv_creator": table.kv_creator.get_config() if keep_distribution else None,
        "partitioner": name_of(table.partition_fn),
        "restrict_policy": table.restrict_policy and name_of(type(table.restrict_policy)),
        "checkpoint": table.checkpoint,
        "init_capacity": table.init_size,
        "bp_v2": table.bp_v2,
    }


def name_of(function: Any) -> str:
    named = function if hasattr(function, "__name__") else type(function)
    return _keras.utils.get_registered_name(named)


def _as_keras_config(initializer: Any) -> dict[str, Any]:
    """Keras has an initializer of the same name for each of TensorFlow's own."""
    config = {key: value for key, value in initializer.get_config().items() if key != "dtype"}
    return {"class_name": type(initializer).__name__, "config": config}


def arguments_of(config: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(config)
    for key in _BY_NAME:
        if isinstance(name := config.get(key), str):
            arguments[key] = _OWN.get(name) or _keras.utils.get_registered_object(name)
            if arguments[key] is None:
                # On a ValueError, load_model falls back on the layer's saved graph.
                raise ValueError(f"{key}: pass {name!r} in custom_objects")
    if config.get("kv_creator"):
        arguments["kv_creator"] = creators.from_config(config["kv_creator"])
    return arguments
