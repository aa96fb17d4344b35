"""Kills a trainer at random moments of its saves. Each next one checks what it resumes from.

Trainers are forked from a process that has built the graph and never opened a Session, because
importing TensorFlow for each would take minutes.
"""

import gc
import os
import signal
import sys
import time
import traceback

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from tfra_compat import dynamic_embedding as de

KEYS, BLOCKS = 6000, 20


def batch(step):
    """Every key at first, and then one block of them and a new key."""
    return np.arange(KEYS) if step == 0 else [*range(step % BLOCKS, KEYS, BLOCKS), KEYS + step]


class Counter:
    """After n updates of a row, its slot is n and its weights are -n(n+1)/2.

    With `rows=None` the table is one of TFRA's API.
    """

    def __init__(self, rows=10**9, swapped=True):
        self.ids = tf.placeholder(tf.int64, [None])
        optimizer = tf.train.MomentumOptimizer(1.0, 1.0)
        if rows is None:
            self.rows = de.embedding_lookup(de.get_variable("table", dim=4), self.ids)
            optimizer = de.DynamicEmbeddingOptimizer(optimizer)
        else:
            table = tf.get_variable(
                "table",
                [rows, 4],
                initializer=tf.zeros_initializer(),
                partitioner=tf.fixed_size_partitioner(2),
            )
            self.rows = tf.nn.embedding_lookup(table, self.ids)
        self.global_step = tf.train.get_or_create_global_step()
        self.step = optimizer.minimize(tf.reduce_sum(self.rows), self.global_step)
        self.initializer = tf.global_variables_initializer()
        self.saver = tf.train.Saver(sharded=True, max_to_keep=2)
        assert rows is None or [record.dynamic for record in tfra_compat.explain()] == [swapped]

    def resume(self, session, folder):
        state = tf.train.get_checkpoint_state(folder)
        if state is None:
            session.run(self.initializer)
            return 0
        self.saver.restore(session, state.model_checkpoint_path)
        self.saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        steps = session.run(self.global_step)
        # The step after the restore shows the slots too.
        session.run(self.step, {self.ids: batch(steps)})
        counts = np.bincount(np.concatenate([batch(step) for step in range(steps + 1)]))
        rows = session.run(self.rows, {self.ids: np.arange(len(counts))})
        np.testing.assert_array_equal(rows.T, [-counts * (counts + 1) / 2] * 4)
        return steps + 1

    def train(self, folder, pipe):
        with tf.Session() as session:
            for step in range(self.resume(session, folder), sys.maxsize):
                session.run(self.step, {self.ids: batch(step)})
                os.write(pipe, b".")
                self.saver.save(session, f"{folder}/model", step, write_meta_graph=False)


def crash_once(counter, folder, random):
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            counter.train(folder, writing)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    # The first save of a Session also prepares its ops, so a kill in it would mostly come early.
    starts = [os.read(reading, 1) and time.monotonic() for _ in range(random.integers(3, 5))]
    if all(starts):
        time.sleep(random.uniform(0, 2 * (starts[-1] - starts[-2])))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL and all(starts), "the trainer failed"
    os.close(reading)
    return any(name.endswith("_temp") for name in os.listdir(folder))


def main(folder, crashes):
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    tfra_compat.install()
    counter, random, unfinished = Counter(), np.random.default_rng(0), 0
    gc.freeze()
    # The last one is there to check the one before.
    for crash in range(crashes + 1):
        tfra_compat.install(incremental_saves=crash % 4 > 1)
        unfinished += crash_once(counter, folder, random)
    print(unfinished)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
