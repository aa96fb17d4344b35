"""Ops that are added between runs. The harness checks those that skip lowering."""

import pytest
import tensorflow.compat.v1 as tf
from harness import assert_close, assert_decisions, fresh_graph, initialized_session, make_table

from tfra_compat.patches.lowered_graph import LoweredGraph


class Model:
    def __init__(self, parts):
        self.table = make_table(parts=parts)
        self.rate = tf.get_variable("rate", initializer=0.5, trainable=False)
        self.ids = tf.placeholder(tf.int64, [None])
        self.rows = tf.nn.embedding_lookup(self.table, self.ids)
        self.loss = tf.nn.l2_loss(self.rows)
        self.step = tf.train.AdagradOptimizer(self.rate).minimize(self.loss)
        tf.train.Saver()


def after_a_step(model):
    with tf.control_dependencies([model.step]):
        return tf.identity(model.loss)


# Each with whether it needs lowering.
ADDITIONS = {
    "a constant": (lambda model: tf.constant(1.0) + 1, False),
    "of the rows": (lambda model: tf.argmax(model.rows, 1), False),
    "of the loss": (lambda model: tf.sqrt(model.loss), False),
    "another rate": (lambda model: model.rate.assign(model.rate * 0.5), False),
    "of the table": (lambda model: tf.reduce_max(tf.convert_to_tensor(model.table)), True),
    "a lookup": (lambda model: tf.nn.embedding_lookup(model.table, model.ids + 1), True),
    "after a step": (after_a_step, True),
}


@pytest.fixture
def lowerings(monkeypatch):
    calls, lower = [], LoweredGraph._lower
    monkeypatch.setattr(LoweredGraph, "_lower", lambda *args: calls.append(lower(*args)))
    return calls


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("ref_variables", [False, True])
def test_only_what_bears_on_a_table_is_lowered(lowerings, parts, ref_variables):
    def results(install):
        found, lowered = [], {}
        with fresh_graph(install, ref_variables):
            model = Model(parts)
            feeds = {model.ids: [1, 4, 4]}
            with initialized_session() as session:
                for name, (add, _) in ADDITIONS.items():
                    lowerings.clear()
                    found.append(session.run(add(model), feeds))
                    found.append(session.run([model.loss, model.step], feeds)[0])
                    lowered[name] = bool(lowerings)
                if install is not None:
                    assert_decisions(dynamic=["table"])
        return found, lowered

    found, lowered = results({})
    assert_close(found, results(None)[0])
    assert lowered == {name: needs for name, (_, needs) in ADDITIONS.items()}


def test_a_late_reader_of_distinct_buckets_is_still_refused():
    with fresh_graph({}):
        table = make_table()
        buckets = tf.strings.to_hash_bucket_fast(tf.placeholder(tf.string, [None], "words"), 23)
        distinct, positions = tf.unique(buckets)
        tf.gather(tf.nn.embedding_lookup(table, distinct), positions)
        with initialized_session() as session:
            assert_decisions(collision_free=["table"])
            assert session.run(buckets + 1, {"words:0": ["a"]}) <= 23
            with pytest.raises(tf.errors.InvalidArgumentError, match="before this op was added"):
                session.run(distinct + 1, {"words:0": ["a"]})
