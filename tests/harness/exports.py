"""Writes exports, and has a process without this package serve them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.util._pywrap_checkpoint_reader import CheckpointReader

from harness import checks
from harness.batches import Batch
from harness.graphs import fresh_graph, initialized_session, without_graph_rewrites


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


def variables_of(folder):
    """The shape of each tensor in an export's checkpoint, as stock TensorFlow lists them."""
    return CheckpointReader(os.fsencode(prefix_of(folder))).get_variable_to_shape_map()


def prefix_of(folder):
    return f"{os.fsdecode(folder)}/variables/variables"


def simple_save(session, folder, inputs, outputs):
    tf.saved_model.simple_save(session, str(folder), inputs, outputs, tf.tables_initializer())


def answers_of(session, inputs, outputs, requests):
    feeds = ({inputs[key]: value for key, value in each.items()} for each in requests)
    return [session.run(outputs, each) for each in feeds]


def assert_identical(actual, expected):
    checks.assert_close(actual, expected)
    np.testing.assert_equal(actual, expected)


def assert_export_matches_stock(model, folder, routes, *, dynamic=("table",), **behaviour):
    """Trains from one static checkpoint, stock and swapped, and serves the swapped side's export.

    Args:
      model: Takes a `Batch`, and returns the output to serve and the fetches of a training step.
      folder: An empty folder. The export goes to `export` in it.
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
    for route in routes:
        checks.assert_close(route(folder / "export", requests), expected)


def _plain(value):
    return tuple(value) if isinstance(value, tuple) else value
