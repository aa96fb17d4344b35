"""The self-test: one small model on stock TensorFlow and swapped."""

from __future__ import annotations

import dataclasses
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat

_ROWS, _WIDTH = 40, 19  # The width is a few vectors, and a remainder.


@dataclasses.dataclass
class _Outcome:
    rows: np.ndarray
    op_types: set[str]


def find_fault() -> str | None:
    stock = _train()
    tfra_compat.install()
    try:
        swapped = _train()
    finally:
        tfra_compat.uninstall()
    if not any(name.startswith("TfraCompat") for name in swapped.op_types - stock.op_types):
        return "the table was not swapped"
    if not np.allclose(swapped.rows, stock.rows, rtol=1e-5, atol=1e-6):
        return f"rows differ from stock by up to {np.abs(swapped.rows - stock.rows).max():.3g}"
    return None


def _train(steps: int = 10) -> _Outcome:
    random = np.random.RandomState(0)
    initial = random.normal(size=(_ROWS, _WIDTH)).astype(np.float32)
    with tf.Graph().as_default(), tempfile.TemporaryDirectory() as folder:
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(tf.get_variable("table", initializer=initial), ids)
        step = tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(tf.square(rows - 1)))
        saver = tf.train.Saver()
        # On the CPU, so that no GPU's memory is taken from a running job.
        config = tf.ConfigProto(device_count={"GPU": 0})
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            for _ in range(steps):
                session.run(step, {ids: random.randint(_ROWS, size=8)})
            checkpoint = saver.save(session, f"{folder}/model", write_meta_graph=False)
        with tf.Session(config=config) as session:
            saver.restore(session, checkpoint)
            options, ran = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata()
            found = session.run(rows, {ids: np.arange(_ROWS)}, options, ran)
    return _Outcome(found, {node.op for graph in ran.partition_graphs for node in graph.node})
