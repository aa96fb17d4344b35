"""`tfra-compat rows` and `table(v).rows`. The model's own lookup is the oracle."""

import json
import os
import re
import tracemalloc

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.by_id import FORMS, LARGE, SMALL, USERS, Form, fast, flags, in_range, running
from harness import DIM, fresh_graph

import tfra_compat
from tfra_compat import TableOptions, dynamic_embedding
from tfra_compat.checkpoints import saved_rows
from tfra_compat.cli import ids

HASH = FORMS["hash"]


@pytest.fixture
def dump(command, tmp_path):
    def run(model, *arguments):
        path = tmp_path / "dumped.npz"
        path.unlink(missing_ok=True)
        command("rows", model, *arguments, "--out", path)
        return dict(np.load(path))

    return run


def export(model, folder):
    tf.saved_model.simple_save(model.session, str(folder), {"x": model.values}, {"y": model.rows})
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model directory in which the first 30 users were trained, and what all of them read."""
    folder = tmp_path_factory.mktemp("trained")
    with running(HASH) as model:
        model.start().train(USERS[:30]).save(folder)
        return folder, model.read(USERS)


@pytest.mark.parametrize("name", FORMS)
def test_it_gives_what_the_model_looks_up(name, dump, tmp_path):
    form = FORMS[name]
    known, asked = form.values[1::2], [*form.values[::-1], form.values[1]]
    with running(form) as model:
        in_session = tfra_compat.table(model.table).rows(model.values, form.field)
        model.start().train(known).save(tmp_path / "model")
        expected = model.read(asked)
        rows, sources = model.session.run(in_session, {model.values: asked})
        export(model, tmp_path / "export")
    whose = [form.trained if each in known else "initial" for each in asked]
    np.testing.assert_array_equal(rows, expected)
    assert sources.astype(str).tolist() == whose
    for place in ("model", "export"):
        found = dump(tmp_path / place, *flags(form, *asked))
        np.testing.assert_array_equal(found["rows"], expected)
        assert found["sources"].tolist() == whose
        assert list(map(str, found["ids"])) == list(map(str, asked))


@pytest.mark.parametrize(
    ("name", "rows"),
    [("hash", LARGE), ("kept_hash", LARGE), ("ids", SMALL), ("plain_field", SMALL)],
)
def test_a_migrated_table_says_which_rows_are_from_before_the_swap(name, rows, dump, tmp_path):
    form, folder = FORMS[name], tmp_path / "model"
    old, new = in_range(form, form.values, rows), form.values[::2]
    with running(form, None, rows=rows) as model:
        model.start().train(old).save(folder)
    with running(form, {"incremental_saves": True}, rows=rows) as model:
        in_session = tfra_compat.table(model.table).rows(model.values, form.field)[1]
        model.start(folder).train(new[:5]).save(folder)
        model.train(new).save(folder)
        expected = model.read(form.values)
        sources = model.session.run(in_session, {model.values: form.values})
        export(model, tmp_path / "export")
    whose = [
        form.trained if each in new else form.migrated if each in old else "initial"
        for each in form.values
    ]
    assert sources.astype(str).tolist() == whose
    for place in ("model", "export"):
        found = dump(tmp_path / place, *flags(form, *form.values))
        np.testing.assert_array_equal(found["rows"], expected)
        assert found["sources"].tolist() == whose


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(tf.bfloat16, {"negative_ids": True}), (tf.float64, {"out_of_range": "zeros"})],
)
def test_small_tables_of_other_types_and_ids_out_of_range(dtype, options, dump, tmp_path):
    form, asked = FORMS["ids"], [-5, 0, 3, 4, SMALL, 5000, 2**62]
    with running(form, {"tables": {"": TableOptions(**options)}}, rows=SMALL, dtype=dtype) as model:
        model.start().train([-5, 3, 5000]).save(tmp_path)
        expected = model.read(asked)
    found = dump(tmp_path, *flags(form, *asked))
    np.testing.assert_array_equal(found["rows"], expected.astype(np.float64))
    own = [-5, 3, 5000] if "negative_ids" in options else [3]
    assert found["ids"][found["sources"] == "own"].tolist() == own


def test_feature_columns_are_named_by_their_table(dump, tmp_path):
    columns = tf.feature_column
    user = columns.categorical_column_with_hash_bucket("user", 50, tf.int64)
    users = np.arange(40)[:, None]

    def input_fn():
        return tf.data.Dataset.from_tensors(({"user": users}, users / 40))

    for keep_buckets, source in [(None, "own"), (True, "bucket")]:
        with fresh_graph({"keep_buckets": keep_buckets}):
            model = tf.estimator.LinearRegressor([user], str(tmp_path / source)).train(input_fn)
            expected = [each["predictions"] for each in model.predict(input_fn)]
            bias = model.get_variable_value("linear/linear_model/bias_weights")
        given = [f"--id={each}" for each in range(40)]
        found = dump(tmp_path / source, "--table=linear/linear_model/user/weights", *given)
        np.testing.assert_array_equal(found["rows"] + bias, expected)
        assert set(found["sources"]) == {source}


def test_ids_are_followed_through_a_queue(dump, tmp_path):
    def queued(values, rows):
        queue = tf.FIFOQueue(1, [tf.int64, tf.int64])
        with tf.control_dependencies([queue.enqueue([values, fast(tf.as_string(values), rows)])]):
            return queue.dequeue()[1]

    with running(form := Form(queued, [20, 30]), parts=None) as model:
        model.start().train([20]).save(tmp_path)
        expected = model.read(form.values)
    found = dump(tmp_path, *flags(form, *form.values))
    np.testing.assert_array_equal(found["rows"], expected)
    assert found["sources"].tolist() == ["bucket", "initial"]


def test_values_outside_a_vocabulary_have_a_field_that_must_be_named(command, dump, tmp_path):
    def with_buckets(values, rows):
        words = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([0, 1]))
        return tf.lookup.StaticVocabularyTable(words, rows - 2).lookup(values)

    with running(form := Form(with_buckets, field="not in the vocabulary")) as model:
        model.start().session.run(tf.tables_initializer())
        model.train(["a", "z"]).save(tmp_path)
        expected = model.read(["z"])
    assert "it has 2 fields" in command("rows", tmp_path, "--table=table", "--id=a", code=2).err
    np.testing.assert_array_equal(dump(tmp_path, *flags(form, "z"))["rows"], expected)


@pytest.mark.parametrize("initializer", [[0.5, -1.0], tf.random_normal_initializer(seed=1)])
def test_a_table_of_tfras_api(initializer, dump, tmp_path):
    table = dynamic_embedding.get_variable("table", dim=2, initializer=initializer)
    asked = np.int64([-3, 7, 2**50, 8])
    with tf.Session() as session:
        session.run(table.upsert(asked[:2], [[1.0, 2.0], [3.0, 4.0]]))
        expected = session.run(table.lookup(asked))
        tf.train.Saver().save(session, f"{tmp_path}/model", write_meta_graph=False)
    found = dump(tmp_path, "--table=table", *(f"--id={each}" for each in asked))
    np.testing.assert_array_equal(found["rows"], expected)
    assert found["sources"].tolist() == ["own", "own", "initial", "initial"]


def test_it_prints_rows_that_read_back_exactly(trained, command):
    folder, expected = trained
    lines = command("rows", folder / "model.ckpt-1", *flags(HASH, USERS[0], USERS[40])).out
    values, sources, rows = zip(*(line.split("\t") for line in lines.splitlines()))
    assert (values, sources) == ((USERS[0], USERS[40]), ("own", "initial"))
    np.testing.assert_array_equal(np.float32([each.split() for each in rows]), expected[[0, 40]])


@pytest.mark.parametrize("text", ["{}\n{}", "\ufeff{}\r\n\r\n{}\r\n", "\n \n{}\n\ufeff{}\n\n"])
def test_the_form_of_an_ids_file_changes_nothing(text, trained, dump, tmp_path):
    (tmp_path / "ids").write_bytes(text.format(USERS[7], USERS[3]).encode())
    found = dump(trained[0], "--table=table", "--ids", tmp_path / "ids")
    assert found["ids"].tolist() == [USERS[7], USERS[3]]
    np.testing.assert_array_equal(found["rows"], trained[1][[7, 3]])


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        ("a\né".encode("latin-1"), "--field=", "line 2 is not UTF-8"),
        ("a".encode("utf-16-le"), "--field=", "line 1 is not UTF-8"),
        (b"\n" + b"a" * 5000, "--field=", "line 2 has more than 4096"),
        (b"\r\n", "--field=", "has no id"),
        (b"1\n\n1.0\n", "--keys", "line 3: '1.0' is no int64"),
        (b"%d" % 2**63, "--keys", "is no int64"),
        (b"a", "--field=age", "no field matches 'age'"),
        (b"a", "--table=tabel", "has no table 'tabel'. Its tables are:\n  table\n"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(
    content, flag, message, trained, command, tmp_path
):
    (tmp_path / "ids").write_bytes(content)
    given = ["--table=table", flag, "--ids", tmp_path / "ids", "--out", tmp_path / "out.npz"]
    assert message in command("rows", trained[0], *given, code=2).err
    assert os.listdir(tmp_path) == ["ids"]


def test_memory_does_not_grow_with_the_ids(trained, dump, command, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_rows, "WAVE_KEYS", 3000)
    monkeypatch.setattr(saved_rows, "_BLOCK_BYTES", 700 * (4 * DIM + 8))
    monkeypatch.setattr(ids, "_BATCH", 2500)
    monkeypatch.setattr("tfra_compat.checkpoints.row_dump._PIECE_BYTES", 1 << 14)
    peaks = []
    for count in (5000, 40_000):
        order = np.random.default_rng(0).integers(len(USERS), size=count)
        (tmp_path / "ids").write_text("\n".join(USERS[each] for each in order), "utf-8")
        out = tmp_path / f"{count}.npz"
        tracemalloc.start()
        command("rows", trained[0], "--table=table", "--ids", tmp_path / "ids", "--out", out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        np.testing.assert_array_equal(np.load(out)["rows"], trained[1][order])
        np.testing.assert_array_equal(np.load(out)["sources"] == "own", order < 30)
    # The rows of the further ids alone would take twice this.
    assert peaks[1] - peaks[0] < 35_000 * 2 * DIM


def _vocabulary(values, rows):
    words = tf.lookup.KeyValueTensorInitializer(np.int64([30, 20]), np.int64([0, 1]))
    return tf.lookup.StaticHashTable(words, 2).lookup(values)


def _cross(values, rows):
    return tf.sparse.cross_hashed([values[:, None], values[:, None]], rows).values


@pytest.mark.parametrize(
    ("make_ids", "cause"),
    [
        (_vocabulary, "come from the vocabulary of LookupTableFindV2"),
        (_cross, "SparseCross, which hashes several values together"),
        (lambda values, rows: fast(tf.as_string(values), rows) // 2, "computed by FloorDiv"),
        (lambda values, rows: tf.random.shuffle(values % rows), "computed by RandomShuffle"),
        (lambda values, rows: tf.abs(values) % rows, "computed by Abs"),
    ],
)
def test_keys_that_cannot_be_computed_get_the_reason(make_ids, cause, command, dump, tmp_path):
    with running(Form(make_ids, [20])) as model:
        keys = tfra_compat.table(model.table).keys_of([20])
        model.start().save(tmp_path)
        with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
            model.session.run(keys)
    for name in ("rows", "forget"):
        error = command(name, tmp_path, "--table=table", "--id=20", code=1).err
        assert "its keys cannot be computed from a value" in error and cause in error
    assert dump(tmp_path, "--table=table", "--id=20", "--keys")["sources"] == ["initial"]


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        (
            "second_field",
            "",
            "a",
            "it has 2 fields.*\n.*from 0 by plain ids, from hour\n.*rows 24 to",
        ),
        ("second_field", "hour", "24", "id 24 is outside the field"),
        ("running_offset", "", "a", "computes the offset.*--field=@0"),
        ("ids", "", "a", "'a' is no int64, and the model is given integers"),
    ],
)
def test_a_value_that_fits_no_single_field_is_refused(
    name, field, value, message, command, tmp_path
):
    with running(FORMS[name]) as model:
        model.start().save(tmp_path)
    error = command("rows", tmp_path, "--table=table", f"--field={field}", f"--id={value}", code=2)
    assert re.search(message, error.err), error.err


def _narrowed(values):
    return tf.cast(tf.cast(values, tf.int32), tf.int64)


@pytest.mark.parametrize(
    ("make_ids", "options", "inside", "outside"),
    [
        (
            lambda x, rows: tf.where((x < 0) | (x >= rows), tf.zeros_like(x), x),
            {},
            SMALL - 1,
            SMALL,
        ),
        (lambda x, rows: tf.where_v2(x > 0, x, np.int64(0)) + 1, {}, 0, -1),
        (lambda x, rows: _narrowed(x), {}, 2**31 - 1, 2**32 + 7),
        (lambda x, rows: _narrowed(x) % rows, {}, -(2**31), 2**31),
        (lambda x, rows: _narrowed(x) % rows, {"keep_buckets": False}, 2**31 - 1, 2**32 + 7),
    ],
)
def test_an_id_that_the_model_replaces_or_wraps_is_refused(
    make_ids, options, inside, outside, command, dump, tmp_path
):
    with running(form := Form(make_ids, [inside], options=options), rows=SMALL) as model:
        rows = tfra_compat.table(model.table).rows(model.values)[0]
        model.start().train([inside]).save(tmp_path)
        expected = model.read([inside])
        np.testing.assert_array_equal(model.session.run(rows, {model.values: [inside]}), expected)
        with pytest.raises(tf.errors.InvalidArgumentError, match="outside the field"):
            model.session.run(rows, {model.values: [inside, outside]})
    np.testing.assert_array_equal(dump(tmp_path, *flags(form, inside))["rows"], expected)
    for name in ("rows", "forget"):
        assert "outside the field" in command(name, tmp_path, *flags(form, outside), code=2).err


@pytest.mark.parametrize(
    ("make_ids", "ordinary", "masked"),
    [
        (lambda x, n: tf.keras.layers.Hashing(n, mask_value="[PAD]")(x), "a", "[PAD]"),
        (lambda x, n: (x % (n - 1) + 1) * tf.cast(tf.not_equal(x, 0), tf.int64), 5, 0),
    ],
)
def test_an_id_that_the_model_masks_is_refused(make_ids, ordinary, masked, command, dump, tmp_path):
    with running(form := Form(make_ids, [ordinary]), rows=SMALL) as model:
        rows = tfra_compat.table(model.table).rows(model.values)[0]
        model.start().train([ordinary]).save(tmp_path)
        expected = model.read([ordinary])
        np.testing.assert_array_equal(model.session.run(rows, {model.values: [ordinary]}), expected)
        with pytest.raises(tf.errors.InvalidArgumentError, match="masks the id"):
            model.session.run(rows, {model.values: [ordinary, masked]})
    np.testing.assert_array_equal(dump(tmp_path, *flags(form, ordinary))["rows"], expected)
    for name in ("rows", "forget"):
        assert "masks the id" in command(name, tmp_path, *flags(form, masked), code=2).err


def test_without_a_graph_only_a_record_says_how_keys_are_made(dump, command, tmp_path):
    for name in ("hash", "kept_hash"):
        with running(FORMS[name]) as model:
            os.remove(model.start().train(USERS).save(tmp_path / name) + ".meta")
            expected = model.read(USERS)
        if name == "hash":
            np.testing.assert_array_equal(
                dump(tmp_path / name, *flags(HASH, *USERS))["rows"], expected
            )
    error = command("rows", tmp_path / "kept_hash", *flags(HASH, "7"), code=1).err
    assert "model.ckpt-1.meta is missing" in error and "--keys" in error


def test_the_projector_shows_the_rows_with_their_ids(trained, command, tmp_path):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from werkzeug.test import Client

    command("rows", trained[0], *flags(HASH, *USERS[28:32], "a\tb"), "--projector", tmp_path)
    runs = plugin_event_multiplexer.EventMultiplexer()
    provider = data_provider.MultiplexerDataProvider(runs, str(tmp_path))
    routes = ProjectorPlugin(
        TBContext(logdir=str(tmp_path), data_provider=provider)
    ).get_plugin_apps()

    def served(route):
        return Client(routes[route]).get("/?run=.&name=table").get_data()

    (embedding,) = json.loads(served("/info"))["embeddings"]
    assert embedding["tensorShape"] == [5, DIM]
    rows = np.frombuffer(served("/tensor"), np.float32).reshape(5, DIM)
    np.testing.assert_array_equal(rows[:4], trained[1][28:32])
    labels = [f"{user}\t{'own' if user in USERS[:30] else 'initial'}" for user in USERS[28:32]]
    assert served("/metadata").decode().splitlines() == ["id\tsource", *labels, "a\\tb\tinitial"]


@pytest.mark.parametrize("evict", ["lfu", "lru"])
def test_npz_has_the_counts_and_ages_of_a_policy(evict, command, tmp_path):
    policy = TableOptions(max_rows=30, evict=evict, admit_after=2)
    with running(FORMS["ids"], {"tables": {"": policy}}) as model:
        model.start()
        for batch in [[1, 2, 3], [1, 2], [1], [1, 4], [5]]:
            model.train(batch)
        model.save(tmp_path)
    command("convert", tmp_path, tmp_path / "all.npz", "--to=npz")
    found = {name.partition("/")[2]: each for name, each in np.load(tmp_path / "all.npz").items()}
    assert dict(zip(found["keys"], found["ages"])) == {1: 1, 2: 3}
    counts = dict(zip(found["keys"], found.get("counts", ())))
    assert counts == ({1: 3, 2: 1} if evict == "lfu" else {})
    assert dict(zip(found["waiting_keys"], found["waiting_counts"])) == {3: 1, 4: 1, 5: 1}
    assert "Adagrad/ages" not in found
