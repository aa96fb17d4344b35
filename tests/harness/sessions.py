"""Stock against swapped, for a model that is run in a plain Session."""

import tempfile

import tensorflow.compat.v1 as tf

from harness import checks
from harness.batches import Batch
from harness.graphs import fresh_graph, without_graph_rewrites

# Steps before the static checkpoint, so that its slots are no longer constant.
_WARM_UP = 2
_NO_TABLES = {"exclude": ".*"}


class InTurn:
    """Fetches that a step runs one after another, since together they would race."""

    def __init__(self, *fetches):
        self.fetches = fetches


def assert_matches_stock(
    model,
    *,
    dynamic=(),
    static=None,
    steps=4,
    learns=True,
    ref_variables=False,
    control_flow_v2=True,
    config=None,
    crashes_on_stock=False,
    **options,
):
    """Runs `model` from one static checkpoint on the same batches, stock and swapped.

    Each side saves halfway, goes on to the end, and then repeats the second half in a new Session.
    The fetches of every step and the last values of all variables, slots included, must agree.

    Args:
      model: Takes a `Batch`, builds the graph, and returns the fetches of a step or an `InTurn`.
      dynamic: The names of the tables that must be swapped.
      static: For each table that must not be, a regex or several that its reason matches.
      steps: How many steps to compare.
      learns: False for a model that writes to none of its tables.
      ref_variables: Make ref variables by default, as TensorFlow 1.x does.
      control_flow_v2: False builds Switch and Enter in place of If and While.
      config: The ConfigProto of both sides.
      crashes_on_stock: For tf-slim calls that need the patches. The oracle is then a run under
        `install` with every variable excluded.
      **options: For `install`. `keep_buckets` defaults to True.

    Returns:
      The types of the ops that the swapped side ran in a step.
    """
    behaviour = {"ref_variables": ref_variables, "control_flow_v2": control_flow_v2}
    with tempfile.TemporaryDirectory() as folder:
        with fresh_graph(_NO_TABLES if crashes_on_stock else None, **behaviour):
            stock = _Program(model, config or without_graph_rewrites())
            start = stock.warm_up(f"{folder}/start")
            expected = stock.run(f"{folder}/start", f"{folder}/stock", steps)
        if learns:
            checks.assert_learned(start, expected["variables"], [*dynamic, *(static or {})])

        with fresh_graph({"keep_buckets": True, **options}, **behaviour):
            swapped = _Program(model, config)
            checks.assert_decisions(dynamic, static)
            actual = swapped.run(f"{folder}/start", f"{folder}/swapped", steps)
            checks.assert_ran_on_tables(swapped.run_metadata, dynamic)
    checks.assert_close(actual, expected, checks.rounding_of(start.values()))
    return {node.op for graph in swapped.run_metadata.partition_graphs for node in graph.node}


def assert_script_matches_stock(script, *, dynamic=(), static=None, **options):
    """The same comparison for a program that opens and drives its own Session.

    `script()` starts from fixed values, and returns its Session, still open, and its results.
    """

    def run():
        session, results = script()
        trace = checks.tracing()
        with session:
            variables = {variable.op.name: variable for variable in tf.global_variables()}
            return [results, session.run(variables, **trace)], trace["run_metadata"]

    with fresh_graph():
        expected, _ = run()
    with fresh_graph({"keep_buckets": True, **options}):
        actual, run_metadata = run()
        checks.assert_decisions(dynamic, static)
        checks.assert_ran_on_tables(run_metadata, dynamic)
    checks.assert_close(actual, expected)


class _Program:
    def __init__(self, model, config):
        self._config = config
        self._batch = Batch()
        fetches = model(self._batch)
        self._turns = fetches.fetches if isinstance(fetches, InTurn) else [fetches]
        self._variables = {variable.op.name: variable for variable in tf.global_variables()}
        self._local_setup = [*tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)]
        self._local_setup += [variable.initializer for variable in tf.local_variables()]
        self._saver = tf.train.Saver()
        self.run_metadata = tf.RunMetadata()

    def warm_up(self, checkpoint):
        with tf.Session(config=self._config) as session:
            session.run([tf.global_variables_initializer(), self._local_setup])
            self._steps(session, range(_WARM_UP))
            self._save(session, checkpoint)
            return session.run(self._variables)

    def run(self, start, halfway, steps):
        numbers = range(_WARM_UP, _WARM_UP + steps)
        first_half, second_half = numbers[: steps // 2], numbers[steps // 2 :]
        results = {}
        with self._restored(start, self._config) as session:
            results["steps"] = self._steps(session, first_half)
            self._save(session, halfway)
            results["steps"] += self._steps(session, second_half)
            results["variables"] = session.run(self._variables)
        # Grappler has seen these ops in the first Session, so this one runs them as they are.
        with self._restored(halfway, self._config or without_graph_rewrites()) as session:
            results["resumed steps"] = self._steps(session, second_half)
            results["resumed variables"] = session.run(self._variables)
        return results

    def _restored(self, checkpoint, config):
        session = tf.Session(config=config)
        self._saver.restore(session, checkpoint)
        session.run(self._local_setup)
        return session

    def _save(self, session, checkpoint):
        self._saver.save(session, checkpoint, write_meta_graph=False, write_state=False)

    def _steps(self, session, numbers):
        return [[self._turn(session, fetches, step) for fetches in self._turns] for step in numbers]

    def _turn(self, session, fetches, step):
        trace = checks.tracing() if step == _WARM_UP else {}
        values = session.run(fetches, self._batch.feeds(step), **trace)
        if trace:
            self.run_metadata.MergeFrom(trace["run_metadata"])
        return values
