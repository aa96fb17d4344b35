"""Bad input gets an error that names the table, and leaves the table as it was."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    train,
)

import tfra_compat


class Model:
    """A table that has taken one step."""

    def __init__(self, parts=3, dim=DIM, name="words", strategy="mod"):
        self.table = make_table(name, [ROWS, dim], parts)
        self.ids = tf.placeholder(tf.int64)
        self.values = tf.placeholder(tf.float32)
        self.step = train(tf.nn.embedding_lookup(self.table, self.ids, strategy))
        self.session = initialized_session()
        self.session.run(self.step, {self.ids: [1, 2, 20]})

    def run(self, fetches, ids, values=()):
        return self.session.run(fetches, {self.ids: ids, self.values: values})

    def save(self, folder):
        return tf.train.Saver().save(self.session, str(folder / "model"))

    def restore_tables(self, path):
        tf.train.Saver(tf.global_variables("words")).restore(self.session, path)

    @contextlib.contextmanager
    def refuses(self, match, error=tf.errors.InvalidArgumentError):
        variables = tf.global_variables("words")
        before = self.session.run(variables)
        with pytest.raises(error) as caught:
            yield
        # TensorFlow appends the node's name and the stack, either of which could match by chance.
        message = getattr(caught.value, "message", str(caught.value))
        assert all(each in without_stack(message) for each in match), message
        for now, then in zip(self.session.run(variables), before):
            np.testing.assert_array_equal(now, then)


def without_stack(message):
    return re.sub(r"(?im)^.*(\bnode:? |stack trace|File \").*$", "", message)


@pytest.fixture(autouse=True)
def installed(default_graph):
    tfra_compat.install()


@pytest.mark.parametrize(("parts", "strategy"), [(None, "mod"), (3, "mod"), (3, "div")])
def test_negative_id_in_a_training_step(parts, strategy):
    model = Model(parts, strategy=strategy)
    with model.refuses(["words", "negative_ids"]):
        model.run(model.step, [3, 4, -7, 5])


def test_negative_id_in_a_scatter():
    model = Model(parts=None)
    scatter = tf.scatter_add(model.table, model.ids, model.values)
    with model.refuses(["words", "-7"]):
        model.run(scatter.op, [3, -7], distinct_rows(2, DIM))


@pytest.mark.parametrize("shape", [(2, DIM + 1), (3, DIM), (DIM, 2), (2 * DIM,)], ids=str)
def test_scatter_of_the_wrong_shape(shape):
    model = Model(parts=None)
    scatter = tf.scatter_update(model.table, model.ids, model.values)
    with model.refuses(["words"]):
        model.run(scatter.op, [3, 4], distinct_rows(*shape))


@pytest.mark.parametrize(
    ("keys", "shape"),
    [([3, 4], (2, DIM + 1)), ([3, 4], (3, DIM)), ([3, 4, 5, -1], (4, DIM))],
    ids=str,
)
def test_bad_upsert_writes_to_no_partition(keys, shape):
    model = Model()
    upsert = tfra_compat.table(model.table).upsert(model.ids, model.values)
    with model.refuses(["words"]):
        model.run(upsert, keys, distinct_rows(*shape))


def test_upsert_of_the_wrong_dtype():
    model = Model()
    with model.refuses(["words", "float64"], (TypeError, ValueError)):
        tfra_compat.table(model.table).upsert(model.ids, tf.zeros([1, DIM], tf.float64))


def test_assignment_of_the_wrong_shape():
    model = Model(parts=None)
    assign = model.table.assign(model.values, read_value=False)
    with model.refuses(["words"]):
        model.run(assign, [], distinct_rows(ROWS, DIM + 1))


def test_lookup_before_initialization():
    rows = tf.nn.embedding_lookup(make_table("words"), [1])
    with tf.Session() as session:
        assert len(session.run(tf.report_uninitialized_variables())) == 3
        with pytest.raises(
            (tf.errors.FailedPreconditionError, tf.errors.NotFoundError), match="words"
        ):
            session.run(rows)


@pytest.mark.parametrize("optimizer", [tf.train.FtrlOptimizer, tf.train.AdamOptimizer])
def test_empty_batch_is_a_step_like_any_other(optimizer):
    def model(batch):
        table = make_table()
        ids = batch.drawn(lambda rng: rng.integers(ROWS, size=rng.choice([0, 4])), tf.int64, [None])
        return train(tf.nn.embedding_lookup(table, ids), optimizer=optimizer(0.05))

    assert_matches_stock(model, dynamic=["table"], steps=8)


def checkpoint_of(folder, install, **arguments):
    with fresh_graph(install):
        path = Model(**arguments).save(folder)
    tfra_compat.install()
    return path


sources = pytest.mark.parametrize("install", [None, {}], ids=["static", "dynamic"])


@sources
def test_checkpoint_without_the_table(install, tmp_path):
    path = checkpoint_of(tmp_path, install, name="other")
    model = Model()
    with model.refuses(["words"], tf.errors.NotFoundError):
        model.restore_tables(path)


@sources
def test_checkpoint_of_another_dimension(install, tmp_path):
    path = checkpoint_of(tmp_path, install, dim=DIM + 1)
    model = Model()
    with model.refuses(["words"]):
        model.restore_tables(path)


@sources
def test_truncated_checkpoint(install, tmp_path):
    path = checkpoint_of(tmp_path, install, parts=None)
    data = Path(f"{path}.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:-8])
    model = Model(parts=None)
    model.run(model.step, [3, 4])
    with model.refuses(["words"], tf.errors.OpError):
        model.restore_tables(path)


def test_stock_tensorflow_fails_on_a_table_that_has_outgrown_its_variable(tmp_path):
    with fresh_graph({}):
        model = Model()
        model.run(model.step, [ROWS, ROWS + 1, ROWS + 2])
        path = model.save(tmp_path)
    with fresh_graph():
        model = Model()
        with model.refuses(["words"], tf.errors.NotFoundError):
            model.restore_tables(path)
