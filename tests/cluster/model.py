"""One small model of hashed words, and what the tests read from it. It imports only TensorFlow."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

# Too many elements to keep a whole initial value, so the table draws its rows from a pool.
ROWS, DIM = 30011, 4
# Their buckets all differ, so stock is the oracle for a table without buckets too.
WORDS = [f"word {number}" for number in range(40)]
TRAINED = WORDS[:32]
OPTIMIZERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(0.1),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
    "adam": lambda: tf.train.AdamOptimizer(0.05),
}


def batch(step, worker=0, vocabulary=TRAINED):
    """Words, with repeats. Batches differ in size, which an all-gather must allow for."""
    rng = np.random.default_rng([step, worker])
    return rng.choice(vocabulary, 8 + 2 * (step * worker % 2))


def make_table(parts=None):
    partitioner = parts and tf.fixed_size_partitioner(parts)
    initializer = tf.random_normal_initializer(stddev=0.5)
    return tf.get_variable("table", [ROWS, DIM], initializer=initializer, partitioner=partitioner)


def look_up(table, words):
    ids = tf.string_to_hash_bucket_fast(words, ROWS)
    return tf.nn.embedding_lookup(table, ids, partition_strategy="div")


def loss_of(table, words):
    weights = tf.get_variable("weights", [DIM], initializer=tf.random_normal_initializer())
    targets = tf.cast(tf.string_to_hash_bucket_fast(words, 7), tf.float32) / 7
    return tf.reduce_mean(tf.square(tf.reduce_sum(look_up(table, words) * weights, 1) - targets))


def state(table):
    """The rows of all words and the dense weights, for each mirrored copy."""
    [weights] = tf.global_variables("weights:")
    tables, weights = (getattr(each, "values", [each]) for each in (table, weights))
    return {
        "rows": [look_up(each, tf.constant(WORDS)) for each in tables],
        "weights": [each.value() for each in weights],
    }


def decisions(graph):
    """What `explain` says, or nothing in a process that never called `install`."""
    installation = sys.modules.get("tfra_compat.patches.installation")
    records = installation.explain(graph) if installation else []
    return [(each.name, each.dynamic, each.collision_free) for each in records]


def write_start(folder, optimizer, parts=None):
    """Writes a checkpoint of step 0, and returns the state that it holds."""
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        step, table = tf.train.get_or_create_global_step(), make_table(parts)
        OPTIMIZERS[optimizer]().minimize(loss_of(table, tf.constant(WORDS)), step)
        buckets = tf.string_to_hash_bucket_fast(WORDS, ROWS)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            assert len(set(session.run(buckets))) == len(WORDS)
            tf.train.Saver().save(session, f"{folder}/model.ckpt", step, write_meta_graph=False)
            return session.run(state(table))


class Recorder(tf.train.SessionRunHook):
    """Reads the state when training starts and ends. Its `table` must be set by then."""

    def begin(self):
        self._state = state(self.table)

    def after_create_session(self, session, coord):
        self.result = {"start": session.run(self._state)}

    def end(self, session):
        self.result.update(end=session.run(self._state), decisions=decisions(session.graph))
