"""Estimator under each distribution strategy, on CPU devices."""

import pytest
from cluster import model
from cluster.oracle import BUCKETS, WIDE, assert_copies_are_equal, assert_matches, assert_trained
from cluster.strategy_jobs import STEPS, Clearer, tf_config, train
from cluster.tasks import TaskFailed, free_cluster


def start_from_static(tmp_path, optimizer, parts=None):
    folders = tmp_path / "stock", tmp_path / "swapped"
    for folder in folders:
        model.write_start(folder, optimizer, parts)
    return folders


def two_workers(tasks, folder, optimizer, installs, recorder_type=model.Recorder):
    cluster = free_cluster(chief=1, worker=1)
    arguments = (train, "workers", folder, optimizer, None, STEPS, recorder_type)
    return [
        tasks.start(*arguments, install=install, environment=tf_config(cluster, job, 0))
        for job, install in zip(cluster, installs)
    ]


@pytest.mark.parametrize(
    ("strategy", "optimizer", "parts", "keep_buckets"),
    [
        ("mirrored", "adam", None, None),
        ("mirrored", "sgd", 1, True),
        ("central", "adagrad", None, None),
    ],
)
def test_one_process_matches_stock(tasks, tmp_path, strategy, optimizer, parts, keep_buckets):
    folders = start_from_static(tmp_path, optimizer, parts)
    stock, swapped = (
        tasks.start(train, strategy, folder, optimizer, parts, install=install)
        for folder, install in zip(folders, [None, {"keep_buckets": keep_buckets}])
    )
    assert_matches(swapped.result(), stock.result(), BUCKETS if keep_buckets else WIDE)


def test_mirrors_start_alike_and_resume_alike(tasks, tmp_path):
    first = tasks.start(train, "mirrored", tmp_path, "adagrad", install={}).result()
    resumed = tasks.start(train, "mirrored", tmp_path, "adagrad", None, 2 * STEPS, install={})
    for result in (first, second := resumed.result()):
        assert result["decisions"] == WIDE
        assert_copies_are_equal([result])
        assert_trained(result)
    assert (second["start"]["rows"][1] == first["end"]["rows"][0]).all()


def test_parameter_server_strategy_matches_stock(tasks, tmp_path):
    chiefs = []
    for folder, install in zip(start_from_static(tmp_path, "adagrad", 2), [None, {}]):
        cluster = free_cluster(chief=1, ps=2)
        for job, index in [("ps", 0), ("ps", 1), ("chief", 0)]:
            arguments = (train, "servers", folder, "adagrad", 2)
            environment = tf_config(cluster, job, index)
            task = tasks.start(*arguments, install=install, environment=environment)
        chiefs.append(task)
    assert_matches(chiefs[1].result(), chiefs[0].result(), WIDE)


def test_mirrored_workers_match_stock(tasks, tmp_path):
    stock, swapped = (
        two_workers(tasks, folder, "adagrad", [install] * 2, recorder_type)
        for folder, install, recorder_type in zip(
            start_from_static(tmp_path, "adagrad"), [None, {}], [model.Recorder, Clearer]
        )
    )
    chief, worker = results = [task.result() for task in swapped]
    for got, wanted in zip(results, stock):
        assert_matches(got, wanted.result(), WIDE)
    # A static checkpoint brings no initial rows, and a restore broadcasts none.
    assert (chief["cleared"] == worker["cleared"]).all()
    assert (chief["cleared"] != chief["start"]["rows"][0]).all()
    assert 0.4 < chief["cleared"].std() < 0.6


def test_mirrored_workers_start_alike(tasks, tmp_path):
    results = [task.result() for task in two_workers(tasks, tmp_path, "adam", [{}, {}])]
    assert [result["decisions"] for result in results] == [WIDE, WIDE]
    assert_copies_are_equal(results)
    assert_trained(results[1])
    assert 0.4 < results[1]["start"]["rows"][0].std() < 0.6


@pytest.mark.parametrize(
    ("resumes", "options", "shown"),
    [(False, {"exclude": "table"}, "a static variable"), (True, {"keep_buckets": True}, "ids as")],
)
def test_mirrored_worker_with_other_options_fails(tasks, tmp_path, resumes, options, shown):
    if resumes:
        model.write_start(tmp_path, "sgd")
    _, worker = two_workers(tasks, tmp_path, "sgd", [{}, options])
    with pytest.raises(TaskFailed, match=f"same tfra_compat options. This one has .*{shown}"):
        worker.result()
