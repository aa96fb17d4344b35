"""What a graph does on parameter servers. They serve the whole file, and the tests are clients."""

import contextlib
import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import model
from cluster.oracle import WIDE
from cluster.server_jobs import placed
from cluster.tasks import Tasks, free_cluster, server
from harness import (
    DIM,
    ROWS,
    Batch,
    assert_close,
    assert_decisions,
    assert_ran_on_tables,
    distinct_rows,
    forms,
    fresh_graph,
    initialized_session,
    table_of,
    tracing,
    train,
)

import tfra_compat
from tfra_compat import TableOptions


@pytest.fixture(scope="module")
def workers_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("worker")


@pytest.fixture(scope="module")
def running(tmp_path_factory, workers_folder):
    """Three servers with a working folder of their own, a fourth without the package, a worker."""
    cluster = free_cluster(ps=4, worker=1)
    folder = str(tmp_path_factory.mktemp("servers"))
    with Tasks() as tasks:
        servers = [
            tasks.start(server, cluster, "ps", index, folder, install={} if index < 3 else None)
            for index in range(4)
        ]
        worker = tasks.start(server, cluster, "worker", 0, str(workers_folder), install={})
        for each in servers:
            each.result()
        yield cluster, worker.result()


class Job:
    """The model, in a graph and a Session of its own."""

    def __init__(self, cluster, target, servers, optimizer):
        self.graph = tf.get_default_graph()
        with placed({**cluster, "ps": cluster["ps"][:servers]}):
            step = tf.train.get_or_create_global_step()
            self.words = tf.placeholder(tf.string, [None])
            self.table = model.make_table(servers)
            loss = model.loss_of(self.table, self.words)
            self._train = model.OPTIMIZERS[optimizer]().minimize(loss, step)
            self._state = model.state(self.table)
            self._uninitialized = tf.identity(tf.report_uninitialized_variables())
            self.initializer = tf.global_variables_initializer()
            self.savers = {each: tf.train.Saver(sharded=each) for each in (False, True)}
        self.session = tf.Session(target)

    def train(self, steps, **trace):
        for step in steps:
            self.session.run(self._train, {self.words: model.batch(step)}, **trace)
        return self.session.run(self._state)

    def is_ready(self):
        return self.session.run(self._uninitialized).size == 0

    def save(self, path, sharded=True):
        self.savers[sharded].save(self.session, str(path), write_meta_graph=False)

    def restore(self, path, sharded=True):
        self.savers[sharded].restore(self.session, str(path))


@pytest.fixture
def reset(running):
    def reset():
        tf.Session.reset(running[1])

    yield reset
    reset()


def close(session):
    # A reset has closed it on the other side.
    with contextlib.suppress(tf.errors.AbortedError):
        session.close()


@pytest.fixture
def job(running, reset):
    with contextlib.ExitStack() as stack:

        def job(install, servers=2, optimizer="adagrad", ref_variables=False):
            stack.enter_context(fresh_graph(install, ref_variables))
            made = Job(*running, servers, optimizer)
            stack.callback(close, made.session)
            return made

        yield job


@pytest.mark.parametrize(
    ("optimizer", "refs", "sharded"), [("adagrad", True, False), ("adam", False, True)]
)
def test_job_resumes_on_more_and_on_fewer_servers(job, reset, tmp_path, optimizer, refs, sharded):
    model.write_start(tmp_path, optimizer)
    stock = job(None, 2, optimizer, refs)
    stock.restore(tmp_path / "model.ckpt-0")
    expected = [stock.train(range(first, first + 3)) for first in (0, 3, 6)]

    checkpoint = tmp_path / "model.ckpt-0"
    for turn, servers in enumerate([2, 3, 1]):
        reset()
        swapped = job({}, servers, optimizer, refs)
        swapped.restore(checkpoint, sharded)
        assert_close(swapped.train(range(3 * turn, 3 * turn + 3)), expected[turn])
        assert model.decisions(swapped.graph) == WIDE
        swapped.save(checkpoint := tmp_path / f"turn-{turn}", sharded)


@pytest.mark.parametrize("refs", [False, True])
def test_a_penalty_and_a_slot_that_was_placed_on_another_server(running, reset, tmp_path, refs):
    def run(install):
        with fresh_graph(install, refs), placed({**running[0], "ps": running[0]["ps"][:2]}):
            table, words = model.make_table(), tf.placeholder(tf.string, [None])
            speed = tf.get_variable("speed", table.shape, initializer=tf.zeros_initializer())
            assert speed.device != table.device
            loss = model.loss_of(table, words) + 1e-3 * tf.nn.l2_loss(table)
            faster = 0.5 * speed + tf.gradients(loss, table)[0]
            step = tf.group(table.assign_sub(faster), speed.assign(faster))
            saver, state = tf.train.Saver(sharded=True), model.state(table)
            with tf.Session(running[1]) as session:
                if install is None:
                    session.run(tf.global_variables_initializer())
                    saver.save(session, f"{tmp_path}/start")
                saver.restore(session, f"{tmp_path}/start")
                for number in range(4):
                    session.run(step, {words: model.batch(number)})
                    saver.restore(session, saver.save(session, f"{tmp_path}/{bool(install)}"))
                found = session.run([state, loss], {words: model.WORDS})
            assert install is None or model.decisions(session.graph) == WIDE
        reset()
        return found

    expected = run(None)
    assert_close(run({"strict": True}), expected)


def test_table_ops_run_on_the_servers_and_no_whole_table_leaves_them(job, tmp_path):
    swapped = job({})
    swapped.session.run(swapped.initializer)
    step, save, restore = tracing(), tracing(), tracing()
    swapped.train([0], **step)
    saver = swapped.savers[True].saver_def
    path = {saver.filename_tensor_name: str(tmp_path / "model")}
    swapped.session.run(saver.save_tensor_name, path, **save)
    swapped.session.run(saver.restore_op_name, path, **restore)

    for trace in (step, save, restore):
        assert_ran_on_tables(trace["run_metadata"], ["table"])
        nodes = [node for graph in trace["run_metadata"].partition_graphs for node in graph.node]
        columns = {node.name for node in nodes if node.op == "TfraCompatColumn"}
        users = [node for node in nodes if columns.intersection(node.input)]
        assert {node.device for node in users} == {
            f"/job:ps/replica:0/task:{task}/device:CPU:0" for task in (0, 1)
        }
        assert not any(node.op.startswith(("_Send", "TfraCompatRead")) for node in users)


_STATIC = {"exclude": "table"}
_SIGNED = {"tables": {"table": TableOptions(negative_ids=True)}}


@pytest.mark.parametrize(
    ("chief", "worker", "theirs", "ours", "refs"),
    [
        ({}, _STATIC, "a hash table", "a static variable", False),
        ({}, _STATIC, "a hash table", "a static variable", True),
        (_STATIC, {}, "a static variable", "a hash table", True),
        ({}, {"keep_buckets": True}, "whole hashes", "ids as keys, keep_buckets=True", False),
        ({}, {"lazy_adam": True}, "lazy_adam=False", "lazy_adam=True", False),
        ({}, _SIGNED, "negative_ids=False", "negative_ids=True", True),
    ],
)
def test_worker_with_other_options_fails_and_does_no_harm(job, chief, worker, theirs, ours, refs):
    chief, worker = (job(each, 2, "sgd", refs) for each in (chief, worker))
    # It comes first, and still the chief sets the terms.
    assert not worker.is_ready()
    chief.session.run(chief.initializer)
    before = chief.train([0])

    message = rf"table 'table': .* with \({theirs}.*this task with \({ours}.*same tfra_compat"
    for attempt in (worker.is_ready, lambda: worker.train([1])):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            attempt()
    assert chief.is_ready()
    np.testing.assert_array_equal(chief.train([])["rows"], before["rows"])


def test_worker_with_other_partitions_fails(job):
    chief = job({}, 2)
    chief.session.run(chief.initializer)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\(2 partitions\).*\(3 partitions"):
        job({}, 3).is_ready()


@pytest.mark.parametrize("refs", [False, True])
def test_worker_fails_under_a_chief_without_the_package(job, refs):
    chief = job(None, ref_variables=refs)
    chief.session.run(chief.initializer)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"static variable.*tfra-compat run"):
        job({}, ref_variables=refs).is_ready()


@pytest.mark.parametrize("options", [{}, _STATIC])
def test_worker_with_the_same_options_is_ready_once_the_chief_is(job, options):
    chief, worker = job(options), job(options)
    assert not worker.is_ready()
    chief.session.run(chief.initializer)
    assert worker.is_ready()
    assert_close(worker.train([0]), chief.train([]))


def test_server_without_the_package(job):
    swapped = job({}, 4)
    for attempt in (swapped.is_ready, lambda: swapped.session.run(swapped.initializer)):
        with pytest.raises(tf.errors.NotFoundError, match="servers included, with `tfra-compat r"):
            attempt()


def test_session_on_a_server_without_the_package(running):
    with fresh_graph({}):
        model.look_up(model.make_table(), model.WORDS)
        with (
            tf.Session(f"grpc://{running[0]['ps'][3]}") as session,
            pytest.raises(tf.errors.NotFoundError, match="with `tfra-compat run`"),
        ):
            session.run(tf.global_variables_initializer())


def test_checkpoint_folder_that_the_servers_do_not_see(job, workers_folder, monkeypatch):
    monkeypatch.chdir(workers_folder)
    os.mkdir("here")
    swapped = job({})
    swapped.session.run(swapped.initializer)
    trained = swapped.train([0])
    with pytest.raises(tf.errors.OpError, match="every server sees it under the same path"):
        swapped.save("here/model", sharded=False)
    assert os.listdir("here") == []

    swapped.save(workers_folder / "model")
    with pytest.raises(tf.errors.OpError, match="every server sees it under the same path"):
        swapped.restore("model", sharded=False)
    assert_close(swapped.train([]), trained)


@pytest.mark.parametrize(
    "form",
    [forms.behind("normalised"), forms.in_map_fn, forms.in_one_branch],
    ids=lambda f: f.__name__,
)
def test_gradient_that_stock_makes_dense_reaches_the_servers_as_rows(form, running, reset):
    cluster, target = running

    def run(install):
        reset()
        with fresh_graph(install), placed({**cluster, "ps": cluster["ps"][:2]}):
            batch, table = Batch(), table_of(distinct_rows(ROWS, DIM), parts=2)
            rows = form(table, batch.ids(shape=[forms.LENGTH]), batch)
            step = train(rows, optimizer=tf.train.MomentumOptimizer(0.1, 0.9))
            if install is not None:
                assert_decisions(dynamic=["table"])
            with initialized_session(target) as session:
                steps = [session.run(step, batch.feeds(number)) for number in range(6)]
                return steps, session.run(list(table))

    assert_close(run({}), run(None))


def test_table_view_reaches_every_server(job):
    swapped = job({})
    size = tfra_compat.table(swapped.table).size()
    swapped.session.run(swapped.initializer)
    swapped.train(range(4))
    assert swapped.session.run(size) == len({word for s in range(4) for word in model.batch(s)})


def test_export_from_the_servers_runs_alone_on_stock(job, tmp_path):
    swapped = job({})
    swapped.session.run(swapped.initializer)
    [expected] = swapped.train(range(4))["rows"]
    rows = model.look_up(swapped.table, swapped.words)
    folder = str(tmp_path / "export")
    tf.saved_model.simple_save(swapped.session, folder, {"words": swapped.words}, {"rows": rows})

    with fresh_graph(), tf.Session() as session:
        meta_graph = tf.saved_model.load(session, [tf.saved_model.SERVING], folder)
        assert not any(node.op.startswith("TfraCompat") for node in meta_graph.graph_def.node)
        assert_close(session.run(rows.name, {swapped.words.name: model.WORDS}), expected)
