"""Saves banks apart from the model's checkpoints, since many jobs may share them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import tensorflow.compat.v1 as tf

from tfra_compat.explicit import as_written
from tfra_compat.knowledge_bank import operations
from tfra_compat.knowledge_bank.bank import configs_at, open_bank
from tfra_compat.knowledge_bank.config import Config
from tfra_compat.knowledge_bank.inputs import tensor_of


@as_written
def save_knowledge_bank(
    directory: Any,
    service_address: str = "",
    timeout_ms: int = -1,
    append_timestamp: bool = True,
    var_names: Sequence[str] | None = None,
) -> list[tf.Tensor]:
    """Saves the banks that this process has used at that address, or those in `var_names`.

    Returns a path for each, in `<directory>/knowledge_bank_data_<timestamp>/<var_name>/`, or
    without the timestamp in `<directory>/<var_name>/`. A TensorFlow server writes the files itself.
    """
    configs = configs_at(service_address)
    if isinstance(var_names, str):
        raise TypeError("var_names must be a list of names.")
    names = list(dict.fromkeys(configs if var_names is None else var_names))
    if not names or not set(names) <= set(configs):
        raise ValueError(
            "Only banks that this process has used at that address can be saved, and at least one. "
            f"It has used {list(configs)}, and var_names is {var_names}."
        )
    # To an object store, `a//b` is not in the folder `a`.
    folder = tf.strings.regex_replace(_path("directory", directory), "([^/:])/+$", r"\1")
    if append_timestamp:
        microseconds = tf.strings.as_string(tf.cast(tf.timestamp() * 1e6, tf.int64))
        folder = tf.strings.join([folder, "/knowledge_bank_data_", microseconds])
    paths = []
    for name in names:
        bank = open_bank(configs[name], name, service_address, timeout_ms)
        (path,) = bank.run(operations.save, tf.strings.join([folder, _escaped(name), "rows"], "/"))
        paths.append(tf.reshape(path, []))
    return paths


@as_written
def restore_knowledge_bank(
    config: Config, var_name: str, saved_path: Any, service_address: str = "", timeout_ms: int = -1
) -> Any:
    """Makes the bank hold exactly the rows at a path that `save_knowledge_bank` returned.

    In a v1 graph, returns the op to run.
    """
    bank = open_bank(config, var_name, service_address, timeout_ms)
    (done,) = bank.run(operations.restore, _path("saved_path", saved_path))
    return None if tf.executing_eagerly_outside_functions() else done.op


def _path(name: str, value: Any) -> tf.Tensor:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, (str, bytes)) and not value:
        raise ValueError(f"{name} must not be empty.")
    return tensor_of(name, value, tf.string, (0,))


def _escaped(name: str) -> str:
    """One folder, whatever the name."""
    text = quote(name, safe="")
    return text.replace(".", "%2E") if text in (".", "..") else text
