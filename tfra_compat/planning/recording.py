"""A model's state before its first training step, and the batches of the steps that followed.

Both are on disk, so that the program has as much memory as it would in a real run.
"""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.planning import room
from tfra_compat.planning.runs import Step

Feeds = Mapping[str, Any]


class Recording:
    """Of the first graph that the program trains.

    Attributes:
      set_up: The ops that filled its vocabularies and started its iterators, with their feeds.
      variables: Those that had a value.
      why_no_start: Why their values were not recorded, if they were not.
    """

    def __init__(
        self, graph: tf.Graph, config: tf.ConfigProto, set_up: Mapping[str, Feeds], folder: str
    ) -> None:
        self.graph, self.config, self.set_up = graph, config, dict(set_up)
        self.folder = tempfile.mkdtemp(dir=folder)
        self.variables: list[tf.Variable] = []
        self.why_no_start = ""
        self.steps: list[Step] = []

    def record_start(self, read: Callable[[tf.Tensor], Any]) -> None:
        keys = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
        listed = (each for key in keys for each in self.graph.get_collection(key))
        # A distribution strategy's variable has a copy for each replica.
        copies = (copy for each in listed for copy in getattr(each, "_values", [each]))
        variables = list({each.name: each for each in copies}.values())
        self.why_no_start = _why_no_room(list(map(size_of, variables)), self.folder)
        for variable in () if self.why_no_start else variables:
            try:
                value = read(self.graph.as_graph_element(variable))
            except tf.errors.FailedPreconditionError:
                continue
            except (tf.errors.OpError, ValueError) as error:
                cause = first_line(error)
                self.why_no_start = f"stock TensorFlow cannot start from this model: {cause}"
                return
            self._write("start", value)
            self.variables.append(variable)

    def covers(self, step: Step, feeds: Feeds) -> bool:
        """Whether the step is one of this model. An Estimator builds its graph anew each time."""
        names = [] if step in self.steps else [*step.executed, *feeds]
        try:
            for name in names:
                self.graph.as_graph_element(name)
        except KeyError:
            return False
        return True

    def add(self, step: Step, feeds: Feeds) -> None:
        self._write("batches", feeds)
        self.steps.append(step)

    def start_values(self) -> Iterator[Any]:
        return self._read("start", self.variables)

    def batches(self) -> Iterator[tuple[Step, Feeds]]:
        return zip(self.steps, self._read("batches", self.steps))

    def _write(self, name: str, value: Any) -> None:
        with open(os.path.join(self.folder, name), "ab") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def _read(self, name: str, items: Sequence[object]) -> Iterator[Any]:
        with open(os.path.join(self.folder, name), "rb") as file:
            for _ in items:
                yield pickle.load(file)


def size_of(variable: tf.Variable) -> int:
    return int((variable.shape.num_elements() or 0) * variable.dtype.base_dtype.size)


def first_line(error: Exception) -> str:
    """The cause, without TensorFlow's account of where the op was made."""
    while isinstance(error.__context__, tf.errors.OpError) and isinstance(error, tf.errors.OpError):
        error = error.__context__
    return str(getattr(error, "message", error)).strip().partition("\n")[0].rstrip(".")


def _why_no_room(sizes: list[int], folder: str) -> str:
    """The proof holds the model twice, and a few copies of one variable. It stores it thrice."""
    total = sum(sizes)
    for what, needed, free in (
        ("memory", 2 * total + 4 * max(sizes, default=0), room.free_memory()),
        ("the temporary folder", 3 * total, shutil.disk_usage(folder).free),
    ):
        if needed > free:
            return (
                f"the static model does not fit in {what}: comparing takes {room.shown(needed)}, "
                f"and {room.shown(free)} is free"
            )
    return ""
