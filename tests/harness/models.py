"""The parts of a model that a test does not care about."""

import numpy as np
import tensorflow.compat.v1 as tf

from harness.batches import ROWS

DIM = 4


def make_table(name="table", shape=(ROWS, DIM), parts=3, **arguments):
    """A variable with seeded random rows. `parts=None` leaves out the partitioner."""
    # The seed is the graph's: one on the initializer would start every partition alike.
    arguments.setdefault("initializer", tf.random_normal_initializer(stddev=0.5))
    if parts is not None:
        arguments["partitioner"] = tf.min_max_variable_partitioner(parts, min_slice_size=1)
    return tf.get_variable(name, shape, **arguments)


def table_of(rows, name="table", parts=3, **arguments):
    """A variable that starts from `rows`. A "div" lookup of id i reads `rows[i]`."""
    return make_table(name, None, parts, initializer=tf.constant(rows), **arguments)


def distinct_rows(*shape, seed=0):
    """Values that all differ, since constant rows would hide a copy from the wrong place."""
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def loss_of(*outputs):
    """A loss that gives each element of `outputs` a gradient of its own."""
    terms = []
    for output in outputs:
        flat = tf.reshape(output, [-1])
        targets = tf.sin(tf.range(1, tf.size(flat) + 1, dtype=tf.float32))
        terms.append(tf.reduce_sum(tf.square(flat - tf.cast(targets, flat.dtype))))
    return sum(terms[1:], terms[0]) / 4


def minimize(loss, optimizer=None):
    """The training op of a `tf.train` or a Keras optimizer. The default has a slot."""
    optimizer = optimizer or tf.train.AdagradOptimizer(0.1)
    if isinstance(optimizer, tf.train.Optimizer):
        return optimizer.minimize(loss, tf.train.get_or_create_global_step())
    return tf.group(optimizer.get_updates(loss, tf.trainable_variables()))


def train(*outputs, optimizer=None, penalty=None):
    """The fetches of a training step on `outputs`."""
    loss = loss_of(*outputs) if penalty is None else loss_of(*outputs) + penalty
    return {"outputs": outputs, "loss": loss, "train": minimize(loss, optimizer)}
