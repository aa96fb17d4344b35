"""The usual Horovod program, and how to start its ranks."""

import contextlib
import dataclasses
import tempfile

import tensorflow.compat.v1 as tf
from cluster import model, tasks
from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
from horovod.runner.gloo_run import create_slot_env_vars
from horovod.runner.http.http_server import RendezvousServer

RANKS = 2


@contextlib.contextmanager
def environments():
    """For each rank, the variables that horovodrun would set."""
    slots = get_host_assignments(parse_hosts(f"localhost:{RANKS}"), RANKS)
    rendezvous = RendezvousServer()
    common = {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_IFACE": "lo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(rendezvous.start()),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "300",
    }
    try:
        rendezvous.init(slots)
        yield [{**common, **create_slot_env_vars(slot)} for slot in slots]
    finally:
        rendezvous.stop()


@dataclasses.dataclass
class Settings:
    folder: str
    optimizer: str = "adagrad"
    parts: int = 2
    tf1: bool = False
    groups: int = None
    clips: bool = False
    cluster: dict = None
    # As under Estimator, where the other ranks save to a temporary folder before the broadcast.
    saves_on_all_ranks: bool = False


def train(settings):
    import horovod.tensorflow as hvd

    hvd.init()
    if settings.tf1:
        tf.disable_v2_behavior()
    rank, cluster, recorder = hvd.rank(), settings.cluster, model.Recorder()
    target = tasks.server(cluster, "worker", rank) if cluster else ""
    with tf.Graph().as_default():
        step, words = tf.train.get_or_create_global_step(), tf.placeholder(tf.string, [None])
        with _on_servers(cluster):
            recorder.table = model.make_table(settings.parts)
        optimizer = model.OPTIMIZERS[settings.optimizer]()
        optimizer = hvd.DistributedOptimizer(optimizer, groups=settings.groups)
        gradients, variables = zip(
            *optimizer.compute_gradients(model.loss_of(recorder.table, words))
        )
        if settings.clips:
            gradients, _ = tf.clip_by_global_norm(gradients, 1)
        train_op = optimizer.apply_gradients(zip(gradients, variables), step)
        scratch = tempfile.mkdtemp(dir=settings.folder) if settings.saves_on_all_ranks else None
        with _session(hvd, target, settings.folder, [recorder], scratch) as session:
            for number in range(6):
                session.run(train_op, {words: model.batch(number, rank)})
    return recorder.result


def count(settings, steps):
    """Rank r adds r + 1 to every row per step, and the ranks' mean to a dense weight."""
    import horovod.tensorflow as hvd

    hvd.init()
    if settings.tf1:
        tf.disable_v2_behavior()
    rank, cluster = hvd.rank(), settings.cluster
    target = tasks.server(cluster, "worker", rank)
    with tf.Graph().as_default() as graph:
        step, dense = (
            tf.train.get_or_create_global_step(),
            tf.get_variable("dense", initializer=0.0),
        )
        with _on_servers(cluster):
            table = tf.get_variable(
                "table",
                [64, 2],
                initializer=tf.constant_initializer(1000 * rank),
                partitioner=tf.fixed_size_partitioner(2),
            )
        rows = tf.nn.embedding_lookup(table, tf.range(64))
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1))
        train_op = optimizer.minimize(-(rank + 1) * (tf.reduce_sum(rows) + dense), step)
        barrier = hvd.allreduce(tf.cast(step, tf.float32))
        with _session(hvd, target, settings.folder, []) as session:
            for _ in range(steps):
                session.run(train_op)
            session.run(barrier)
            return session.run([rows, dense]), model.decisions(graph)


def _on_servers(cluster):
    return tf.device(cluster and tf.train.replica_device_setter(cluster=cluster, worker_device=""))


def _session(hvd, target, folder, hooks, scratch=None):
    return tf.train.MonitoredTrainingSession(
        target,
        checkpoint_dir=folder if hvd.rank() == 0 else scratch,
        hooks=[hvd.BroadcastGlobalVariablesHook(0), *hooks],
        config=tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{hvd.rank()}"]),
    )
