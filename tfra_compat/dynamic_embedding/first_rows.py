"""Loads tables from other models' checkpoints when a v1 graph's variables are initialised."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint
from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.dynamic_embedding.trainable import TrainableWrapper

_KEY = ("tfra_compat", "first rows")


def prefix_of(checkpoint: Any) -> str:
    path = os.fspath(checkpoint)
    return (tf.train.latest_checkpoint(path) if tf.io.gfile.isdir(path) else None) or path


def holds(prefix: str, name: str) -> bool:
    """Whether a checkpoint of ours or of TFRA, or a folder of raw files, has that table or slot."""
    saved = Checkpoint(prefix)
    return name in saved.table_names or saved.has_from_tfra(name)


class FirstRows:
    """A table has no initializer op, so its load goes with the initializer of one variable.

    Only the chief runs that, and workers wait for it: none trains on half a table. A session that
    is restored does not run it. Only empty tables are loaded, so running it again undoes nothing.
    """

    def __init__(self) -> None:
        self._loads: dict[BaseVariable, Any] = {}
        self._all_loads: tf.Operation | None = None
        self._assignments: dict[tf.Operation, tf.Operation] = {}

    @classmethod
    def of_graph(cls) -> FirstRows:
        kept = tf.get_collection_ref(_KEY)
        if not kept:
            kept.append(cls())
        return kept[0]

    def set(self, table: BaseVariable, prefix: str, name: str, slots: Mapping[str, str]) -> Any:
        """Returns the load. As with variables, the last one that is set counts."""
        self._loads[table] = tf.cond(
            tf.equal(table.size(), 0), lambda: table._load_rows(prefix, name, slots), tf.no_op
        )
        return self._loads[table]

    def attach(self) -> None:
        """Call it after `set`, and after anything that replaces the initializers of variables."""
        if not self._loads:
            return
        if self._all_loads is not None:
            self._all_loads._remove_all_control_inputs()
        self._all_loads = tf.group([*self._loads.values(), tf.no_op()], name="load_tables")
        variable = _carrier()
        assignment = self._assignments.get(variable.initializer, variable.initializer)
        assignment._add_control_input(self._all_loads)
        # A Session that has already run does not see a new edge, but it does see a new op.
        variable._initializer_op = tf.group(assignment, self._all_loads)
        self._assignments[variable.initializer] = assignment


def _carrier() -> Any:
    if not tf.global_variables():
        return tf.Variable(0, trainable=False, name="tables_are_loaded")
    # Workers do not wait for a wrapper, and a variable of a higher rank may be swapped.
    return min(
        tf.global_variables(),
        key=lambda each: (isinstance(each, TrainableWrapper), each.shape.rank != 0),
    )
