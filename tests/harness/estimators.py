"""Stock against swapped, for an Estimator."""

import itertools
import shutil
import tempfile
from pathlib import Path

import tensorflow.compat.v1 as tf

from harness import checks
from harness.batches import BATCH_SIZE, Batch
from harness.graphs import fresh_graph, without_graph_rewrites

_STEPS = 2


def assert_estimator_matches_stock(
    make_estimator, inputs, *, dynamic=(), static=None, ref_variables=False, **options
):
    """Goes on from a stock `model_dir` with and without the swap, then evaluates and predicts.

    The swapped side trains twice, so it resumes from a static and from a dynamic checkpoint.

    Args:
      make_estimator: Takes the arguments of a RunConfig as keywords.
      inputs: Takes a `Batch`, and returns features and labels.
      dynamic: The names of the tables that must be swapped.
      static: For each table that must not be, a regex or several that its reason matches.
      ref_variables: Make ref variables by default, as TensorFlow 1.x does.
      **options: For `install`. `keep_buckets` defaults to True.
    """
    with tempfile.TemporaryDirectory() as folder:
        stock_dir, swapped_dir = Path(folder, "stock"), Path(folder, "swapped")
        with fresh_graph(ref_variables=ref_variables):
            stock = _Job(make_estimator, inputs, stock_dir, 0, without_graph_rewrites())
            start = stock.train(_STEPS).variables
            shutil.copytree(stock_dir, swapped_dir, ignore=shutil.ignore_patterns("events.*"))
            # The state file would lead back to the original.
            tf.train.update_checkpoint_state(str(swapped_dir), f"model.ckpt-{_STEPS}")
            expected = stock.results([stock.train(2 * _STEPS)])
        checks.assert_learned(start, expected["variables"], [*dynamic, *(static or {})])

        with fresh_graph({"keep_buckets": True, **options}, ref_variables=ref_variables):
            swapped = _Job(make_estimator, inputs, swapped_dir, first_step=_STEPS)
            runs = [swapped.train(_STEPS), swapped.train(_STEPS)]
            for run in runs:
                checks.assert_decisions(dynamic, static, graph=run.graph)
                checks.assert_ran_on_tables(run.run_metadata, dynamic)
            actual = swapped.results(runs)
    checks.assert_close(actual, expected)


class _Job:
    def __init__(self, make_estimator, inputs, model_dir, first_step, config=None):
        self._estimator = make_estimator(
            model_dir=str(model_dir),
            tf_random_seed=1,
            session_config=config,
            checkpoint_save_graph_def=False,
        )
        self._inputs = inputs
        self._steps = itertools.count(first_step)

    def train(self, steps):
        feeder, recorder = _Feeder(self._inputs, self._steps), _Recorder()
        self._estimator.train(feeder.input_fn, [feeder, recorder], steps=steps)
        return recorder

    def results(self, runs):
        feeder = _Feeder(self._inputs, self._steps)
        metrics = self._estimator.evaluate(feeder.input_fn, steps=1, hooks=[feeder])
        predictions = self._estimator.predict(feeder.input_fn, hooks=[feeder])
        first_batch = list(itertools.islice(predictions, BATCH_SIZE))
        predictions.close()
        return {
            "losses": [loss for run in runs for loss in run.losses],
            "variables": runs[-1].variables,
            "summary tags": runs[-1].summary_tags,
            "metrics": metrics,
            "predictions": first_batch,
        }


class _Feeder(tf.train.SessionRunHook):
    def __init__(self, inputs, steps):
        self._inputs = inputs
        self._steps = steps

    def input_fn(self, params):
        self._batch = Batch()
        return self._inputs(self._batch)

    def before_run(self, run_context):
        return tf.train.SessionRunArgs([], self._batch.feeds(next(self._steps)))


class _Recorder(tf.train.SessionRunHook):
    def begin(self):
        self.graph = tf.get_default_graph()
        self.losses = []
        self._fetches = {
            "losses": tf.get_collection(tf.GraphKeys.LOSSES),
            "summaries": tf.get_collection(tf.GraphKeys.SUMMARIES),
        }

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(self._fetches, options=checks.tracing()["options"])

    def after_run(self, run_context, run_values):
        self.losses.append(run_values.results["losses"])
        summaries = map(tf.Summary.FromString, run_values.results["summaries"])
        self.summary_tags = sorted(value.tag for each in summaries for value in each.value)
        self.run_metadata = run_values.run_metadata

    def end(self, session):
        self.variables = session.run({each.op.name: each for each in tf.global_variables()})
