"""Two Horovod ranks. `make test-horovod` runs this file, and `make test` does not."""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cluster import model
from cluster.oracle import BUCKETS, WIDE, assert_copies_are_equal, assert_matches, assert_trained
from cluster.tasks import TaskFailed, free_cluster
from cluster.with_horovod.jobs import RANKS, Settings, count, environments, train
from dynamic_embedding import ranks as all_to_all
from harness import redis_servers

from tfra_compat import TableOptions

_ASYNCHRONOUS = {"tables": {"table": TableOptions(asynchronous=True)}}


@pytest.fixture
def launch(tasks):
    with contextlib.ExitStack() as stack:

        def launch(function, *arguments, install=None, installs=None, **variables):
            ranks = zip(stack.enter_context(environments()), installs or [install] * RANKS)
            return [
                tasks.start(
                    function, *arguments, install=options, environment=environment | variables
                )
                for environment, options in ranks
            ]

        yield launch


def with_servers(tasks, settings):
    cluster = free_cluster(ps=2, worker=RANKS)
    tasks.serve(cluster, "ps", install={})
    return dataclasses.replace(settings, cluster=cluster)


@pytest.mark.parametrize(
    ("changes", "keep_buckets"),
    [
        ({}, None),
        ({"optimizer": "adam", "tf1": True}, None),
        ({"optimizer": "sgd", "parts": None, "clips": True}, True),
        ({"groups": 1}, None),
    ],
    ids=["adagrad", "adam in tf1", "clipped sgd with buckets", "groups"],
)
def test_matches_stock_from_a_static_checkpoint(launch, tmp_path, changes, keep_buckets):
    jobs = []
    for name, install in [("stock", None), ("swapped", {"keep_buckets": keep_buckets})]:
        settings = Settings(str(tmp_path / name), **changes)
        model.write_start(settings.folder, settings.optimizer, settings.parts)
        jobs.append(launch(train, settings, install=install))
    stock, swapped = ([rank.result() for rank in ranks] for ranks in jobs)
    assert_copies_are_equal(swapped)
    assert_matches(swapped[1], stock[1], BUCKETS if keep_buckets else WIDE)


def assert_equal_and_resumed(first, second):
    for results in (first, second):
        assert [result["decisions"] for result in results] == [WIDE] * RANKS
        assert_copies_are_equal(results)
        assert_trained(results[1])
    np.testing.assert_array_equal(second[1]["start"]["rows"], first[0]["end"]["rows"])


def test_ranks_stay_equal_from_a_random_start_and_after_a_restore(launch, tmp_path):
    settings = Settings(str(tmp_path), "adam")
    assert_equal_and_resumed(
        *([rank.result() for rank in launch(train, settings, install={})] for _ in range(2))
    )


def test_estimator_under_horovodrun(tmp_path):
    script = Path(__file__).with_name("estimator_rank.py")
    horovodrun = [sys.executable, "-m", "horovod.runner.launch", "--gloo", f"-np={RANKS}"]
    command = [*horovodrun, "--start-timeout=300", sys.executable, "-m", "tfra_compat", "run"]
    path = os.pathsep.join([str(script.parents[2]), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([*command, script, tmp_path], env=environment, check=True, timeout=600)
    ranks = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(RANKS)]
    assert_equal_and_resumed(*zip(*ranks))


@pytest.mark.parametrize("options", [{"keep_buckets": True}, {"exclude": "table"}])
def test_ranks_with_different_options_all_fail(launch, tmp_path, options):
    for rank in launch(train, Settings(str(tmp_path)), installs=[{}, options]):
        with pytest.raises(TaskFailed, match=r"same tfra_compat options\. This one has table \(a"):
            rank.result()


def in_redis(server, *namespaces):
    return [{"tables": {"": TableOptions(storage=server.url(namespace=n))}} for n in namespaces]


def test_ranks_with_a_namespace_each_stay_equal_and_resume(launch, tmp_path):
    settings = Settings(str(tmp_path), saves_on_all_ranks=True)
    with redis_servers.standalone() as server:
        installs = in_redis(server, "first", "second")
        runs = [
            [rank.result() for rank in launch(train, settings, installs=installs)] for _ in "12"
        ]
        assert_equal_and_resumed(*runs)
        assert server.client.keys("tfra_compat:first:*") and server.client.keys("*:second:*")

        # The first rank resumes, and the other is told that it cannot have the same table.
        _, second = launch(train, settings, installs=in_redis(server, "first", "first"))
        with pytest.raises(TaskFailed, match=r"namespace=NAME .* for each rank"):
            second.result()


@pytest.mark.parametrize("tf1", [False, True])
def test_half_synchronous(tasks, launch, tmp_path, tf1):
    # The second job resumes on new servers, where only rank 0 has a checkpoint to load.
    for steps_in_all in (20, 40):
        settings = with_servers(tasks, Settings(str(tmp_path), tf1=tf1))
        for rank in launch(count, settings, 20, install=_ASYNCHRONOUS):
            (rows, dense), decisions = rank.result()
            assert decisions == BUCKETS
            np.testing.assert_array_equal(rows, (1 + 2) * steps_in_all)
            assert dense == (1 + 2) / 2 * steps_in_all


def test_half_synchronous_trains_whole_hashes(tasks, launch, tmp_path):
    settings = with_servers(tasks, Settings(str(tmp_path)))
    results = [rank.result() for rank in launch(train, settings, install=_ASYNCHRONOUS)]
    assert [result["decisions"] for result in results] == [WIDE] * RANKS
    np.testing.assert_array_equal(*(result["end"]["weights"] for result in results))
    assert_trained(results[0])


@pytest.mark.parametrize(
    ("servers", "changes", "options", "remedy"),
    [
        (False, {}, {}, "Place it on /job:ps"),
        (True, {"groups": 1}, {}, "Leave out groups="),
        (True, {"clips": True}, {}, "Clip the tables' gradients on their own"),
        (True, {"optimizer": "adam"}, {}, "Give the tables an optimizer of their own"),
        (True, {}, {"exclude": "table"}, "it stays static: it matches exclude"),
    ],
)
def test_half_synchronous_refuses(tasks, launch, tmp_path, servers, changes, options, remedy):
    settings = Settings(str(tmp_path), **changes)
    settings = with_servers(tasks, settings) if servers else settings
    for rank in launch(train, settings, install={**_ASYNCHRONOUS, **options}):
        with pytest.raises(TaskFailed, match=f"'table' has asynchronous=True, but .*{remedy}"):
            rank.result()


@pytest.mark.parametrize(("unique", "compiled"), [(True, True), (False, False)])
def test_all_to_all_layer_learns_what_one_process_does(launch, unique, compiled):
    ranks = launch(all_to_all.as_rank, unique, compiled)
    all_to_all.assert_like_one_process([rank.result() for rank in ranks])


def test_all_to_all_layer_is_saved_by_all_ranks_or_not_at_all(launch, tmp_path):
    def outcomes(*names, compiled=False, **variables):
        paths = [name and str(tmp_path / name) for name in names]
        ranks = launch(all_to_all.save_and_restore, paths, compiled, **variables)
        return [rank.result() for rank in ranks]

    assert outcomes("a", "b") == outcomes("c", "d", compiled=True) == [7, 8]
    assert all("the same path" in outcome for outcome in outcomes("e", "e"))
    assert "all ranks must save" in outcomes("f", None, HOROVOD_STALL_CHECK_TIME_SECONDS="5")[0]


def test_all_to_all_ranks_save_jointly(launch, tmp_path):
    results = [rank.result() for rank in launch(all_to_all.fit_and_save_jointly, str(tmp_path))]
    for held, restored, kernel in results:
        assert held and restored == [held] * 4
        np.testing.assert_array_equal(kernel, results[0][2])
    whole = all_to_all.new_model(mpi_size=1)
    whole.load_weights(tmp_path / "export").expect_partial()
    assert all_to_all.state_of(whole) == results[0][0] | results[1][0]
