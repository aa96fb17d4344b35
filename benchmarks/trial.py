"""Times one contender on one workload, in this process, and prints the seconds per step."""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.contenders import CONTENDERS, Static
from benchmarks.workloads import WORKLOADS, Workload

_TIMED_PASSES = 3


def seconds_per_step(workload: Workload, contender: Static) -> float:
    """The median over passes of a pass's mean, so that an occasional slow step still counts."""
    batches = workload.batches(np.random.default_rng(0))
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(0)
        inputs = {key: tf.placeholder(each.dtype, each.shape) for key, each in batches[0].items()}
        feeds = [{inputs[key]: value for key, value in batch.items()} for batch in batches]
        loss = workload.loss(contender.embed, inputs)
        train = contender.adapt(tf.train.AdagradOptimizer(0.05)).minimize(loss)
        contender.check(graph)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())

            def one_pass() -> float:
                start = time.perf_counter()
                for feed in feeds:
                    session.run(train, feed)
                return (time.perf_counter() - start) / len(feeds)

            before = np.mean([session.run(loss, feed) for feed in feeds])
            one_pass()
            passes = [one_pass() for _ in range(_TIMED_PASSES)]
            after = np.mean([session.run(loss, feed) for feed in feeds])
    if not after < before:
        raise RuntimeError(f"the model did not learn: its loss went from {before} to {after}")
    return statistics.median(passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contender", choices=CONTENDERS)
    arguments = parser.parse_args()
    print(seconds_per_step(WORKLOADS[arguments.workload], CONTENDERS[arguments.contender]()))


if __name__ == "__main__":
    main()
