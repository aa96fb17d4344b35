"""The ranks of an all-reduce job each keep a copy of the table, in a namespace of their own."""

import numpy as np
from cluster.oracle import WIDE, assert_copies_are_equal, assert_trained
from cluster.strategy_jobs import STEPS, tf_config, train
from cluster.tasks import Tasks, free_cluster

from tfra_compat import TableOptions


def test_mirrored_workers_stay_equal_and_resume(server, tmp_path):
    def run(steps):
        cluster = free_cluster(chief=1, worker=1)
        with Tasks() as tasks:
            workers = [
                tasks.start(
                    *(train, "workers", tmp_path, "adagrad", None, steps),
                    install={"tables": {"": TableOptions(storage=server.url(namespace=job))}},
                    environment=tf_config(cluster, job, 0),
                )
                for job in cluster
            ]
            return [worker.result() for worker in workers]

    first, second = run(STEPS), run(2 * STEPS)
    for results in (first, second):
        assert [result["decisions"] for result in results] == [WIDE, WIDE]
        assert_copies_are_equal(results)
        assert_trained(results[1])
    np.testing.assert_array_equal(second[1]["start"]["rows"], first[0]["end"]["rows"])
    assert server.client.keys("tfra_compat:worker:*")
