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

from tfra_compat import TableOptions, storage_location
from tfra_compat.cli import redis_summary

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

    def start(name, checkpoint=None, parts=None, **settings):
        job = Job(url(**settings), parts).initialize()
        if checkpoint:
            job.restore(checkpoint)
        (folder := tmp_path / name).mkdir(exist_ok=True)
        job.checkpoint = job.save(folder / "model")
        job.finish = lambda ids: job.train(ids).save(folder / "model")
        return job

    return start


@pytest.fixture
def live_ids(url):
    def read(parts=None):
        with Job(url(mode="read"), parts) as reader:
            return sorted(reader.contents())

    return read


def write_only_to(job, shard):
    """The start of a step, which reaches the partitions one by one."""
    with fresh_graph(job._options), job.graph.as_default():
        job.session.run(tf.scatter_add(list(job.variable)[shard], [0], tf.zeros([1, 4])).op)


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
    """Also the partitions that it has not written to."""
    running = day("1", parts=3)
    experiment = day("experiment", running.finish([1]), 3)
    running.train([2])
    for shard in range(3):
        with refused("another job has written .* since this one started"):
            write_only_to(experiment, shard)
    running.train([3, 4, 5])
    assert live_ids(3) == [1, 2, 3, 4, 5]


def test_a_day_that_started_too_early_does_not_resume_on_its_outdated_rows(day, live_ids, tmp_path):
    first = day("1")
    early = day("2", first.finish([1])).checkpoint
    last = first.finish([2])
    for name in "23":
        with refused("another job has written .* into an empty folder"):
            day(name, early).train([9])
    shutil.rmtree(tmp_path / "2")
    day("2", last).train([3])
    assert live_ids() == [1, 2, 3]


@pytest.mark.parametrize(("shard", "resumes"), [(0, True), (1, True), (1, False)])
def test_a_day_that_died_between_its_partitions(day, live_ids, shard, resumes):
    first = day("1", parts=2).finish([1])
    write_only_to(died := day("2", first, 2), shard)
    successor = day("2", died.checkpoint, 2) if resumes else day("3", first, 2)
    assert successor.train([2, 3]) and live_ids(2) == [1, 2, 3]


def test_a_partition_that_a_dead_day_added_does_not_stop_the_next(day, url, live_ids):
    first = day("1").finish([1, 2])
    day("2", first, 2)
    [table] = redis_summary.summarize(storage_location.parse(url()))
    assert (table.shards, table.rows) == (1, 2)
    day("3", first, 2).train([3])
    assert live_ids(2) == [1, 2, 3]


def test_a_remapped_table_replaces_the_live_one_only_on_request(day, url, live_ids, tmp_path):
    yesterday = day("1")
    first, rows = yesterday.finish([1]), yesterday.find(range(30))
    for name, words in {"old": range(30), "new": range(29, -1, -1)}.items():
        (tmp_path / name).write_text("".join(f"{word}\n" for word in words))
    info = tf.train.VocabInfo(str(tmp_path / "new"), 30, 0, str(tmp_path / "old"))
    (tmp_path / "2").mkdir()

    def train(storage):
        with fresh_graph({"tables": {"": TableOptions(storage=storage)}}), tf.Session() as session:
            step = minimize(
                loss_of(tf.nn.embedding_lookup(make_table(shape=(30, 4), parts=None), [0]))
            )
            tf.train.warm_start(first, var_name_to_vocab_info={"table": info})
            assert_decisions(["table"])
            session.run(tf.global_variables_initializer())
            tf.train.Saver().save(session, str(tmp_path / "2/model"))
            session.run(step)

    with refused("mode=replace .* a warm start that remaps the table"):
        train(url())
    assert_array_equal(yesterday.find(range(30)), rows)
    train(url(mode="replace"))
    with Job(url(mode="read"), None) as reader:
        assert_array_equal(reader.find(range(1, 30)), rows[-2::-1])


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
