"""Estimator programs under a distribution strategy."""

import json
import os
import sys

import tensorflow.compat.v1 as tf
from cluster import model

STEPS = 6
_CPUS = ["/cpu:0", "/cpu:1"]
_STRATEGIES = {
    "mirrored": lambda: tf.distribute.MirroredStrategy(_CPUS),
    "central": lambda: tf.distribute.experimental.CentralStorageStrategy(_CPUS, "/cpu:0"),
    "servers": lambda: tf.distribute.experimental.ParameterServerStrategy(),
    "workers": lambda: tf.distribute.experimental.MultiWorkerMirroredStrategy(),
}


def tf_config(cluster, job, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


class Clearer(model.Recorder):
    """At the end, also reads the rows after the swapped table has forgotten all of them."""

    def begin(self):
        super().begin()
        # Not imported here, since tasks on stock TensorFlow load this file too.
        self._clear = sys.modules["tfra_compat"].table(self.table.values[0]).clear()

    def end(self, session):
        super().end(session)
        session.run(self._clear)
        self.result["cleared"] = session.run(self._state)["rows"][0]


def train(strategy, folder, optimizer, parts=None, steps=STEPS, recorder_type=model.Recorder):
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
    worker = task.get("index", 0) + (task.get("type") == "worker")
    recorder = recorder_type()

    def input_fn():
        batches = [model.batch(step, worker) for step in range(2 * steps)]
        return tf.data.Dataset.from_tensor_slices(tf.ragged.constant(batches))

    def model_fn(features, mode):
        table = recorder.table = model.make_table(parts)
        loss = model.loss_of(table, features)
        # As the canned linear model has. Only the first replica gets the summary op.
        tf.summary.scalar("zeros", tf.nn.zero_fraction(table))
        train_op = model.OPTIMIZERS[optimizer]().minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    session_config = None
    if not task:
        # The strategy makes Sessions of its own while it is built.
        [cpu] = tf.config.experimental.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration() for _ in _CPUS]
        )
        session_config = tf.ConfigProto(device_count={"CPU": len(_CPUS)}, allow_soft_placement=True)
    config = tf.estimator.RunConfig(
        str(folder), train_distribute=_STRATEGIES[strategy](), session_config=session_config
    )
    estimator = tf.estimator.Estimator(model_fn, config=config)
    if task:
        training = tf.estimator.TrainSpec(input_fn, steps, [recorder])
        tf.estimator.train_and_evaluate(estimator, training, tf.estimator.EvalSpec(input_fn))
    else:
        estimator.train(input_fn, [recorder], max_steps=steps)
    return recorder.result
