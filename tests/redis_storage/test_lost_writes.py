"""Redis goes back to older rows. They reach no checkpoint, and a restore mends the table."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import redis_servers
from harness.redis_jobs import Job

MANY_IDS = range(200)


def lost(message="lost updates that it had confirmed"):
    return pytest.raises(tf.errors.DataLossError, match=message)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_cannot_save(job, folder, *message):
    before = files_in(folder)
    for name in ("model", "newer"):
        with lost(*message):
            job.save(folder / name)
    assert {path: files_in(folder)[path] for path in before} == before
    assert set(folder.glob("*.index")) <= set(before)


@pytest.mark.parametrize("first", ["save", "find", "train"])
def test_the_error_lasts_until_a_restore(server, url, tmp_path, first):
    with Job(url()) as job:
        job.initialize().train()
        with server.forgetting():
            checkpoint, rows = job.train().save(tmp_path / "model"), job.contents()
        if first != "save":
            with lost():
                getattr(job, first)()
        assert_cannot_save(job, tmp_path)
        for attempt in (job.train, job.find, job.contents):
            with lost():
                attempt()
        assert job.restore(checkpoint).contents() == rows
        job.train().save(tmp_path / "newer")


def test_a_new_session_resumes(server, url, tmp_path):
    with Job(url(), None) as job, Job(url(), None) as restarted:
        checkpoint, rows = job.initialize().train().save(tmp_path / "model"), job.contents()
        with server.forgetting():
            job.train()
        assert_cannot_save(job, tmp_path)
        assert restarted.restore(checkpoint).train([]).contents() == rows
        restarted.train().save(tmp_path / "newer")


def test_back_to_before_a_restore(server, url, tmp_path):
    with Job(url(), None) as job, Job(url(mode="read"), None) as reader:
        checkpoint, rows = job.initialize().train().save(tmp_path / "model"), job.contents()
        abandoned = job.train([4]).contents()
        with server.forgetting():
            assert job.restore(checkpoint).contents() == reader.initialize().contents()
        assert reader.contents() == abandoned
        assert_cannot_save(reader, tmp_path)
        assert_cannot_save(job, tmp_path)
        assert job.restore(checkpoint).contents() == rows


def test_a_restore_that_redis_forgot_is_not_evaluated(server, url, tmp_path):
    with Job(url(), None) as job, Job(url(), None) as evaluator:
        checkpoint = job.initialize().train().save(tmp_path / "model")
        with server.forgetting():
            evaluator.restore(checkpoint)
        for attempt in (evaluator.find, evaluator.train):
            with lost("no longer has the rows"):
                attempt()


@pytest.mark.parametrize("told_by", ["its own lookup", "the writer"])
def test_the_lost_updates_are_those_of_another_job(server, url, tmp_path, told_by):
    with Job(url(), None) as chief, Job(url(mode="share"), None) as other:
        checkpoint, rows = chief.initialize().train().save(tmp_path / "model"), chief.contents()
        with server.forgetting():
            other.initialize().train()
            if told_by == "its own lookup":
                chief.find()
        if told_by == "the writer":
            with lost():
                other.train()
        # Later writes must not hide the gap.
        for _ in range(3):
            chief.train()
        assert_cannot_save(chief, tmp_path)
        assert chief.restore(checkpoint).contents() == rows == other.contents()
        other.train().save(tmp_path / "newer")


def test_the_error_says_how_to_go_on_with_what_is_left(server, url, tmp_path):
    with Job(url(mode="share"), None) as job, Job(url(mode="share"), None) as restarted:
        rows = job.initialize().train().contents()
        with server.forgetting():
            job.train()
        with lost():
            job.train()
        with lost() as caught:
            restarted.initialize()
        server.client.execute_command(*caught.value.message.split("`")[1].split())
        assert restarted.initialize().contents() == rows
        restarted.train().save(tmp_path / "model")


@pytest.mark.parametrize("event", ["snapshot", "flush"])
def test_a_sharer_does_not_resume_on_rows_older_than_its_checkpoint(server, url, tmp_path, event):
    with Job(url(mode="share")) as job:
        job.initialize().train()
        with server.forgetting():
            checkpoint, rows = job.train().save(tmp_path / "model"), job.contents()
    if event == "flush":
        server.client.flushall()
    with Job(url(mode="share")) as restarted, Job(url(mode="replace")) as mender:
        with lost("lacks updates that this checkpoint has.*mode=replace"):
            restarted.initialize().restore(checkpoint)
        mender.restore(checkpoint).train([])
        assert restarted.restore(checkpoint).contents() == rows


def test_a_flush(server, url, tmp_path):
    with Job(url()) as job, Job(url(mode="share")) as newcomer:
        job.initialize().train().save(tmp_path / "model")
        server.client.flushall()
        assert_cannot_save(job, tmp_path, "no longer has the rows")
        newcomer.initialize()
        assert_cannot_save(job, tmp_path, "no longer has the rows")


def test_one_node_of_a_cluster(tmp_path):
    with redis_servers.cluster() as cluster, Job(cluster.url(), None) as job:
        checkpoint = job.initialize().train(MANY_IDS).save(tmp_path / "model")
        rows = job.contents()
        # One that does not have the head, which could have told.
        head = b"tfra_compat::table:0"
        node = next(node for node in cluster.nodes if head not in set(node.client.scan_iter()))
        with node.forgetting():
            job.train(MANY_IDS)
        cluster.wait_until_up()
        assert_cannot_save(job, tmp_path)
        assert job.restore(checkpoint).contents() == rows


def test_a_failover_to_a_replica_that_lags(tmp_path):
    with redis_servers.watched(1) as group, Job(group.url(), None) as job:
        checkpoint, rows = job.initialize().train().save(tmp_path / "model"), job.contents()
        master, (replica,) = group.master.client, group.replicas
        master.set("in step", 1)
        redis_servers.wait_until(lambda: replica.client.get("in step"), "the replica is in step")
        replica.client.config_set("masterauth", "wrong")
        master.client_kill_filter(_type="replica")
        assert not np.array_equal(job.find(), job.train().find())
        group.sentinel.client.sentinel_failover("rows")
        redis_servers.wait_until(lambda: replica.client.role()[0] == b"master", "failover")
        group.master.kill()
        assert_cannot_save(job, tmp_path)
        assert job.restore(checkpoint).contents() == rows
