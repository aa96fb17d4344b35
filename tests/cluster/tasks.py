"""Runs functions as the tasks of a cluster, each in a process of its own.

They are forked from one process that has imported TensorFlow and no ops of this package, which
saves seconds per task.
"""

import gc
import multiprocessing
import os
import socket
import threading
import time
import traceback
import types

_PATIENCE = 300
# On a TensorFlow without Estimator, one that brings it back.
_PLUGINS = os.environ.get("PYTEST_PLUGINS", "").split()
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tensorflow", *_PLUGINS, "tensorflow_estimator"])


class TaskFailed(Exception):
    pass


class Task:
    def __init__(self, function, arguments, install, environment):
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_main, args=(theirs, function, arguments, install, environment), daemon=True
        )
        self._process.start()
        theirs.close()

    def result(self):
        """The process lives on until it is killed, since others may still need its server."""
        assert self._pipe.poll(_PATIENCE), "the task hangs"
        succeeded, value = self._pipe.recv()
        if not succeeded:
            raise TaskFailed(value)
        return value

    def kill(self):
        self._process.kill()
        self._process.join()


class Tasks:
    """Kills what it started when its `with` block ends."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for task in self._started:
            task.kill()

    def start(self, function, *arguments, install, environment=None):
        """`install` holds the options, or None for a process without the package."""
        self._started.append(Task(function, arguments, install, environment or {}))
        return self._started[-1]

    def serve(self, cluster, job, install):
        count = len(cluster[job])
        return [self.start(server, cluster, job, i, install=install) for i in range(count)]


def free_cluster(**counts):
    """Loopback addresses by job."""
    sockets = {job: [socket.socket() for _ in range(count)] for job, count in counts.items()}
    for each in (each for group in sockets.values() for each in group):
        each.bind(("127.0.0.1", 0))
    cluster = {
        job: [f"127.0.0.1:{each.getsockname()[1]}" for each in group]
        for job, group in sockets.items()
    }
    for each in (each for group in sockets.values() for each in group):
        each.close()
    return cluster


def server(cluster, job, index, folder=None):
    import tensorflow.compat.v1 as tf

    if folder:
        os.chdir(folder)
    _servers.append(tf.train.Server(cluster, job, index))
    return _servers[-1].target


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


_servers = []


def _main(pipe, function, arguments, install, environment):
    # A collection would touch, and so copy, all that was imported before the fork.
    gc.freeze()
    gc.set_threshold(50_000)
    # Also when the tests themselves are killed.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        os.environ.update(environment)
        _shorten_waits()
        if install is not None:
            import tfra_compat

            tfra_compat.install(**install)
        pipe.send((True, function(*arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    threading.Event().wait()


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _shorten_waits():
    """TensorFlow's workers start seconds apart, and look for the chief twice a minute."""
    from tensorflow.python.training import session_manager
    from tensorflow_estimator.python.estimator import training

    hurried = types.SimpleNamespace(time=time.time, sleep=lambda _: time.sleep(0.2))
    session_manager.time = training.time = hurried
