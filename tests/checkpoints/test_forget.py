"""`tfra-compat forget` and `table(v).forget`. The directory's bytes are searched for what went."""

import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.by_id import (
    FORMS,
    LARGE,
    SMALL,
    USERS,
    flags,
    holders,
    in_range,
    rows_of_key,
    running,
    stored_rows,
)
from checkpoints.jobs import files_in
from harness import distinct_rows, fresh_graph, make_table, table_of, train

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.checkpoints import Checkpoint, forgetting

HASH, INCREMENTAL = FORMS["hash"], {"incremental_saves": True}
KEPT = "tfra_compat_kept"


def keras_adam():
    return tf.keras.optimizers.legacy.Adam(0.1)


def migrate(folder, form, options=(), rows=LARGE, with_buckets=False, **arguments):
    """Leaves checkpoints of every stage. Gives the first value's key, and its stock rows' bytes."""
    old, secrets = in_range(form, form.values, rows), set()
    with running(form, None, rows=rows, **arguments) as model:
        model.start()
        for _ in range(2):
            before = model.session.run(tf.global_variables())
            model.train(old[:1])
            changed = zip(before, model.session.run(tf.global_variables()))
            tables = [(a, b) for a, b in changed if np.ndim(a) == 2]
            secrets |= {row.tobytes() for a, b in tables for row in b[(a != b).any(axis=1)]}
            model.save(folder)
        model.train(old[1:]).save(folder)
    if with_buckets:
        with running(form, {"keep_buckets": True}, rows=rows, **arguments) as model:
            model.start(folder).train(old).save(folder)
    with running(form, options, rows=rows, **arguments) as model:
        key = tfra_compat.table(model.table).keys_of(form.values[0], form.field)
        model.start(folder)
        for values in (form.values[:20], form.values[10:], form.values[:3]):
            model.train(values).save(folder)
        return int(model.session.run(key)), secrets


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        ("hash", INCREMENTAL, {"with_buckets": True, "rows": 4201, "parts": 2}),
        ("salted", {}, {"optimizer": tf.train.AdamOptimizer, "parts": None, "rows": 1009}),
        ("kept_hash", INCREMENTAL, {"rows": 2101, "parts": None}),
        ("ids", {}, {"optimizer": keras_adam, "rows": SMALL, "parts": 2}),
        ("moved_ids", {}, {"rows": SMALL, "parts": 2, "scope": "dnn"}),
        ("second_field", {}, {"rows": 1009, "parts": None}),
    ],
)
def test_no_checkpoint_of_a_migrated_model_keeps_the_id(
    name, options, arguments, command, tmp_path
):
    form, rows = FORMS[name], arguments.get("rows", LARGE)
    value, others = form.values[0], form.values[1:]
    key, secrets = migrate(tmp_path, form, options, **arguments)
    secrets |= rows_of_key(tmp_path, key, rows)
    arguments.pop("with_buckets", None)
    assert len(secrets) >= 6 and all(holders(tmp_path, each) for each in secrets)
    before, kept = stored_rows(tmp_path), files_in(tmp_path / KEPT)
    with running(form, options, **arguments) as model:
        expected = model.start(tmp_path).read(others)
    with running(form, None, **arguments) as model:
        oldest = model.start(tmp_path / "model.ckpt-1").read(in_range(form, others, rows))

    receipt = command("forget", tmp_path, *flags(form, value)).out

    assert holders(tmp_path, *secrets, *([np.int64(key).tobytes()] if key > rows else [])) == []
    assert files_in(tmp_path / KEPT) == kept
    assert "the table's shape" not in receipt
    assert "forgot 1 of 1 ids" in receipt and f"{KEPT}/stock-model.ckpt-3: a kept" in receipt
    assert ("buckets, which other ids share: 1" in receipt) == (form.migrated == "bucket")
    after = stored_rows(tmp_path)
    assert {place[-1] for place, _ in before.items() ^ after.items()} == {key, key % rows}
    with running(form, None, **arguments) as model:
        found = model.start(tmp_path / "model.ckpt-1").read(in_range(form, others, rows))
        np.testing.assert_array_equal(found, oldest)
    with running(form, options, **arguments) as model:
        view = tfra_compat.table(model.table)
        source, clear = view.rows([value], form.field)[1], view.clear()
        np.testing.assert_array_equal(model.start(tmp_path).read(others), expected)
        forgotten = model.read([value])
        assert model.session.run(source) == [b"initial"]
        model.session.run(clear)
        np.testing.assert_array_equal(forgotten, model.read([value]))
    assert "\tinitial\t" in command("rows", tmp_path, *flags(form, value)).out
    files = files_in(tmp_path)
    assert "has a row for any" in command("forget", tmp_path, *flags(form, value), code=1).err
    assert files_in(tmp_path) == files


@pytest.mark.parametrize(("name", "rows"), [("hash", LARGE), ("ids", SMALL), ("ids", LARGE)])
def test_an_id_of_a_new_model_starts_again_as_it_first_did(name, rows, command, tmp_path):
    form = FORMS[name]
    gone, others = form.values[:1], in_range(form, form.values[1:9], rows)
    with running(form, rows=rows) as model:
        first_life = [model.start().read(gone), model.train(gone).read(gone)]
        model.save(tmp_path)
        expected = model.train([*others, *gone]).read(others)
        model.save(tmp_path)
    secrets = {data for (prefix, *_), data in stored_rows(tmp_path).items() if prefix[-1] == "1"}
    receipt = command("forget", tmp_path, *flags(form, *gone, form.values[20])).out
    assert "forgot 1 of 2" in receipt and f"nothing was stored for {form.values[20]!r}" in receipt
    assert len(secrets) == 2 and holders(tmp_path, *secrets) == []
    for step in (1, 2):
        with running(form, rows=rows) as model:
            model.start(tmp_path / f"model.ckpt-{step}")
            np.testing.assert_array_equal(
                [model.read(gone), model.train(gone).read(gone)], first_life
            )
            assert np.array_equal(model.read(others), expected) == (step == 2)


def test_a_large_table_in_which_every_id_is_trained(command, tmp_path):
    form, ids = FORMS["ids"], np.arange(90_000)
    with running(form, rows=len(ids), parts=None) as model:
        first = model.start().read([7])
        expected = model.train(ids).read(ids)
        model.save(tmp_path)
    assert holders(tmp_path, expected[7].tobytes())
    command("forget", tmp_path, *flags(form, 7))
    assert not holders(tmp_path, expected[7].tobytes())
    expected[7] = first[0]
    for options in ({}, None):
        with running(form, options, rows=len(ids), parts=None) as model:
            np.testing.assert_array_equal(model.start(tmp_path).read(ids), expected)


def test_a_table_with_a_like_name_keeps_its_rows(command, tmp_path):
    def other_table():
        saved = tf.train.NewCheckpointReader(f"{tmp_path}/model-0")
        return [saved.get_tensor(f"other/table{each}") for each in ("", "/Adagrad")]

    for step, options in enumerate([None, {}]):
        with fresh_graph(options), tf.Session() as session:
            tables = [make_table(name, parts=None) for name in ("table", "other/table")]
            update = train(*(tf.nn.embedding_lookup(each, [1, 2]) for each in tables))
            session.run(tf.global_variables_initializer())
            session.run(update)
            tf.train.Saver().save(session, f"{tmp_path}/model", step)
    before = other_table()
    receipt = command("forget", tmp_path, "--table=table", "--id=1").out
    assert receipt.count("rewrote") == 2 and "the other tables: other/table\n" in receipt
    np.testing.assert_array_equal(other_table(), before)


@pytest.mark.parametrize("has_graph", [True, False])
def test_a_stock_checkpoint_in_other_partitions_loses_the_right_row(has_graph, command, tmp_path):
    by_mod, ids = FORMS["ids"], np.arange(SMALL)
    with running(by_mod, None, rows=SMALL) as model:
        expected = model.start().train(ids).read(ids)
        model.save(tmp_path)
    options = {"tables": {"": TableOptions(reshard="mod")}}
    with running(by_mod._replace(strategy="div"), options, rows=SMALL, parts=2) as model:
        model.start(tmp_path).train(ids).save(tmp_path)
    if not has_graph:
        (tmp_path / "model.ckpt-1.meta").unlink()
    receipt = command("forget", tmp_path, *flags(by_mod, 7)).out
    assert bool(holders(tmp_path, expected[7].tobytes())) != has_graph
    assert ("model.ckpt-1: a checkpoint in other partitions" in receipt) != has_graph
    with running(by_mod, None, rows=SMALL) as model:
        changed = (model.start(tmp_path / "model.ckpt-1").read(ids) != expected).any(axis=1)
    assert ids[changed].tolist() == [7] * has_graph


def test_the_receipt_lists_static_copies_and_a_pretrained_constant(command, tmp_path):
    rows = distinct_rows(SMALL, 4)
    for step, options in enumerate([None, {}]):
        with fresh_graph(options), tf.Session() as session:
            table = table_of(rows, parts=None)
            update = train(tf.nn.embedding_lookup(table, [1, 2]))
            copy = tf.Variable(tf.zeros(rows.shape), False, name="best").assign(table)
            session.run(tf.global_variables_initializer())
            session.run(update)
            secret = session.run(copy)[1].tobytes()
            tf.train.Saver().save(session, f"{tmp_path}/model", step)
    receipt = command("forget", tmp_path, "--table=table", "--id=1").out
    assert len(holders(tmp_path, secret)) == len(holders(tmp_path, rows[1].tobytes())) == 2
    for step in (0, 1):
        assert f"model-{step}: static variables of the table's shape: best\n" in receipt
        assert f"model-{step}.meta: a constant of the table's shape" in receipt


def test_stock_slots_go_though_the_newest_checkpoint_has_only_weights(command, tmp_path):
    form = FORMS["ids"]
    _, secrets = migrate(tmp_path, form, rows=SMALL, parts=None)
    with running(form, rows=SMALL, parts=None) as model:
        tf.train.Saver([model.table]).save(model.start(tmp_path).session, f"{tmp_path}/weights")
    command("forget", tmp_path, *flags(form, form.values[0]))
    assert len(secrets) == 4 and holders(tmp_path, *secrets) == []


def test_whole_chunks_can_go_from_a_base_and_its_saves(command, tmp_path):
    form, ids = FORMS["ids"], np.arange(100_000) + 10**6
    with running(form, INCREMENTAL, parts=None) as model:
        remove = tfra_compat.table(model.table).remove(ids[[5, -5]])
        model.start().train(ids[:90_000]).train(ids[90_000:]).save(tmp_path / "model")
        model.session.run(remove)
        model.train(ids[[0, -1]]).save(tmp_path / "model")
        expected = model.read(ids[95_000:])
    (tmp_path / "ids").write_text("\n".join(map(str, ids[:95_000])))
    command("forget", tmp_path / "model", "--table=table", "--ids", tmp_path / "ids")
    found = holders(tmp_path / "model", ids[0].tobytes(), ids[5].tobytes())
    assert [each for each in found if not each.endswith(".meta")] == []
    for step in (1, 2):
        with running(form, parts=None) as model:
            size = tfra_compat.table(model.table).size()
            model.start(tmp_path / f"model/model.ckpt-{step}")
            assert model.session.run(size) == 5001 - step
            assert np.array_equal(model.read(ids[95_000:]), expected) == (step == 2)


@pytest.mark.parametrize("in_session", [False, True])
def test_a_policy_forgets_the_id_too(in_session, command, tmp_path):
    form, (admitted, waiting, other) = FORMS["ids"], np.int64([3, 4, 5]) + 10**15
    options = {"tables": {"": TableOptions(admit_after=2, max_rows=30, evict="lfu")}}
    with running(form, options, parts=None) as model:
        forget = tfra_compat.table(model.table).forget([admitted, waiting])
        model.start().train([admitted, other]).train([admitted, waiting, other]).train([other])
        assert not in_session or model.session.run(forget) == 1
        model.save(tmp_path)
    if not in_session:
        receipt = command("forget", tmp_path, *flags(form, admitted, waiting)).out
        assert "forgot 2 of 2" in receipt and "waiting for admission: 1" in receipt
    # The graph has the ids of its `forget` as constants.
    assert holders(tmp_path, admitted.tobytes(), waiting.tobytes()) == ["model.ckpt-1.meta"]
    command("convert", tmp_path, tmp_path / "all.npz", "--to=npz")
    found = np.load(tmp_path / "all.npz")
    assert (found["table/keys"], found["table/counts"]) == ([other], [2])
    assert "table/waiting_keys" not in found


def test_the_receipt_counts_the_neighbours_and_lists_other_copies(command, tmp_path):
    migrate(tmp_path, HASH, rows=7, parts=None)
    with tf.Session() as session:
        buckets = session.run(HASH.ids(USERS, 7))
    (tmp_path / "export/1").mkdir(parents=True)
    (tmp_path / "scores_temp").mkdir()
    foreign = ["neighbours.index", "notes_temp", "scores_temp/part-00000-of-00001"]
    for name in ("export/1/saved_model.pb", *foreign):
        (tmp_path / name).write_text("not ours")
    shutil.copytree(tmp_path / KEPT / "stock-model.ckpt-3", tmp_path / "best")
    (tmp_path / "model.ckpt-7_temp").mkdir()
    left = ["model.ckpt-7_temp/part-00000-of-00001.data-00000-of-00001.tempstate12"]
    left += ["model.ckpt-6.data-00000-of-00009", "model.ckpt-7.data-00000-of-00001.tempstate3"]
    for name in left:
        shutil.copy(next(tmp_path.glob("model.ckpt-6.data-00000*")), tmp_path / name)

    receipt = command("forget", tmp_path, *flags(HASH, USERS[0])).out

    assert f"keep what they have: {np.count_nonzero(buckets == buckets[0]) - 1}\n" in receipt
    assert f"{tmp_path}/export/1: an export" in receipt and f"{tmp_path}/best: a folder" in receipt
    assert not any((tmp_path / name).exists() for name in left)
    assert all((tmp_path / name).exists() for name in foreign)
    for place, cause in [("export/1", "is an export"), ("model.ckpt-6", "is one checkpoint")]:
        assert cause in command("forget", tmp_path / place, *flags(HASH, "a"), code=2).err


def test_a_doubtful_id_or_a_damaged_checkpoint_stops_it_before_any_change(command, tmp_path):
    migrate(tmp_path, HASH, rows=7, parts=None)
    (tmp_path / "ids").write_text("a\nb \n")
    error = command("forget", tmp_path, "--table=table", "--ids", tmp_path / "ids", code=2).err
    assert "line 2: 'b ' has spaces around it" in error
    next(tmp_path.glob("model.ckpt-5.data-00000*")).write_bytes(b"short")
    files = files_in(tmp_path)
    assert "model.ckpt-5" in command("forget", tmp_path, *flags(HASH, USERS[0]), code=1).err
    assert files_in(tmp_path) == files


def test_a_job_that_would_save_the_id_again_is_noticed(command, tmp_path, monkeypatch):
    arguments = ["forget", tmp_path, *flags(HASH, USERS[0])]
    with running(HASH) as model:
        model.start().train(USERS).save(tmp_path)
        assert "a job is training" in command(*arguments, code=1).err
    with running(HASH) as resumed:
        resumed.start(tmp_path)
        assert "a job is training" in command(*arguments, code=1).err

    # On another machine, it holds no lock here.
    def erase(file, *arguments, stock=forgetting._File.erase):
        for path in tmp_path.glob("model.ckpt-1.*"):
            shutil.copy(path, str(path).replace("ckpt-1", "ckpt-2"))
        return stock(file, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(forgetting._File, "erase", erase)
        assert "another process has saved" in command(*arguments, code=1).err
    assert command(*arguments).out.count("rewrote") == 2


@pytest.mark.parametrize("method", ["forget", "remove"])
def test_a_session_forgets_the_bucket_too(method, tmp_path):
    size = {"rows": 4201, "parts": 2}
    key, secrets = migrate(tmp_path / "old", HASH, **size)
    secrets |= rows_of_key(tmp_path / "old", key, size["rows"])
    with running(HASH, INCREMENTAL, **size) as model:
        view, gone = tfra_compat.table(model.table), [USERS[0], USERS[0]]
        erase = view.forget(gone) if method == "forget" else view.remove(view.keys_of(gone))
        sources, clear = view.rows([USERS[:2]])[1], view.clear()
        expected = model.start(tmp_path / "old").read(USERS[1:])
        model.save(tmp_path / "new")
        assert model.session.run(erase) == (2 if method == "forget" else None)
        assert model.session.run(sources).tolist() == [[b"initial", b"own"]]
        np.testing.assert_array_equal(model.read(USERS[1:]), expected)
        forgotten, prefix = model.read(gone), model.save(tmp_path / "new")
        np.testing.assert_array_equal(model.start(prefix).read(gone), forgotten)
        model.session.run(clear)
        np.testing.assert_array_equal(model.read(gone), forgotten)
    needed = ("model.ckpt-8", *Checkpoint(prefix).base_ids)
    remaining = [x for x in holders(tmp_path / "new", *secrets) if any(n in x for n in needed)]
    assert bool(remaining) == (method == "remove")
