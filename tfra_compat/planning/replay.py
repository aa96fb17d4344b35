"""A copy of the recorded graph in a Session of its own, with its random ops pinned."""

from __future__ import annotations

import time
import zlib
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.planning import runs
from tfra_compat.planning.recording import Feeds, Recording, first_line
from tfra_compat.planning.runs import Step


class ReplayError(Exception):
    def __init__(self, side: Replay, cause: Exception) -> None:
        super().__init__(first_line(cause))
        self.side = side


def pinned_graph(recording: Recording) -> tf.MetaGraphDef:
    """Two Sessions on it draw the same numbers, if they run each random op equally often."""
    meta = tf.MetaGraphDef(graph_def=recording.graph.as_graph_def(add_shapes=True))
    listed = meta.collection_def[tf.GraphKeys.GLOBAL_VARIABLES].bytes_list.value
    listed.extend(each.to_proto().SerializeToString() for each in recording.variables)
    in_functions = (node for each in meta.graph_def.library.function for node in each.node_def)
    has_nested_draws = any(step.draws is None for step in recording.steps)
    for node in (*meta.graph_def.node, *in_functions):
        if runs.is_random(node.op):
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())
        # Rounds of a loop that run at once would draw in any order.
        if has_nested_draws and "parallel_iterations" in node.attr:
            node.attr["parallel_iterations"].i = 1
    return meta


class Replay:
    """It is swapped if the swap is installed when it is made."""

    def __init__(self, meta: tf.MetaGraphDef, recording: Recording) -> None:
        with tf.Graph().as_default() as self.graph:
            self._saver = tf.train.import_meta_graph(meta)
            self.variables = {each.op.name: each for each in tf.global_variables()}
        self._session = tf.Session(graph=self.graph, config=recording.config)
        self.seconds: list[float] = []
        for name, feeds in recording.set_up.items():
            if self.graph.get_operation_by_name(name).type != "MakeIterator":
                self.run(name, feeds)

    def run(self, fetches: Any, feeds: Feeds | None = None) -> Any:
        try:
            return self._session.run(fetches, feeds)
        except (tf.errors.OpError, ValueError) as error:
            raise ReplayError(self, error) from None

    def train(self, step: Step, feeds: Feeds) -> None:
        start = time.perf_counter()
        self.run(step.updates, feeds)
        self.seconds.append(time.perf_counter() - start)

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self.run(self.variables[name]))

    def write(self, name: str, value: Any) -> None:
        initializer = self.variables[name].initializer
        self.run(initializer, {initializer.inputs[1]: value})

    def save(self, prefix: str) -> None:
        self._saver.save(self._session, prefix, write_meta_graph=False, write_state=False)

    def restore(self, prefix: str) -> None:
        saver = self._saver.saver_def
        self.run(saver.restore_op_name, {saver.filename_tensor_name: prefix})

    def close(self) -> None:
        self._session.close()
