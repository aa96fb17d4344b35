"""TensorFlow itself is the same before `install`, under it, and after `uninstall`."""

import subprocess
import sys

import numpy as np
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    Batch,
    assert_decisions,
    distinct_rows,
    initialized_session,
    make_table,
    train,
)
from tensorflow.python.eager import context

import tfra_compat

IMPORT_PATCHES_NOTHING = """
import sys
import tfra_compat
assert "tensorflow" not in sys.modules

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import embedding_ops

def attributes():
    owners = [embedding_ops, tf.train.Saver, tf.train.AdamOptimizer, *tf.Session.__mro__]
    return [dict(vars(owner)) for owner in owners]

before = attributes()
assert tfra_compat.explain() == []
assert attributes() == before
tfra_compat.install()
tfra_compat.install(strict=True)
assert attributes() != before
assert "tensorflow_estimator" not in sys.modules
from tensorflow_estimator.python.estimator.estimator import Estimator
assert hasattr(Estimator._call_model_fn, "__wrapped__")
tfra_compat.uninstall()
assert not hasattr(Estimator._call_model_fn, "__wrapped__")
assert attributes() == before
"""


def test_only_install_patches_and_uninstall_undoes_it():
    command = [sys.executable, "-c", IMPORT_PATCHES_NOTHING]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def assert_same_unpatched_patched_and_after(program):
    expected = program()
    tfra_compat.install()
    np.testing.assert_equal(program(), expected)
    tfra_compat.uninstall()
    np.testing.assert_equal(program(), expected)


def test_model_without_a_table():
    def program():
        with tf.Graph().as_default():
            # Ops with no seed of their own take it from their position in the graph.
            tf.set_random_seed(1)
            batch = Batch()
            hidden = tf.nn.dropout(batch.floats([6]) @ make_table("kernel", [6, 3]), rate=0.5)
            hidden = tf.map_fn(tf.tanh, tf.gather(hidden, batch.ids(8)))
            step = train(hidden, optimizer=tf.train.AdamOptimizer(0.05))
            assert_decisions()
            with initialized_session() as session:
                return [session.run(step, batch.feeds(number)) for number in range(3)]

    assert_same_unpatched_patched_and_after(program)


def test_seeded_random_ops_after_a_lookup_draw_the_same_numbers():
    def program():
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            train(tf.nn.embedding_lookup(make_table(), [1]), optimizer=tf.train.AdamOptimizer())
            with tf.Session() as session:
                return session.run(tf.random_uniform([4]))

    assert_same_unpatched_patched_and_after(program)


def test_eager_code():
    def program():
        with context.eager_mode():
            table = tf2.Variable(distinct_rows(ROWS, DIM))
            lookup = tf2.function(lambda ids: tf2.nn.embedding_lookup(table, ids))

            def loss():
                return tf2.nn.l2_loss(tf2.nn.embedding_lookup(table, [1, 5]) + lookup([5, 7]))

            tf.train.AdamOptimizer(0.05).minimize(loss, var_list=[table])
            return table.numpy()

    assert_same_unpatched_patched_and_after(program)
