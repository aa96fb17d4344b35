"""A table under a policy, whose rows grow by 1 each time that their id is in a batch."""

import numpy as np
import tensorflow.compat.v1 as tf
from harness import assert_decisions, fresh_graph

import tfra_compat
from tfra_compat import TableOptions

# A multiple of every shard count that the tests use, so that `key % shards` is the shard.
ROWS = 60_000


def options(**policy):
    return {"tables": {"table": TableOptions(**policy)}}


def make_table(shards=1, rows=ROWS):
    initializer = tf.random_uniform_initializer(-0.25, 0.25)
    partitioner = tf.fixed_size_partitioner(shards) if shards > 1 else None
    return tf.get_variable("table", [rows, 8], initializer=initializer, partitioner=partitioner)


def gain_one(table, ids, step):
    loss = -tf.reduce_sum(tf.nn.embedding_lookup(table, ids))
    return tf.train.GradientDescentOptimizer(1).minimize(loss, step)


def gains_of(keys, rows):
    return dict(zip(keys.tolist(), np.rint(rows[:, 0]).astype(int).tolist()))


def skewed_batches(seed, steps, size=12, keys=150):
    random = np.random.default_rng(seed)
    return [
        random.integers(random.integers(1, keys, random.integers(size))).tolist()
        for _ in range(steps)
    ]


class Job:
    """`step_of(table, ids, global_step)` builds the training op."""

    def __init__(
        self,
        shards=1,
        *,
        step_of=gain_one,
        has_global_step=True,
        install=(),
        behaviour=(),
        target="",
        device=None,
        **policy,
    ):
        with fresh_graph({**options(**policy), **dict(install)}, **dict(behaviour)) as graph:
            with tf.device(device):
                self.step = tf.train.get_or_create_global_step() if has_global_step else None
                self.table = make_table(shards)
                self.ids = tf.placeholder(tf.int64, [None])
                self.view = tfra_compat.table(self.table)
                self._train = step_of(self.table, self.ids, self.step)
                self._lookup = tf.nn.embedding_lookup(self.table, self.ids)
                self._export, self._stats = self.view.export(), self.view.stats()
                self._saver = tf.train.Saver(max_to_keep=None)
                self.initializer = tf.global_variables_initializer()
            assert_decisions(["table"], None)
            self.graph, self.session = graph, tf.Session(target)
        self.session.run(self.initializer)

    def train(self, *batches):
        for ids in batches:
            self.session.run(self._train, {self.ids: ids})
        return self.gains()

    def gains(self):
        return gains_of(*self.session.run(self._export))

    def lookup(self, ids):
        return self.session.run(self._lookup, {self.ids: ids})

    def stats(self):
        return self.session.run(self._stats)

    def run(self, build):
        with self.graph.as_default():
            return self.session.run(build())

    def save(self, path):
        return self._saver.save(self.session, str(path), write_meta_graph=False, write_state=False)

    def restore(self, path):
        self._saver.restore(self.session, str(path))
        return self

    def follow(self, model, batches):
        """Trains both, and compares them after every step."""
        for ids in batches:
            gains = self.train(ids)
            model.train(ids, gains)
            assert gains == model.gains()

    def follow_and_save(self, model, path, rounds, steps):
        """Saves after each round, and then compares what every key reads."""
        bases = self.lookup(range(150))
        for seed in range(rounds):
            self.follow(model, skewed_batches(seed, steps))
            self.save(path)
            model.save()
            gains = [[model.gains().get(key, 0)] for key in range(150)]
            np.testing.assert_allclose(self.lookup(range(150)), bases + gains, atol=1e-4)
