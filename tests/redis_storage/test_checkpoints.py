"""Saving and restoring, and who may change a live table."""

import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness.redis_jobs import SOME_IDS, Job
from numpy.testing import assert_array_equal

from tfra_compat import cli


def refused(message):
    return pytest.raises(tf.errors.FailedPreconditionError, match=message)


def test_an_older_checkpoint_gives_exactly_its_rows(server, url, tmp_path):
    with Job(url()) as job, Job(url(mode="read")) as reader:
        older = job.initialize().train().save(tmp_path / "older")
        rows = job.contents()
        job.train([1, 4, 55])
        later = job.contents()
        assert reader.contents() == later != rows
        assert job.restore(older).contents() == rows == reader.contents()
        # So are the slots.
        assert job.train([1, 4, 55]).contents() == later
    assert all(server.client.ttl(key) == -1 for key in server.client.scan_iter())


def test_only_a_job_that_writes_rolls_the_table_back(url, tmp_path):
    with Job(url()) as trainer, Job(url(mode="read")) as reader:
        checkpoint = trainer.initialize().train().save(tmp_path / "model")
        saved, live = trainer.contents(), trainer.train([1, 4]).contents()
        with Job(url()) as evaluator:
            assert evaluator.initialize().restore(checkpoint).contents() == saved
            assert evaluator.restore(checkpoint).contents() == saved
        assert reader.initialize().restore(checkpoint).contents() == trainer.contents() == live
        (tmp_path / "link").symlink_to(tmp_path)
        with Job(url()) as restarted:
            restarted.initialize().restore(tmp_path / "link/model").train([])
        assert reader.contents() == saved
        with refused("another Session has taken it over"):
            trainer.train()


def test_a_checkpoint_moves_between_memory_and_redis_and_partitions(server, url, tmp_path):
    with Job("memory", 3) as oracle:
        checkpoint = oracle.initialize().train().save(tmp_path / "model")
        for storage, parts in [(url(), 5), (url(), 2), ("memory", 4), (url(), None)]:
            with Job(storage, parts) as job:
                job.restore(checkpoint).train([2, 8, 61])
                assert_array_equal(job.find(range(70)), oracle.train([2, 8, 61]).find(range(70)))
                assert job.contents() == oracle.contents()
                checkpoint = job.save(checkpoint)
    namespace = url().rpartition("namespace=")[2]
    assert server.client.keys(f"tfra_compat:{namespace}:table:[1-4]:*") == []


def test_a_checkpoint_from_redis_converts_to_static(url, tmp_path):
    with Job(url(), None) as job:
        checkpoint = job.initialize().train(range(0, 30, 2)).save(tmp_path / "model")
        assert cli.main(["convert", checkpoint, str(tmp_path / "static"), "--to", "static"]) == 0
        static = tf.train.load_variable(str(tmp_path / "static"), "table")
        assert_array_equal(static, job.find(range(30)))


def test_a_second_model_is_refused_and_told_the_ways_forward(url, tmp_path):
    with Job(url()) as first, Job(url()) as second:
        rows = first.initialize().train().contents()
        second.initialize()
        for attempt in (
            second.find,
            second.contents,
            second.train,
            lambda: second.save(tmp_path / "second"),
            lambda: second.export(tmp_path / "export"),
        ):
            with refused("namespace=NAME .* mode=read .* mode=share .* mode=replace"):
                attempt()
        assert first.contents() == rows
        with Job(url(mode="replace")) as successor:
            assert list(successor.initialize().train([4]).contents()) == [4]


def test_a_second_model_that_started_first_keeps_its_own_rows(url):
    with Job(url()) as first, Job(url(), initializer=tf.zeros_initializer()) as second:
        second.initialize()
        first.initialize().train()
        assert not second.find().any()
        with refused("already has the table"):
            second.train()


def test_names_stay_text(url):
    places = [("a:b", "c"), ("a%3Ab", "c"), ("a", "b/c"), ("a", "b_c"), ("{*} \r\n&+é", "c")]
    jobs = []
    for number, (namespace, name) in enumerate(places):
        jobs.append(Job(url(namespace=namespace), None, name))
        jobs[-1].initialize().train([number])
    assert [list(job.contents()) for job in jobs] == [[number] for number in range(len(jobs))]


def test_jobs_that_share_a_table_lose_no_update(url):
    jobs = [Job(url(mode="share"), initializer=tf.zeros_initializer()) for _ in range(3)]

    def work(job):
        job.initialize()
        for _ in range(40):
            job.add_one(SOME_IDS)

    threads = [threading.Thread(target=work, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(jobs[0].find(SOME_IDS), np.full((len(SOME_IDS), 4), 120))
    with refused("2 'mod' partitions.*3 'mod' partitions"), Job(url(mode="share"), 3) as other:
        other.initialize()


def test_a_late_worker_finds_the_table_on_its_parameter_server(url):
    target = tf.train.Server.create_local_server().target
    with Job(url(), target=target) as chief, Job(url(), target=target) as worker:
        chief.initialize().train([1])
        worker.train([2])
        assert sorted(chief.contents()) == [1, 2]
    tf.Session.reset(target)


def test_what_a_crashed_job_left_is_collected(server, url, tmp_path):
    with Job(url(), None) as trainer, Job(url(), None) as crashed:
        checkpoint = trainer.initialize().train().save(tmp_path / "model")
        head = f"tfra_compat:{url().rpartition('namespace=')[2]}:table:0"
        live = set(server.client.keys(f"{head}*"))
        crashed.restore(checkpoint)
        [draft] = [field for field in server.client.hkeys(head) if field.startswith(b"draft:")]
        server.client.hincrby(head, draft, -2 * 3600)
        trainer.restore(checkpoint)
        assert len(server.client.keys(f"{head}*")) == len(live)
        assert not server.client.hexists(head, draft)
