"""Keras under ParameterServerStrategy. The strategy takes over the process, so it has its own."""

import sys

import numpy as np
import tensorflow as tf
from cluster.tasks import free_cluster

from tfra_compat import dynamic_embedding as de

IDS, LABELS = np.array([[1, 2], [2, 3], [-1, 2], [5, 1]]), np.float32([1, 0, 2, 1])
CASES = {
    "new": (tf.keras.optimizers.Adam, None),
    "legacy": (tf.keras.optimizers.legacy.Adam, ["/job:ps/task:0", "/job:ps/task:1"]),
}


def new_model(name, optimizer, devices=None):
    layer = de.keras.layers.SquashedEmbedding(2, initializer=[0.1, 0.2], devices=devices, name=name)
    model = tf.keras.Sequential([layer, tf.keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(de.DynamicEmbeddingOptimizer(optimizer(0.1)), "mse")
    return model


def rows_after_fit(model):
    model.fit(tf.data.Dataset.from_tensors((IDS, LABELS)).repeat(), steps_per_epoch=3, verbose=0)
    return model.layers[0].params.lookup(IDS).numpy()


def check(cluster, folder):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    halves = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    strategy = tf.distribute.experimental.ParameterServerStrategy(resolver, halves)
    for kind, (optimizer, devices) in CASES.items():
        with strategy.scope():
            model, restored = (new_model(kind + each, optimizer, devices) for each in "12")
        expected = rows_after_fit(new_model(kind, optimizer))
        np.testing.assert_allclose(rows_after_fit(model), expected, atol=1e-6)
        layer = model.layers[0]
        assert layer.params.size() == 5
        assert all("/job:ps/" in each for each in (*layer.params.devices, layer.shadow.device))
        model.save_weights(f"{folder}/{kind}")
        restored.load_weights(f"{folder}/{kind}").expect_partial()
        np.testing.assert_array_equal(
            restored.layers[0].params.lookup(IDS), layer.params.lookup(IDS)
        )


if __name__ == "__main__":
    spec = tf.train.ClusterSpec(free_cluster(ps=2, worker=1))
    # The servers share one pool of threads, in which a worker's step waits for the others.
    tf.config.threading.set_inter_op_parallelism_threads(8)
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=8)
    servers = [
        tf.distribute.Server(spec, job, task, config=config)
        for job in spec.jobs
        for task in spec.task_indices(job)
    ]
    check(spec, sys.argv[1])
