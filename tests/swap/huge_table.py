"""Trains, saves and resumes a table of 512 GB as declared, and prints the peak memory in bytes."""

import re
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat

ROWS = 2_000_000_000

tfra_compat.install()
with tf.Graph().as_default():
    table = tf.get_variable("table", [ROWS, 64], partitioner=tf.min_max_variable_partitioner(2))
    ids = tf.placeholder(tf.int64, [None])
    rows = tf.nn.embedding_lookup(table, ids)
    step = tf.train.AdagradOptimizer(0.1).minimize(tf.nn.l2_loss(rows - 1))
    saver = tf.train.Saver()
    # A static table would take the machine's memory before it failed.
    assert [record.dynamic for record in tfra_compat.explain()] == [True]

    batches = np.random.default_rng(0).integers(ROWS, size=(10, 1000))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for batch in batches:
            session.run(step, {ids: batch})
        path = saver.save(session, f"{sys.argv[1]}/model")
        session.run(step, {ids: batches[0]})
        expected = session.run(rows, {ids: batches.ravel()})
    with tf.Session() as session:
        saver.restore(session, path)
        session.run(step, {ids: batches[0]})
        np.testing.assert_array_equal(session.run(rows, {ids: batches.ravel()}), expected)
    assert expected.min() > 0.09

# Not `getrusage`, whose peak is inherited from the process that started this one.
print(1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]))
