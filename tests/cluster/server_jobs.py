"""Programs for parameter servers: hand-made ones, and one that TF_CONFIG drives."""

import numpy as np
import tensorflow.compat.v1 as tf
from cluster import model, tasks

HOT_KEYS = 64


def placed(cluster, index=0):
    return tf.device(
        tf.train.replica_device_setter(cluster=cluster, worker_device=f"/job:worker/task:{index}")
    )


def only_with_servers(index):
    return tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"])


def count(cluster, index, steps, folder=None, pause=None):
    """Adds 1 to every hot row per step. Returns the rows before each step and after the last.

    `pause` holds some steps, and a barrier at which the worker waits twice before each of them.
    """
    target = tasks.server(cluster, "worker", index)
    with tf.Graph().as_default() as graph:
        with placed(cluster, index):
            step = tf.train.get_or_create_global_step()
            table = tf.get_variable(
                "table",
                [HOT_KEYS, 2],
                initializer=tf.zeros_initializer(),
                partitioner=tf.fixed_size_partitioner(2),
            )
            rows = tf.nn.embedding_lookup(table, tf.range(HOT_KEYS))
            with tf.control_dependencies([rows]):
                train = tf.train.GradientDescentOptimizer(1).minimize(-tf.reduce_sum(rows), step)
        seen = []
        with tf.train.MonitoredTrainingSession(
            target,
            is_chief=index == 0,
            checkpoint_dir=folder,
            save_checkpoint_steps=10 if folder else None,
            config=only_with_servers(index),
        ) as session:
            for number in range(steps + 1):
                if pause and number in pause[0]:
                    pause[1].wait()
                    pause[1].wait()
                seen.append(session.run([rows, train if number < steps else []])[0])
            assert model.decisions(graph) == [("table", True, False)]
    return np.array(seen)


def synchronous(cluster, index, folder, steps, vocabularies, barrier):
    target = tasks.server(cluster, "worker", index)
    recorder = model.Recorder()
    with tf.Graph().as_default():
        with placed(cluster, index):
            step, words = tf.train.get_or_create_global_step(), tf.placeholder(tf.string, [None])
            recorder.table = model.make_table(2)
            optimizer = tf.train.SyncReplicasOptimizer(model.OPTIMIZERS["adagrad"](), 2)
            train = optimizer.minimize(model.loss_of(recorder.table, words), step)
        with tf.train.MonitoredTrainingSession(
            target,
            is_chief=index == 0,
            checkpoint_dir=folder,
            # With no tokens to start from and a barrier, no gradient is ever stale.
            hooks=[optimizer.make_session_run_hook(index == 0, num_tokens=0), recorder],
            save_checkpoint_secs=None,
            # The chief's queue runner waits for gradients for ever.
            stop_grace_period_secs=0,
            config=only_with_servers(index),
        ) as session:
            for number in range(steps):
                barrier.wait()
                session.run(train, {words: model.batch(number, index, vocabularies[index])})
    return recorder.result


class _Together(tf.train.SessionRunHook):
    """Holds the first steps until every trainer has a Session."""

    def __init__(self, barrier):
        self._barrier, self.steps = barrier, 0

    def before_run(self, run_context):
        self.steps += 1
        if self.steps <= 2:
            self._barrier.wait()


def canned(folder, steps, barrier):
    """Learns whether a word's number is odd, which its 4 hash buckets cannot tell."""
    import tfra_compat.patches.report

    def input_fn():
        labels = np.arange(len(model.WORDS)) % 2
        return tf.data.Dataset.from_tensors(({"word": model.WORDS}, labels)).repeat()

    word = tf.feature_column.categorical_column_with_hash_bucket("word", 4)
    estimator = tf.estimator.DNNClassifier(
        [4],
        [tf.feature_column.embedding_column(word, 4)],
        folder,
        optimizer=tf.train.AdamOptimizer(0.05),
        activation_fn=tf.tanh,
        input_layer_partitioner=tf.min_max_variable_partitioner(2, min_slice_size=1),
    )
    together = _Together(barrier)
    tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_fn, steps, [together]),
        tf.estimator.EvalSpec(input_fn, steps=1, start_delay_secs=0, throttle_secs=1),
    )
    records = tfra_compat.patches.report.seen_records()
    return together.steps, [(each.dynamic, each.collision_free) for each in records]
