"""Each day's job starts from yesterday's checkpoint, saves to a new folder, and keeps the table."""

import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_decisions, fresh_graph, loss_of, make_table, minimize
from harness.exports import nodes_of
from harness.graphs import without_graph_rewrites
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal

from tfra_compat import TableOptions

IDS = [*range(12), 10**12]


def refused(message):
    return pytest.raises(tf.errors.FailedPreconditionError, match=message)


class Day:
    """An Estimator. `borrow` is called in its `model_fn`."""

    def __init__(self, folder, warm_start=None, parts=2, borrow=lambda: None):
        def model_fn(features, mode):
            rows = tf.nn.embedding_lookup(make_table(parts=parts), features["ids"])
            loss = loss_of(rows * tf.get_variable("scale", initializer=1.0))
            borrow()
            step = minimize(loss) if mode == tf.estimator.ModeKeys.TRAIN else None
            assert_decisions(["table"])
            return tf.estimator.EstimatorSpec(mode, {"rows": rows}, loss, step)

        config = tf.estimator.RunConfig(
            str(folder),
            tf_random_seed=1,
            session_config=without_graph_rewrites(),
            checkpoint_save_graph_def=False,
        )
        self.estimator = tf.estimator.Estimator(model_fn, config=config, warm_start_from=warm_start)
        self.folder = str(folder)

    def train(self, ids, hooks=()):
        self.estimator.train(lambda: {"ids": tf.constant(ids, tf.int64)}, hooks, steps=2)
        return self

    def rows(self):
        batches = self.estimator.predict(
            lambda: tf.data.Dataset.from_tensors({"ids": IDS}), yield_single_examples=False
        )
        return np.concatenate([batch["rows"] for batch in batches])

    def export(self):
        def receiver():
            inputs = {"ids": tf.placeholder(tf.int64, [None])}
            return tf.estimator.export.ServingInputReceiver(inputs, inputs)

        return self.estimator.export_saved_model(f"{self.folder}/export", receiver)


class Crash(tf.train.SessionRunHook):
    """After the save with which training starts, and before the first step."""

    def before_run(self, run_context):
        raise InterruptedError


def week(folder, after_each=lambda day: None):
    """Returns the rows of each day."""
    rows = []

    def done(day):
        rows.append(day.rows())
        after_each(day)
        return day

    first = done(Day(folder / "1").train([1, 2]))
    second = Day(folder / "2", first.folder)
    with pytest.raises(InterruptedError):
        second.train([2, 3], [Crash()])
    done(second.train([2, 3]).train([3, 10**12]))
    with_slots = tf.estimator.WarmStartSettings(second.estimator.latest_checkpoint(), ["table.*"])
    third = done(Day(folder / "3", with_slots, parts=3).train([2, 4]))

    def borrow():
        tf.train.init_from_checkpoint(third.folder, {"table": "table"})

    done(Day(folder / "4", parts=None, borrow=borrow).train([4, 5]))
    return rows


def test_estimators_learn_what_they_do_in_memory(url, tmp_path):
    with fresh_graph({}):
        expected = week(tmp_path / "memory")
    days, exports, served = [], [], []
    server = tf.Session(graph=tf.Graph())

    def serve(day):
        days.append(day)
        # Yesterday's exporter may still be running.
        exports.extend(each.export() for each in days[-2:] if len(days) <= 2)
        if not served:
            model = tf.saved_model.loader.load(server, ["serve"], exports[0])
            serve.signature = model.signature_def["serving_default"]
        inputs, outputs = serve.signature.inputs, serve.signature.outputs
        served.append(server.run(outputs["rows"].name, {inputs["ids"].name: IDS}))

    with fresh_graph({"tables": {"": TableOptions(storage=url())}}):
        assert_array_equal(week(tmp_path / "redis", serve), expected)
        assert_array_equal(days[0].rows(), expected[0])
    assert_array_equal(served, expected)
    assert all((np.diff(expected, axis=0) != 0).any(axis=(1, 2)))
    assert all("TfraCompatRedisFind" in {op.op for op in nodes_of(each)} for each in exports)


@pytest.fixture
def day(url, tmp_path):
    """Starts a job as Estimator does, which saves before it trains."""

    def start(name, checkpoint=None, **settings):
        job = Job(url(**settings), None).initialize()
        if checkpoint:
            job.restore(checkpoint)
        (folder := tmp_path / name).mkdir(exist_ok=True)
        job.checkpoint = job.save(folder / "model")
        job.finish = lambda ids: job.train(ids).save(folder / "model")
        return job

    return start


@pytest.fixture
def live_ids(url):
    with Job(url(mode="read"), None) as reader:
        yield lambda: sorted(reader.contents())


def test_an_earlier_day_cannot_roll_the_table_back(day, url, live_ids, tmp_path):
    first = day("1").finish([1])
    with Job(url(), None) as evaluator:
        rows = evaluator.restore(first).contents()
        second = day("2", first).finish([2])
        assert evaluator.contents() == rows
        evaluator.export(tmp_path / "export")
    day("3", second).finish([3])
    for name, checkpoint in [("1", first), ("2", first), ("2", second), ("4", second)]:
        with refused("has passed from .* to a later job.* mode=replace to roll"):
            day(name, checkpoint).train([9])
    assert live_ids() == [1, 2, 3]
    again = day("5", first, mode="replace").finish([5])
    day("6", again).finish([6])
    assert live_ids() == [1, 5, 6]


def test_a_day_runs_again_from_its_start(day, live_ids, tmp_path):
    first = day("1").finish([1])
    day("2", first).finish([666])
    shutil.rmtree(tmp_path / "2")
    day("3", day("2", first).finish([2])).finish([3])
    assert live_ids() == [1, 2, 3]


def test_days_without_data_are_passed_over(day, live_ids):
    checkpoint = day("1").finish([1])
    for name in "23":
        checkpoint = day(name, checkpoint).checkpoint
    day("4", checkpoint).finish([4])
    assert live_ids() == [1, 4]


def test_of_two_jobs_that_start_from_one_day_the_first_to_write_gets_the_table(day, live_ids):
    first = day("1").finish([1])
    winner, loser = day("a", first), day("b", first)
    winner.train([2])
    for job in (loser, day("b", loser.checkpoint)):
        with refused("to a later job"):
            job.train([9])
    winner.train([3])
    assert live_ids() == [1, 2, 3]


def test_a_job_that_is_still_training_keeps_its_table(day, live_ids):
    running = day("1")
    experiment = day("experiment", running.finish([1]))
    running.train([2])
    with refused("another job has written .* since this one started"):
        experiment.train([9])
    running.train([3])
    assert live_ids() == [1, 2, 3]


def test_another_model_inherits_nothing(day, url, live_ids, tmp_path):
    with Job("memory", None) as other:
        pretrained = other.initialize().train([7]).save(tmp_path / "model")
    with Job(url(), None) as first:
        first.restore(pretrained)
        second = day("b", pretrained)
        (tmp_path / "a").mkdir()
        first.save(tmp_path / "a/model")
        for job in (second, day("b", second.checkpoint), day("c", pretrained)):
            with refused("already has the table"):
                job.train([9])
        first.train([1])
    assert live_ids() == [1, 7]
