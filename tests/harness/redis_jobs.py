"""A small model whose table is in a given storage, and a Session on it."""

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from harness.checks import assert_decisions
from harness.graphs import fresh_graph
from harness.models import DIM, loss_of, make_table

SOME_IDS = [0, 1, 2, 3, 7, 20, 10**12]


class Job:
    """Its graph always has a train op, as that of many an evaluator does."""

    def __init__(self, storage, parts=2, name="table", target="", optimizer=None, **variable):
        tables = {"": tfra_compat.TableOptions(storage=storage)}
        with fresh_graph({"tables": tables}) as self.graph:
            self.ids = tf.placeholder(tf.int64, [None])
            self.variable = make_table(name, (30, DIM), parts, **variable)
            self.rows = tf.nn.embedding_lookup(self.variable, self.ids)
            optimizer = optimizer or tf.train.AdagradOptimizer(0.1)
            self._step = optimizer.minimize(loss_of(self.rows))
            self._count = tf.train.GradientDescentOptimizer(1).minimize(-tf.reduce_sum(self.rows))
            self._contents = tfra_compat.table(self.variable).export()
            self._values = tf.placeholder(self.rows.dtype)
            self._upsert = tfra_compat.table(self.variable).upsert(self.ids, self._values)
            self._initializer = tf.global_variables_initializer()
            self._saver = tf.train.Saver(sharded=True)
            assert_decisions([name])
            self.session = tf.Session(target)
        self.parts, self._options = parts, {"tables": tables}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.session.close()
        # TensorFlow frees a Session's tables only with the object.
        del self.session

    def initialize(self):
        self.session.run(self._initializer)
        return self

    def restore(self, checkpoint):
        with self.graph.as_default():  # Another thread would execute eagerly.
            self._saver.restore(self.session, str(checkpoint))
        return self

    def save(self, checkpoint):
        return self._saver.save(self.session, str(checkpoint))

    def export(self, folder):
        with fresh_graph(self._options), self.graph.as_default():
            tf.saved_model.simple_save(
                self.session, str(folder), {"ids": self.ids}, {"y": self.rows}
            )

    def train(self, ids=SOME_IDS):
        self.session.run(self._step, {self.ids: ids})
        return self

    def upsert(self, ids, values):
        self.session.run(self._upsert, {self.ids: ids, self._values: values})
        return self

    def add_one(self, ids):
        self.session.run(self._count, {self.ids: ids})

    def find(self, ids=(*SOME_IDS, 5, 99)):
        return self.session.run(self.rows, {self.ids: np.array(ids, np.int64)})

    def contents(self):
        keys, values = self.session.run(self._contents)
        return dict(zip(keys.tolist(), values.tolist()))
