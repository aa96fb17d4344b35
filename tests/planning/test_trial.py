"""How far the program runs, and what is found out about its tables."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from planning.programs import (
    WORDS,
    colliding_share,
    endless_words,
    estimator,
    hashed,
    lookup,
    one_table,
    receiver,
    rows_of,
    session_program,
)

import tfra_compat
from tfra_compat.cli import config, plan_config
from tfra_compat.explicit import Table


def users_of(features, mode):
    return lookup("users", hashed(features["word"], 40))


def written_config(found, tmp_path, options=None):
    path = tmp_path / "plan.toml"
    path.write_text(plan_config.text(found, options or {}, tf1=False), encoding="utf-8")
    return config.load(str(path))


def test_values_and_collisions_are_counted_however_a_table_is_decided(plan):
    def model(words):
        numbers = tf.strings.to_number(tf.strings.substr(words, 5, 2), tf.int64)
        split = tf.fixed_size_partitioner(3)
        tied = tf.get_variable("tied", [25, 4])
        scaled = 2 * tf.get_variable("scaled", [35, 4])
        rows = [
            lookup("split", hashed(words, 40), partitioner=split),
            lookup("fields", tf.concat([hashed(words, 20), 20 + hashed(words, 20)], 0)),
            lookup("modulo", numbers % 40),
            lookup("integers", numbers, rows=60),
            lookup("merged", hashed(words, 80) // 2),
            tf.matmul(tf.nn.embedding_lookup(tied, hashed(words, 25)), tied, transpose_b=True),
            tf.nn.embedding_lookup(scaled, hashed(words, 35)),
        ]
        return sum(map(tf.nn.l2_loss, rows))

    found = plan(session_program(model), steps=10)
    counts = {name: (t.distinct_ids, t.colliding_share) for name, t in found.by_name.items()}
    assert counts == {
        "split": (60, colliding_share(rows_of(WORDS, 40))),
        "fields": (120, colliding_share(rows_of(WORDS, 20))),
        "modulo": (60, 40 / 60),
        "integers": (60, None),
        "merged": (None, None),
        "tied": (60, colliding_share(rows_of(WORDS, 25))),
        "scaled": (60, colliding_share(rows_of(WORDS, 35))),
    }
    split, tied = found.by_name["split"], found.by_name["tied"]
    assert (split.static_bytes, split.new_rows_per_step) == (2 * 40 * 4 * 4, 6)
    assert split.dynamic_bytes >= 2 * 60 * 4 * 4 and split.advice.option == "max_rows"
    assert not tied.record.dynamic and "test_trial.py:" in tied.record.reason
    modulo = found.by_name["modulo"].advice
    assert (modulo.option, modulo.value, modulo.is_safe) == ("keep_buckets", False, False)
    assert found.proof.verdict == "same", found.proof


def test_a_finished_job_trains_on_from_its_checkpoint_and_exports(plan, tmp_path):
    job = estimator(tmp_path, users_of).train(endless_words, max_steps=3)

    def program():
        exporter = tf.estimator.FinalExporter("final", receiver())
        specs = (
            tf.estimator.TrainSpec(endless_words, max_steps=3),
            tf.estimator.EvalSpec(endless_words, steps=None, exporters=exporter),
        )
        tf.estimator.train_and_evaluate(estimator(tmp_path, users_of), *specs)

    found = plan(program, steps=6, keep_buckets=True)
    assert (found.steps, found.proof.verdict) == (6, "same")
    assert job.latest_checkpoint().endswith("-9")
    users = found.by_name["users"]
    assert [each.mode for each in users.records] == ["train", "eval", "export"]
    assert (users.distinct_ids, users.advice.option, users.advice.value) == (
        60,
        "keep_buckets",
        None,
    )


@pytest.mark.parametrize("serves_buckets", [False, True])
def test_the_config_removes_buckets_only_if_every_mode_can(plan, tmp_path, serves_buckets):
    def input_fn():
        return endless_words().map(lambda batch: {"id": hashed(batch["word"], 40)})

    def hashing_receiver():
        word = tf.placeholder(tf.string, [None])
        return tf.estimator.export.ServingInputReceiver({"id": hashed(word, 40)}, word)

    def program(folder="plan"):
        job = estimator(tmp_path / folder, lambda features, _: lookup("users", features["id"]))
        serving = receiver("id", tf.int64) if serves_buckets else hashing_receiver
        for _ in range(1000):
            assert job.train(input_fn).evaluate(input_fn)["global_step"] == 6
        job.export_saved_model(str(tmp_path / folder), serving)

    found = plan(program, steps=6)
    users = found.by_name["users"]
    assert (users.distinct_ids, users.colliding_share) == (60, colliding_share(rows_of(WORDS, 40)))
    given = {"strict": True, "tables": {"us": {"out_of_range": "error"}, "o'ther": {"max_rows": 9}}}
    written = written_config(found, tmp_path, given)
    if serves_buckets:
        assert written == given
    else:
        own = {"out_of_range": "error", "keep_buckets": False}
        assert written == {"strict": True, "tables": {"^users$": own, "o'ther": {"max_rows": 9}}}
        again = plan(lambda: program("run"), 6, **config.install_arguments(written))
        assert all(each.collision_free for each in again.by_name["users"].records)


def test_the_config_keeps_the_buckets_that_an_export_needs(plan, tmp_path):
    def rows(features, mode):
        return lookup("users", features["id"]) if "id" in features else users_of(features, mode)

    def program():
        job = estimator(tmp_path, rows).train(endless_words, steps=2)
        with pytest.raises(tf.errors.OpError, match="without hash buckets"):
            job.export_saved_model(str(tmp_path / "export"), receiver("id", tf.int64))

    written = written_config(plan(program), tmp_path)
    assert written == {"tables": {"^users$": {"keep_buckets": True}}}


def test_a_cluster_program_runs_in_one_process(plan, tmp_path, monkeypatch):
    cluster = {"chief": ["localhost:0"], "ps": ["localhost:0"] * 2}
    task = {"type": "chief", "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))

    def rows(features, mode):
        split = tf.fixed_size_partitioner(tf.estimator.RunConfig().num_ps_replicas)
        return lookup("users", hashed(features["word"], 40), partitioner=split)

    def program():
        specs = tf.estimator.TrainSpec(endless_words), tf.estimator.EvalSpec(endless_words)
        tf.estimator.train_and_evaluate(estimator(tmp_path, rows), *specs)

    found = plan(program, steps=3)
    assert [each.mode for each in found.by_name["users"].records] == ["train", "eval"]
    assert found.proof.verdict == "same", found.proof


def test_redis_is_not_touched(plan, server, url, tmp_path):
    def program():
        explicit = Table("explicit", 2, tf.int64, tf.float32, [0, 0], None, url())
        with tf.Session() as session:
            session.run(explicit.upsert(np.int64([1]), [[1.0, 2.0]]))
        with tf.Graph().as_default():
            job = estimator(tmp_path, users_of).train(endless_words)
            job.export_saved_model(str(tmp_path), receiver())

    before = server.client.info()["total_connections_received"]
    found = plan(program, steps=3, tables={"users": tfra_compat.TableOptions(storage=url())})
    assert server.client.info()["total_connections_received"] == before
    assert found.proof.verdict == "same", found.proof


def test_a_password_is_not_written(plan, tmp_path):
    given = {"tables": {"items": {"storage": "redis://:secret@localhost:1/0"}}}
    written = written_config(plan(session_program(one_table, steps=0)), tmp_path, given)
    assert written == {"tables": {"items": {"storage": "redis://localhost:1/0"}}}


def test_a_model_directory_on_a_server_is_refused(plan):
    with pytest.raises(ValueError, match="would really write to madeup://bucket/model"):
        plan(lambda: estimator("madeup://bucket/model", users_of))


def test_each_kind_of_loop_ends_and_the_program_goes_on(plan):
    ends = []

    def program():
        words = tf.data.make_one_shot_iterator(endless_words()).get_next()["word"]
        loss, count = one_table(words), tf.train.get_or_create_global_step()
        step = tf.train.AdagradOptimizer(0.1).minimize(loss, count)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            train = session.make_callable(step)
            for _ in range(1000):
                train()
            for fetch in (step, loss):
                try:
                    while True:
                        session.run(fetch)
                except tf.errors.OutOfRangeError:
                    ends.append(session.run(count))

    assert plan(program, steps=4).steps == 4
    assert ends == [4, 4]


def test_a_queue_runner_can_fill_the_queue_that_a_step_waits_for(plan):
    def program():
        words = tf.train.batch([tf.train.string_input_producer(WORDS).dequeue()], 10)
        step = tf.train.AdagradOptimizer(0.1).minimize(one_table(words))
        with tf.train.MonitoredSession() as session:
            while not session.should_stop():
                session.run(step)

    found = plan(program, steps=6)
    assert (found.by_name["users"].distinct_ids, found.proof.verdict) == (60, "same")


def test_keras_in_graph_mode(plan):
    def program():
        model = tf.keras.Sequential([tf.keras.layers.Embedding(40, 2, name="users")])
        model.compile(tf.keras.optimizers.legacy.SGD(), "mse")
        model.fit(np.arange(40), np.ones([40, 1, 2]), batch_size=2, verbose=0)

    found = plan(program, steps=5)
    assert found.by_name["users/embeddings"].distinct_ids == 10
    assert (found.proof.verdict, found.proof.steps) == ("same", 5)
