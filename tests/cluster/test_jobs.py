"""Whole jobs on parameter servers, with every task in a process of its own."""

import glob

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import model, server_jobs
from cluster.oracle import BUCKETS, WIDE, assert_matches
from cluster.strategy_jobs import tf_config
from cluster.tasks import context, free_cluster, server

_PATIENCE = 300


def barrier(parties):
    return context.Barrier(parties, timeout=_PATIENCE)


def test_hot_keys_lose_no_update_and_a_restarted_worker_joins(tasks):
    cluster = free_cluster(ps=2, worker=2)
    tasks.serve(cluster, "ps", install={})
    # Both start together, and read the rows once both are done.
    pause = ([0, 1000], barrier(2))
    workers = [
        tasks.start(server_jobs.count, cluster, index, 1000, None, pause, install={})
        for index in (1, 0)
    ]
    for worker in workers:
        np.testing.assert_array_equal(worker.result()[-1], 2000)

    workers[0].kill()
    seen = tasks.start(server_jobs.count, cluster, 1, 5, install={}).result()
    assert [set(rows.flat) for rows in seen] == [{total} for total in range(2000, 2006)]


def test_killed_server_recovers_from_the_last_checkpoint(tasks, tmp_path):
    cluster, pause = free_cluster(ps=2, worker=1), barrier(2)
    _, victim = tasks.serve(cluster, "ps", install={})
    chief = tasks.start(server_jobs.count, cluster, 0, 30, str(tmp_path), ([15], pause), install={})
    pause.wait()
    victim.kill()
    tasks.start(server, cluster, "ps", 1, install={}).result()
    pause.wait()
    # The server that lived on goes back to step 10 as well.
    expected = [*range(15), *range(10, 26)]
    assert [set(rows.flat) for rows in chief.result()] == [{total} for total in expected]


def test_train_and_evaluate(tasks, tmp_path):
    cluster, together, steps = free_cluster(chief=1, worker=2, ps=2), barrier(3), 150
    names = [(job, index) for job in cluster for index in range(len(cluster[job]))]
    started = {
        name: tasks.start(
            server_jobs.canned,
            *(str(tmp_path), steps, together),
            install={},
            environment=tf_config(cluster, *name),
        )
        for name in [*names, ("evaluator", 0)]
    }
    for (job, _), task in started.items():
        if job != "ps":
            steps_run, decisions = task.result()
            assert decisions == [(True, True)]
            assert steps_run >= 2 or job == "evaluator"

    [events] = glob.glob(f"{tmp_path}/eval/events.*")
    accuracies = {
        event.step: value.simple_value
        for event in tf.train.summary_iterator(events)
        for value in event.summary.value
        if value.tag == "accuracy"
    }
    assert max(accuracies) >= steps
    assert accuracies[max(accuracies)] == 1


@pytest.mark.parametrize("keep_buckets", [True, None], ids=["buckets", "wide"])
def test_sync_replicas_match_stock(tasks, tmp_path, keep_buckets):
    model.write_start(tmp_path, "adagrad", 2)
    workers, barriers = [], [barrier(2), barrier(2)]
    for install, step in zip([None, {"keep_buckets": keep_buckets}], barriers):
        cluster = free_cluster(ps=2, worker=2)
        tasks.serve(cluster, "ps", install=install)
        arguments = (str(tmp_path), 6, [model.TRAINED] * 2, step)
        workers.append(
            [
                tasks.start(server_jobs.synchronous, cluster, index, *arguments, install=install)
                for index in range(2)
            ]
        )
    for stock, swapped in zip(*workers):
        assert_matches(swapped.result(), stock.result(), BUCKETS if keep_buckets else WIDE)
