"""Starts tables from the rows of another model's checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding import registry
from tfra_compat.dynamic_embedding.first_rows import FirstRows, prefix_of
from tfra_compat.dynamic_embedding.variable import Variable


def warm_start(
    ckpt_to_initialize_from: Any,
    vars_to_warm_start: Any = ".*",
    var_name_to_prev_var_name: Mapping[str, str] | None = None,
) -> Any:
    """The op that replaces the rows of tables with those in a checkpoint. Slots are not loaded.

    Args:
      ckpt_to_initialize_from: A checkpoint of this package or of TFRA, or a folder of them.
      vars_to_warm_start: A regex that matches the start of tables' names, or a list of regexes and
        tables. Each must select a table, and each selected table must be in the checkpoint.
      var_name_to_prev_var_name: The names in the checkpoint, where they differ.
    """
    prefix = prefix_of(ckpt_to_initialize_from)
    sources = _sources(vars_to_warm_start, var_name_to_prev_var_name or {})
    return tf.group([table._load_rows(prefix, name, {}) for table, name in sources.items()])


class WarmStartHook(tf.train.SessionRunHook):
    """Warm-starts those tables that are empty, so it never undoes training. See `warm_start`."""

    def __init__(
        self,
        ckpt_to_initialize_from: Any,
        vars_to_warm_start: Any,
        var_name_to_prev_var_name: Mapping[str, str] | None = None,
    ) -> None:
        self._checkpoint = ckpt_to_initialize_from
        self._selection = vars_to_warm_start
        self._renamed = var_name_to_prev_var_name or {}

    def begin(self) -> None:
        prefix, sources = prefix_of(self._checkpoint), _sources(self._selection, self._renamed)
        first_rows = FirstRows.of_graph()
        self._load = tf.group(
            [first_rows.set(table, prefix, sources[table], {}) for table in sources]
        )
        if tf.global_variables():
            first_rows.attach()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        # No initializer has run if the session was restored.
        session.run(self._load)


def _sources(selection: Any, renamed: Mapping[str, str]) -> dict[Variable, str]:
    """The selected tables, each with its name in the checkpoint."""
    tables, selected = registry.tables(), []
    for wanted in selection if isinstance(selection, (list, tuple)) else [selection]:
        if isinstance(wanted, Variable):
            selected.append(wanted)
        elif wanted is None or isinstance(wanted, str):
            matches = [table for table in tables if re.match(wanted or "", table.name)]
            if not matches:
                names = [table.name for table in tables]
                raise ValueError(f"vars_to_warm_start: {wanted!r} matches no table of {names}")
            selected += matches
        else:
            raise TypeError(f"vars_to_warm_start takes regexes and tables, not {wanted!r}")
    if not selected:
        raise ValueError("vars_to_warm_start is empty")
    if unused := sorted(set(renamed) - {table.name for table in selected}):
        raise ValueError(f"var_name_to_prev_var_name: no selected table is named {unused}")
    return {table: renamed.get(table.name) or table.name for table in selected}
