"""Has `Saver(tf.global_variables())` hold the tables too, as the Saver with no list does."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding import registry
from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.dynamic_embedding.first_rows import holds


def build(original: Callable[..., Any], saver: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for `Saver._build`."""
    tables = _left_out(saver)
    if not tables:
        original(saver, *args, **kwargs)
        return
    as_listed = copy.copy(saver)
    as_listed._object_restore_saver = None
    if isinstance(saver._var_list, dict):
        saver._var_list = {**saver._var_list, **{table.name: table for table in tables}}
    else:
        saver._var_list = [*saver._var_list, *tables]
    original(saver, *args, **kwargs)
    original(as_listed, *args, **kwargs)
    saver.restore = functools.partial(_restore, saver.restore, as_listed.restore, tables)


def _left_out(saver: Any) -> list[BaseVariable]:
    """The tables, if the Saver lists all global variables under their own names, and no table."""
    listed = saver._var_list
    if not listed or saver._is_built or saver.saver_def or tf.executing_eagerly_outside_functions():
        return []
    tables = [table for table in registry.tables() if table.checkpoint]
    if not tables or saver._write_version != tf.train.SaverDef.V2:
        return []
    everything = tf.global_variables()
    if isinstance(listed, dict):
        if any(listed.get(variable.op.name) is not variable for variable in everything):
            return []
        listed = listed.values()
    ids = set(map(id, tf.nest.flatten(list(listed))))
    if any(id(table) in ids or id(table._table.saveable) in ids for table in tables):
        return []
    return tables if everything and ids >= set(map(id, everything)) else []


def _restore(
    restore: Callable[..., None],
    restore_as_listed: Callable[..., None],
    tables: list[BaseVariable],
    sess: tf.Session,
    save_path: Any,
) -> None:
    """The list also fits a checkpoint of variables alone, such as one of TFRA's with this list."""
    prefix = save_path and tf.compat.as_str(tf.compat.path_to_str(save_path))
    if prefix and tf.io.gfile.exists(f"{prefix}.index"):
        names = [table.name for table in tables]
        if not any(holds(prefix, name) for name in names):
            tf.logging.warning("tfra_compat: %s has none of the tables %s", prefix, names)
            restore = restore_as_listed
    restore(sess, save_path)
