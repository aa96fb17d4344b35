"""Horovod's recipe for an Estimator. Trains twice, and pickles what it saw into the folder."""

import pickle
import sys
from pathlib import Path

import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf
from cluster import model

hvd.init()
folder, recorder, results = Path(sys.argv[1]), model.Recorder(), []


def input_fn():
    batches = [model.batch(step, hvd.rank()) for step in range(6)]
    return tf.data.Dataset.from_tensor_slices(tf.ragged.constant(batches))


def model_fn(features, mode):
    recorder.table = model.make_table(2)
    loss = model.loss_of(recorder.table, features)
    optimizer = hvd.DistributedOptimizer(model.OPTIMIZERS["adagrad"]())
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


for turn in range(2):
    # Only rank 0 has a checkpoint to resume from.
    model_dir = folder / ("model" if hvd.rank() == 0 else f"scratch-{turn}")
    estimator = tf.estimator.Estimator(model_fn, str(model_dir))
    estimator.train(input_fn, [hvd.BroadcastGlobalVariablesHook(0), recorder], steps=6)
    results.append(recorder.result)
(folder / f"rank-{hvd.rank()}").write_bytes(pickle.dumps(results))
