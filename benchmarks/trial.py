"""Times one contender on one workload, in this process, whenever `speed.py` gives it a turn.

With TF_CONFIG set, the process is that task of a cluster.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Iterator
from multiprocessing.connection import Client
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.contenders import CONTENDERS, Static
from benchmarks.workloads import SET_UP, WORKLOADS, Workload

_TIMED_PASSES, _STEPS_PER_TURN = 3, 10
# A contender whose steps take longer than this gets only a few batches.
_SLOW_STEP_SECONDS, _FEW_BATCHES = 0.3, 2


def turns(
    workload: Workload, contender: Static, server: Any, config: tf.ConfigProto
) -> Iterator[tuple[str, list[float]]]:
    """For each turn, which figure it is for, and the seconds that each of its steps took."""
    batches = workload.batches(np.random.default_rng(0))
    cluster = server and server.server_def.cluster
    start = time.perf_counter()
    with (
        tf.Graph().as_default() as graph,
        tf.device(tf.train.replica_device_setter(cluster=cluster)),
    ):
        tf.set_random_seed(0)
        inputs = {
            key: tf.placeholder(tf.as_dtype(each.dtype), each.shape)
            for key, each in batches[0].items()
        }
        feeds = [{inputs[key]: value for key, value in batch.items()} for batch in batches]
        loss, train = workload.model(contender, inputs)
        initialize = tf.global_variables_initializer()
    with tf.Session(server.target if server else "", graph, config) as session:

        def step(feed: dict[Any, Any]) -> float:
            start = time.perf_counter()
            session.run(train, feed)
            return time.perf_counter() - start

        session.run(initialize)
        session.run(graph.get_collection(SET_UP))
        step(feeds[0])
        start_up = time.perf_counter() - start
        contender.check(graph)
        is_slow = min(step(feeds[0]) for _ in range(2)) > _SLOW_STEP_SECONDS
        feeds = feeds[1 : 1 + _FEW_BATCHES] if is_slow else feeds[1:]
        shares = [feeds[at : at + _STEPS_PER_TURN] for at in range(0, len(feeds), _STEPS_PER_TURN)]
        before = session.run(loss, feeds[-1])
        yield "start-up", [start_up]
        for share in shares:
            yield "first pass", list(map(step, share))
        for share in shares * _TIMED_PASSES:
            if not is_slow:
                # The other contenders have had the processor's caches since the last turn.
                step(feeds[0])
            yield "step", list(map(step, share))
        after = session.run(loss, feeds[-1])
    if not after < before:
        raise RuntimeError(f"the model did not learn: its loss went from {before} to {after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("address", help="the socket on which speed.py listens")
    parser.add_argument("--threads", type=int, default=0)
    arguments = parser.parse_args()
    workload, threads = WORKLOADS[arguments.workload], arguments.threads
    contender = CONTENDERS[arguments.contender](workload.servers)
    config = tf.ConfigProto(
        intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
    )
    # Taken out of the environment, where an Estimator would act on it.
    tf_config = json.loads(os.environ.pop("TF_CONFIG", "{}"))
    server = None
    if workload.servers:
        job, index = tf_config["task"]["type"], tf_config["task"]["index"]
        server = tf.train.Server(tf_config["cluster"], job, index, config=config)
        if job == "ps":
            server.join()
    with Client(arguments.address) as driver:
        for turn in turns(workload, contender, server, config):
            driver.send(turn)
            driver.recv()
        driver.send(None)


if __name__ == "__main__":
    main()
