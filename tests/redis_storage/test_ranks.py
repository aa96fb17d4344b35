"""The ranks of an all-reduce job each keep a copy of the table, in a namespace of their own."""

import numpy as np
from cluster.oracle import WIDE, assert_copies_are_equal, assert_trained
from cluster.strategy_jobs import STEPS, tf_config, train
from cluster.tasks import Tasks, free_cluster
from harness.redis_jobs import Job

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


def test_a_copy_still_knows_its_job_after_the_first_rank_has_lost_its_table(server, tmp_path):
    def start(rank, checkpoint):
        (folder := tmp_path / rank).mkdir(exist_ok=True)
        with Job(server.url(namespace=rank), None) as job:
            job.restore(checkpoint) if checkpoint else job.initialize()
            return job.train([1]).save(folder / "model")

    start("second", checkpoint := start("first", None))
    # As a broadcast leaves it.
    job_id = server.client.hget("tfra_compat:first:table:0", "job")
    server.client.hset("tfra_compat:second:table:0", "copy_of", job_id)
    server.client.hdel("tfra_compat:second:table:0", "origin")
    server.client.delete(*server.client.keys("tfra_compat:first:*"))
    start("second", start("first", checkpoint))
    assert server.client.hget("tfra_compat:first:table:0", "job") == job_id
