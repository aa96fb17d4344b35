"""Writes exports, and has a process without this package serve them."""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.util._pywrap_checkpoint_reader import CheckpointReader

from harness import checks
from harness.batches import Batch
from harness.graphs import fresh_graph, initialized_session, without_graph_rewrites
from tfra_compat.serving import ordinary


class ServingError(Exception):
    pass


class Consumer:
    """`consumer.v1_loader(...)` calls that function of consumer.py, in its own process."""

    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-I", str(Path(__file__).with_name("consumer.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2"},
        )

    def close(self):
        self._process.communicate()

    def __getattr__(self, name):
        def call(folder, *args, **kwargs):
            pickle.dump((name, (os.fsdecode(folder), *args), kwargs), self._process.stdin)
            self._process.stdin.flush()
            error, answer = pickle.load(self._process.stdout)
            if error:
                raise ServingError(error)
            return answer

        return call


def read_export(folder):
    data = Path(os.fsdecode(folder), "saved_model.pb").read_bytes()
    return saved_model_pb2.SavedModel.FromString(data)


def nodes_of(folder):
    """Of every meta graph, with those of its functions."""
    for meta in read_export(folder).meta_graphs:
        yield from meta.graph_def.node
        for function in meta.graph_def.library.function:
            yield from function.node_def


def lookups_of(folder):
    """The names and ops of all that the signatures run."""
    [meta] = read_export(folder).meta_graphs
    outputs = (info.name for each in meta.signature_def.values() for info in each.outputs.values())
    graph = tf.graph_util.extract_sub_graph(meta.graph_def, [e.partition(":")[0] for e in outputs])
    return {node.name: node.op for node in graph.node}


def variables_of(folder):
    """The shape of each tensor in an export's checkpoint, as stock TensorFlow lists them."""
    return CheckpointReader(os.fsencode(prefix_of(folder))).get_variable_to_shape_map()


def prefix_of(folder):
    return f"{os.fsdecode(folder)}/variables/variables"


def simple_save(session, folder, inputs, outputs):
    """A graph can be saved more than once."""
    tf.get_default_graph().clear_collection(tf.saved_model.MAIN_OP_KEY)
    tf.saved_model.simple_save(session, str(folder), inputs, outputs, tf.tables_initializer())


@contextlib.contextmanager
def as_arrays():
    """Has small tables exported as large ones are, and not as ordinary variables."""
    with mock.patch.object(ordinary, "is_complete", lambda table: False):
        yield


def answers_of(session, inputs, outputs, requests):
    feeds = ({inputs[key]: value for key, value in each.items()} for each in requests)
    return [session.run(outputs, each) for each in feeds]


def assert_identical(actual, expected):
    checks.assert_close(actual, expected)
    np.testing.assert_equal(actual, expected)


def assert_export_matches_stock(model, folder, routes, *, dynamic=("table",), **behaviour):
    """Trains from one static checkpoint, stock and swapped, and serves the swapped side's export.

    That is written twice: as it comes, and with its tables as arrays.

    Args:
      model: Takes a `Batch`, and returns the output to serve and the fetches of a training step.
      folder: An empty folder. The exports go to `export` and `arrays` in it.
      routes: The functions of a `Consumer` that must all give stock's answers.
      dynamic: The names of the tables that must be swapped.
      **behaviour: For `fresh_graph`.
    """
    for install in (None, {"keep_buckets": True}):
        with fresh_graph(install, **behaviour):
            batch = Batch()
            output, step = model(batch)
            inputs = {f"x{number}": each for number, each in enumerate(batch.feeds(0))}
            requests = [
                dict(zip(inputs, map(_plain, batch.feeds(number).values()))) for number in range(4)
            ]
            saver = tf.train.Saver()
            with initialized_session(
                config=None if install else without_graph_rewrites()
            ) as session:
                if install is None:
                    saver.save(session, f"{folder}/start", write_meta_graph=False)
                saver.restore(session, f"{folder}/start")
                session.run(step, batch.feeds(0))
                if install is None:
                    expected = answers_of(session, inputs, {"y": output}, requests)
                else:
                    checks.assert_decisions(dynamic)
                    simple_save(session, folder / "export", inputs, {"y": output})
                    with as_arrays():
                        simple_save(session, folder / "arrays", inputs, {"y": output})
    # A table that is read whole is a variable in both.
    forms = ["export", "arrays"][: 1 + (variables_of(folder / "arrays").keys().isdisjoint(dynamic))]
    assert variables_of(folder / "export").keys() >= set(dynamic)
    for route, form in itertools.product(routes, forms):
        checks.assert_close(route(folder / form, requests), expected)


def _plain(value):
    return tuple(value) if isinstance(value, tuple) else value
