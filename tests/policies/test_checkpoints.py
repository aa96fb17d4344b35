"""The state of a policy in checkpoints, and the other readers of such checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import tensors_in, write_tensors
from harness import fresh_graph
from policies.jobs import ROWS, Job, gain_one, make_table, options, skewed_batches
from policies.model import Model

import tfra_compat
from tfra_compat import cli
from tfra_compat.native import ops

ALL = {"admit_after": 2, "expire_after_steps": 25, "max_rows": 24}


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_the_state_survives_restores_onto_any_number_of_shards(evict, tmp_path):
    model, path = Model(1, **ALL, evict=evict), None
    for seed, shards in enumerate([1, 3, 3, 2, 1]):
        job, model.shards = Job(shards, **ALL, evict=evict), shards
        if path:
            assert job.restore(path).gains() == model.gains()
        job.follow(model, skewed_batches(seed, 20))
        path = job.save(tmp_path / "model")
        model.save()


def test_removals_reach_incremental_saves(tmp_path):
    policy = {"max_rows": 3000, "expire_after_steps": 6, "install": {"incremental_saves": True}}
    job, resumed = Job(**policy), Job(**policy)
    job.train(range(100), range(100, 3000))
    for step in range(6):
        path = job.save(tmp_path / f"model-{step}")
        assert resumed.restore(path).gains() == job.gains()
        batch = [*range(150, 200), *range(3000 + 40 * step, 3040 + 40 * step)]
        assert resumed.train(batch) == job.train(batch)
    assert len(list(tmp_path.glob("tfra_compat_bases/*.index"))) == 1
    assert len(resumed.restore(job.save(tmp_path / "last")).gains()) == 50 + 6 * 40


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_inspect_reads_all_that_a_restore_reads(tmp_path, damage):
    job = Job(admit_after=2, max_rows=3000, install={"incremental_saves": True})
    job.train(range(2500), range(2500))
    job.save(tmp_path / "model")
    job.train([1, 2, 7000])
    path = job.save(tmp_path / "model")
    [base] = (str(each.with_suffix("")) for each in tmp_path.glob("tfra_compat_bases/*.index"))
    victims = [
        (path, "policy"),
        (path, "usage"),
        (path, "waiting/"),
        (base, "usage"),
        (base, "pool"),
    ]
    # Without `policy`, the table is one that had none.
    for prefix, part in victims[damage == "missing" :]:
        tensors = tensors_in(prefix)
        name = next(each for each in sorted(tensors) if part in each)
        rest = {key: value for key, value in tensors.items() if key != name}
        # Tensors are stored in the order given, so the victim ends the data file.
        write_tensors(prefix, rest if damage == "missing" else {**rest, name: tensors[name]})
        if damage == "flipped":
            data = Path(prefix + ".data-00000-of-00001")
            data.write_bytes(data.read_bytes()[:-1] + bytes([data.read_bytes()[-1] ^ 1]))
        with pytest.raises(tf.errors.DataLossError, match=part):
            job.restore(path)
        assert cli.main(["inspect", path]) == 1, name
        write_tensors(prefix, tensors)
    assert cli.main(["inspect", path]) == 0


def test_a_policy_can_be_turned_on_and_off(tmp_path):
    path = tmp_path / "model"
    plain = Job()
    rows = plain.train(*[range(10)] * 8)
    plain.save(path)

    # Restoring removes nothing, and the rows start out as just updated.
    bounded = Job(max_rows=4, expire_after_steps=3).restore(path)
    bounded.save(path)
    assert bounded.gains() == rows
    kept = bounded.train([0], [1])
    assert len(kept) == 4
    bounded.save(path)
    assert plain.restore(path).train([20]) == {**kept, 20: 1}

    # A limit alone keeps the ages too.
    only_limit = Job(max_rows=4, evict="lfu").restore(path)
    only_limit.train(*[[1]] * 10, [0], [1])
    only_limit.save(path)
    assert bounded.restore(path).train([1], [1]).keys() == {0, 1}
    assert bounded.train([1]).keys() == {1}


def test_rows_of_a_static_checkpoint_stay_and_are_not_counted(tmp_path):
    with fresh_graph():
        table, _ = make_table(), tf.train.create_global_step()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            rows, path = session.run(table), tf.train.Saver().save(session, f"{tmp_path}/static")
    job = Job(admit_after=2, expire_after_steps=2, max_rows=2).restore(path)
    job.train([7], *[[ROWS + step // 2] for step in range(10)])
    job.restore(job.save(tmp_path / "dynamic"))
    rows[7] += 1
    np.testing.assert_array_equal(job.lookup(range(ROWS)), rows)
    assert [key for key in job.gains() if key >= ROWS] == [ROWS + 4]


def test_an_evicted_hash_goes_back_to_its_bucket(tmp_path):
    def run(install, start, batches):
        with fresh_graph(install):
            words = tf.placeholder(tf.string, [None])
            table, ids = make_table(rows=5), tf.strings.to_hash_bucket_fast(words, 5)
            train, rows = gain_one(table, ids, None), tf.nn.embedding_lookup(table, ids)
            saver = tf.train.Saver()
            with tf.Session() as session:
                session.run(table.initializer) if start is None else saver.restore(session, start)
                for batch in batches:
                    session.run(train, {words: batch})
                path = saver.save(session, f"{tmp_path}/model")
                return path, session.run(rows, {words: ["a", "b", "c"]})

    path, buckets = run(None, None, [["a", "b", "b", "c"]])
    _, rows = run(options(max_rows=2), path, [["a"], ["b"], ["c"]])
    np.testing.assert_allclose(rows, buckets + np.array([[0], [1], [1]]), atol=1e-6)


def test_a_warm_start_keeps_the_ages_although_the_global_step_starts_again(tmp_path):
    old = Job(expire_after_steps=3)
    old.run(lambda: old.step.assign(1000))
    old.train([1], [2])
    path = old.save(tmp_path / "old")

    def step_of(table, ids, step):
        tf.train.init_from_checkpoint(path, {"table": "table"})
        return gain_one(table, ids, step)

    job = Job(step_of=step_of, expire_after_steps=3)
    for expected in ({1, 2, 3}, {2, 3}, {3}):
        job.train([3])
        job.save(tmp_path / "new")
        assert job.gains().keys() == expected


def test_a_broadcast_copies_the_state():
    def column(name):
        return ops.tfra_compat_column(
            **dict.fromkeys(["shared_name", "shard_name", "table_name"], name),
            **{"dtype": tf.float32, "row_shape": [], "declared_rows": 1, "shards": 1, "shard": 0},
            **{"strategy": "div", "wide": True, "negative_ids": False},
            **{"admit_after": 2, "max_rows": 3, "evict": "lru"},
        )

    with fresh_graph(), tf.Session() as session:
        source, copy, key = column("source"), column("copy"), tf.placeholder(tf.int64, [1])
        add = [ops.tfra_compat_update([each], key, [1.0], [], "add") for each in (source, copy)]
        session.run(ops.tfra_compat_assign(source, [0.0]))
        for each in (1, 1, 2, 2, 3, 3, 1, 4):
            session.run(add[0], {key: [each]})
        session.run(ops.tfra_compat_unpack(copy, True, ops.tfra_compat_pack(source, True)))
        session.run(add[1], {key: [4]})
        assert session.run(ops.tfra_compat_export(copy, tf.float32, []))[0].tolist() == [1, 3, 4]


def test_the_other_readers_pass_over_the_state(tmp_path, capsys):
    job = Job(2, **ALL)
    gains = job.train(*skewed_batches(0, 20))
    path, rows = job.save(tmp_path / "model"), job.lookup(range(ROWS))
    with fresh_graph():
        assert any("/waiting/" in name for name, _ in tf.train.list_variables(path))
    with fresh_graph({}):
        assert [name for name, _ in tf.train.list_variables(path)] == ["global_step", "table"]
        by_partition = np.concatenate([rows[::2], rows[1::2]])
        np.testing.assert_array_equal(tf.train.load_variable(path, "table"), by_partition)
    assert not cli.main(["inspect", path, "--json"])
    [table] = json.loads(capsys.readouterr().out)["tables"]
    assert (table["rows"], table["slots"]) == (len(gains), [])
    assert not cli.main(["convert", path, f"{tmp_path}/static", "--to", "static"])
    assert not cli.main(["convert", path, f"{tmp_path}/rows.npz", "--to", "npz"])
    with fresh_graph():
        converted = tf.train.load_variable(f"{tmp_path}/static", "table")
        np.testing.assert_array_equal(converted, by_partition)


def test_an_export_serves_the_rows_that_are_left(tmp_path):
    with fresh_graph(options(**ALL)):
        ids, table = tf.placeholder(tf.int64, [None]), make_table(2)
        train = gain_one(table, ids, tf.train.create_global_step())
        rows = tf.nn.embedding_lookup(table, ids)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for batch in skewed_batches(0, 40):
                session.run(train, {ids: batch})
            assert session.run(tfra_compat.table(table).stats())["evicted_rows"] > 0
            tf.saved_model.simple_save(session, f"{tmp_path}/export", {"ids": ids}, {"rows": rows})
            expected = session.run(rows, {ids: range(150)})
    with fresh_graph(), tf.Session() as session:
        meta = tf.saved_model.load(session, ["serve"], f"{tmp_path}/export")
        assert not any(node.op.startswith("TfraCompat") for node in meta.graph_def.node)
        np.testing.assert_array_equal(session.run(rows.name, {ids.name: range(150)}), expected)
