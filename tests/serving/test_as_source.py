"""An export that holds a table as arrays starts a model, as a checkpoint does."""

import json
import shutil

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
)
from harness.exports import ServingError, assert_identical, prefix_of, simple_save, variables_of

from tfra_compat import TableOptions, cli
from tfra_compat.checkpoints import Checkpoint, Level, partitions

ROWS = 20_011
FEEDS = {
    "words:0": [f"word {n}" for n in range(300)],
    "ids:0": [*range(290), *range(2**40, 2**40 + 10)],
}
TRAINED = {name: values[::2] for name, values in FEEDS.items()}


def model(parts=2, buckets=ROWS - 1):
    """Hashes with an offset, and ids of which some are beyond the declared rows."""
    words, ids = tf.placeholder(tf.string, [None], "words"), tf.placeholder(tf.int64, [None], "ids")
    users, items = (make_table(name, [ROWS, DIM], parts) for name in ("users", "items"))
    users = tf.nn.embedding_lookup(users, tf.strings.to_hash_bucket_fast(words, buckets) + 1)
    rows = {"users": users, "items": tf.nn.embedding_lookup(items, ids)}
    return {"words": words, "ids": ids}, rows


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An export, the checkpoint of the same Session, and that Session's answers."""
    folder = tmp_path_factory.mktemp("source")
    with fresh_graph({}):
        inputs, rows = model()
        step, saver = minimize(loss_of(*rows.values())), tf.train.Saver()
        with initialized_session() as session:
            session.run(step, TRAINED)
            assert_decisions(["items"], collision_free=["users"])
            simple_save(session, folder / "export", inputs, rows)
            saved = saver.save(session, f"{folder}/saved", write_meta_graph=False)
            return folder / "export", saved, session.run(rows, FEEDS)


def by_warm_start(prefix):
    tf.train.warm_start(prefix)
    return initialized_session()


def by_what_it_lists(prefix):
    listed = dict(tf.train.list_variables(prefix))
    assert listed == {"users": [ROWS, DIM], "items": [ROWS, DIM], "global_step": []}
    tf.train.init_from_checkpoint(prefix, {name: name for name in listed if name != "global_step"})
    return initialized_session()


def by_saver(prefix):
    saver, session = tf.train.Saver(tf.trainable_variables()), initialized_session()
    saver.restore(session, prefix)
    return session


def by_object_checkpoint(prefix):
    session, (users, items) = initialized_session(), tf.trainable_variables()
    tensorflow.train.Checkpoint(users=users, items=items).read(prefix).run_restore_ops(session)
    return session


def by_slim(prefix):
    slim = pytest.importorskip("tf_slim")
    assign, feeds = slim.assign_from_checkpoint(prefix, tf.trainable_variables())
    session = initialized_session()
    session.run(assign, feeds)
    return session


@pytest.mark.parametrize(
    ("route", "parts"),
    [
        (by_warm_start, 2),
        (by_what_it_lists, 3),
        (by_saver, 1),
        (by_slim, 2),
        (by_object_checkpoint, None),
    ],
)
def test_a_warm_start_gives_every_key_its_row(route, parts, source):
    export, _, expected = source
    with fresh_graph({}):
        tf.set_random_seed(2)
        _, rows = model(parts)
        minimize(loss_of(*rows.values()))
        with route(prefix_of(export)) as session:
            assert_decisions(["items"], collision_free=["users"])
            assert_identical(session.run(rows, FEEDS), expected)


def contents(table):
    facts = table.shape, table.dtype, table.geometry, table.wide, table.key_fields
    shards = [
        {
            "pool": shard.pool(),
            "rows": {
                (level, key): row
                for level in Level
                for keys, rows in shard.chunks(level)
                for key, row in zip(keys, rows)
            },
        }
        for shard in table.shards
    ]
    return facts, shards


def test_the_reader_finds_what_the_checkpoint_has(source):
    export, saved, _ = source
    exported = Checkpoint(prefix_of(export))
    assert exported.table_names == ["items", "users"]
    assert exported.table("users").key_fields
    for name in exported.table_names:
        np.testing.assert_equal(*(contents(e.table(name)) for e in (exported, Checkpoint(saved))))


def test_inspect_shows_its_tables_and_not_their_arrays(source, capsys):
    assert cli.main(["inspect", prefix_of(source[0]), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    tables = [(each["name"], each["key_mode"], each["rows"]) for each in shown["tables"]]
    assert tables == [("items", "ids", 150), ("users", "hashes", 150)]
    assert shown["static"] == ["global_step"]


def test_a_graph_that_makes_other_keys_is_refused(source):
    with fresh_graph({}):
        model(buckets=ROWS - 2)
        with pytest.raises(tf.errors.FailedPreconditionError, match="trained with other keys"):
            by_saver(prefix_of(source[0]))


REQUEST = {name.removesuffix(":0"): np.array(values) for name, values in FEEDS.items()}


def test_a_copy_that_another_tool_saved_is_a_source_too(source, tmp_path):
    """This one has the package installed, and adds a table of its own."""
    export, _, expected = source
    with fresh_graph({}), tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(export))
        ids = session.graph.get_tensor_by_name("ids:0")
        rows = tf.nn.embedding_lookup(make_table("more", [ROWS, DIM]), ids)
        session.run(tf.variables_initializer(tf.global_variables("more")))
        assert_decisions(["more"])
        simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
    assert Checkpoint(prefix_of(tmp_path)).table_names == ["items", "more", "users"]
    with fresh_graph({}):
        _, rows = model()
        with by_saver(prefix_of(tmp_path)) as session:
            assert_identical(session.run(rows, FEEDS), expected)


def test_fine_tuning_fails_and_names_the_way_forward(source, consumer):
    for route in (consumer.tuned_in_a_session, consumer.tuned_under_a_tape):
        with pytest.raises(
            ServingError, match=r"table \\?'(users|items)\\?' in a form.*warm-start"
        ):
            route(source[0], [REQUEST])


def test_other_variables_train_around_tables_that_are_kept_fixed(source, consumer, tmp_path):
    export, _, expected = source
    sums = {name: rows.sum() for name, rows in expected.items()}
    assert_close(consumer.under_a_new_layer(export, [REQUEST]), [sums], rounding=1e-4)

    with fresh_graph({}):
        inputs, rows = model()
        shifted = rows["users"] + tf.get_variable("bias", initializer=0.0)
        with initialized_session() as session:
            tf.train.Saver(tf.trainable_variables("users")).restore(session, prefix_of(export))
            simple_save(session, tmp_path, inputs, {"y": shifted})
    [answer] = consumer.tuned_in_a_session(tmp_path, [REQUEST], scope="bias")
    assert_close(answer["y"], expected["users"] - expected["users"].size)


def export_ids(folder, shape, trained, dtype=tf.float32, **options):
    with fresh_graph({"tables": {"table": TableOptions(**options)}}):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(make_table(shape=shape, dtype=dtype), ids, "div")
        step = minimize(loss_of(rows))
        with initialized_session() as session:
            session.run(step, {ids: trained})
            simple_save(session, folder, {"ids": ids}, {"rows": rows})
            return session.run(rows, {ids: np.arange(shape[0])})


@pytest.mark.parametrize(
    ("dtype", "export_dtype"),
    [(tf.float32, "int8"), (tf.float64, "bfloat16"), (tf.float16, "int8"), (tf.float16, None)],
)
def test_narrow_rows_come_back_as_they_are_served(dtype, export_dtype, consumer, tmp_path):
    shape, asked = [23, 3], [*range(23), 99, 100]
    export_ids(tmp_path, shape, [1, 5, 99], dtype, export_dtype=export_dtype)
    [served] = consumer.v1_loader(tmp_path, [{"ids": asked}])
    with fresh_graph({}):
        rows = tf.nn.embedding_lookup(make_table(shape=shape, dtype=dtype), asked, "div")
        with by_saver(prefix_of(tmp_path)) as session:
            assert_decisions(["table"])
            assert_identical(session.run(rows), served["rows"])


def test_a_static_variable_a_vocabulary_and_the_python_reader(tmp_path):
    """The table has several chunks, and its array several blocks."""
    shape, prefix = [9000, 256], prefix_of(tmp_path / "export")
    expected = export_ids(tmp_path / "export", shape, np.arange(8000))
    assert "table" not in variables_of(tmp_path / "export")
    with fresh_graph({"exclude": "table"}):
        assert_identical(tf.train.load_variable(prefix, "table"), expected)
        table = make_table(shape=shape, parts=None)
        with by_saver(prefix) as session:
            assert_identical(session.run(table), expected)

    (tmp_path / "old").write_text("".join(f"{n}\n" for n in range(9000)))
    (tmp_path / "new").write_text("8999\n7\n")
    with fresh_graph({}):
        rows = tf.nn.embedding_lookup(make_table(shape=[2, 256], parts=None), [0, 1])
        words = tf.train.VocabInfo(str(tmp_path / "new"), 2, 0, str(tmp_path / "old"))
        tf.train.warm_start(prefix, var_name_to_vocab_info={"table": words})
        with initialized_session() as session:
            assert_identical(session.run(rows), expected[[8999, 7]])


def rewritten(export, folder, role, change):
    """A copy with valid checksums, in which `change` has replaced one array of `items`."""
    tensors = dict(partitions.read_static(Checkpoint(prefix_of(export))))
    [array] = (each for each in tensors if each.name == f"items/.SERVING/{role}")
    tensors[array] = change(tensors[array].copy())
    partitions.write(f"{folder}/copy", tensors)
    return f"{folder}/copy"


def with_text(old, new):
    def change(words):
        text = words.tobytes().rstrip(b"\0").replace(old, new, 1)
        return np.frombuffer(text + bytes(-len(text) % 4), np.int32)[None]

    return change


@pytest.mark.parametrize(
    ("role", "change", "message"),
    [
        ("record", with_text(b"1 ", b"2 "), "version 2.*Upgrade"),
        ("record", with_text(b"float32 20011", b"int8 20011"), "does not fit its table"),
        ("record", with_text(b"\n0 ", b"\n7 "), "record of it is damaged"),
        ("record", with_text(b"\n0 ", b"\n-7 "), "out of range"),
        ("record", lambda words: words[:, :9], "record of it is damaged"),
        ("rows", lambda words: words[1:], "record of it is damaged"),
        ("pool", lambda words: words[1:], "fewer rows"),
        ("own_entries", lambda words: words[::2], "lacks the keys"),
        ("own_entries", lambda words: -words, "has no row of its own"),
    ],
)
def test_arrays_that_contradict_each_other_are_refused(role, change, message, source, tmp_path):
    prefix = rewritten(source[0], tmp_path, role, change)
    with pytest.raises(tf.errors.OpError, match=f"table 'items'.*{message}"):
        contents(Checkpoint(prefix).table("items"))


def test_a_damaged_row_is_refused_and_the_table_keeps_its_own(source, tmp_path):
    export, _, expected = source
    shutil.copytree(export, tmp_path / "copy")
    row = expected["items"][0].tobytes()
    [file] = (each for each in tmp_path.glob("copy/variables/*.data-*") if row in each.read_bytes())
    file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    with fresh_graph({}):
        _, rows = model()
        saver = tf.train.Saver()
        with by_saver(prefix_of(export)) as session:
            with pytest.raises(tf.errors.DataLossError, match="checksum"):
                saver.restore(session, prefix_of(tmp_path / "copy"))
            assert_identical(session.run(rows, FEEDS), expected)
