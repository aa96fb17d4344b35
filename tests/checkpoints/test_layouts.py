"""Rows move to other partitions only where it is known how they were saved. Stock is the oracle."""

import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_decisions, fresh_graph, make_table
from harness.graphs import without_graph_rewrites

import tfra_compat
from tfra_compat.checkpoints import Checkpoint, to_static
from tfra_compat.serving import ExportError

ROWS = 11
IDS = np.arange(ROWS)
BY_ID = IDS[:, None] + 1.0
# "gather" and "allowing" do not look rows up by id as `embedding_lookup` does.
WRITERS = [(None, "mod"), (None, "div"), (None, "gather"), (3, "mod"), (3, "div"), (4, "mod")]
READERS = [*WRITERS, (2, "mod"), (2, "div"), (2, "gather"), (None, "allowing")]


def options_with(reshard=None, **others):
    return {"tables": {"": tfra_compat.TableOptions(reshard=reshard)}, **others}


def look_up(name, parts, way, **arguments):
    table = make_table(name, (ROWS, 1), parts, **arguments)
    ids = tf.constant(IDS)
    if way == "gather":
        return tf.gather(table, ids)
    if way == "allowing":
        return tf.nn.embedding_lookup(table, ids % 3 * 4 + ids // 3)
    return tf.nn.embedding_lookup(table, ids, way)


def name_of(writer):
    return "{}_{}".format(*writer)


def new_session():
    return tf.Session(config=without_graph_rewrites())


def write(prefix, options, ref_variables=False, **saver):
    """Trains a table for each writer, until id i has the row i + 1."""
    with fresh_graph(options, ref_variables), new_session() as session:
        zeros = tf.zeros_initializer()
        rows = [look_up(name_of(each), *each, initializer=zeros) for each in WRITERS]
        step = tf.train.MomentumOptimizer(1, 0).minimize(tf.nn.l2_loss(tf.stack(rows) - BY_ID))
        session.run(tf.global_variables_initializer())
        session.run(step)
        return tf.train.Saver(**saver).save(session, str(prefix))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    prefixes = {"dynamic": write(folder / "dynamic", {})}
    prefixes["meta"] = write(folder / "meta", None, sharded=True)
    prefixes["v1"] = write(folder / "v1", None, True, write_version=tf.train.SaverDef.V1)
    prefixes["bare"] = write(folder / "bare", None)
    os.remove(prefixes["bare"] + ".meta")
    (folder / "static").mkdir()
    to_static.convert(Checkpoint(prefixes["dynamic"]), str(folder / "static"), None, print)
    return {**prefixes, "converted": str(folder / "static" / "dynamic")}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """The words in reverse order."""
    folder, words = tmp_path_factory.mktemp("words"), [f"w{each}" for each in IDS]
    (folder / "old").write_text("\n".join(words))
    (folder / "new").write_text("\n".join(reversed(words)))
    return tf.train.VocabInfo(str(folder / "new"), ROWS, 0, str(folder / "old"))


@pytest.fixture
def warnings(log):
    return lambda: [each for each in log.messages if "by position" in each]


def read(prefix, options, pairs, route="saver", vocabulary=None):
    """For each writer and reader, the rows of all ids."""
    with fresh_graph(options), new_session() as session:
        rows, loads, feeds = [], [], {}
        for number, (writer, reader) in enumerate(pairs):
            name, old = f"t{number}", name_of(writer)
            rows.append(look_up(name, *reader, initializer=tf.zeros_initializer()))
            parts = tf.global_variables(name + "[/:]")
            if route == "saver":
                saver = tf.train.Saver({old: parts if reader[0] else parts[0]}).saver_def
                loads.append(saver.restore_op_name)
                feeds[saver.filename_tensor_name] = prefix
                continue
            if route == "init":
                tf.train.init_from_checkpoint(prefix, {old: name})
            else:
                words = {name: vocabulary} if route == "vocabulary" else None
                tf.train.warm_start(prefix, parts, words, {name: old})
            loads.append(tf.variables_initializer(parts))
        if options is not None and "exclude" not in options:
            assert_decisions([f"t{number}" for number in range(len(pairs))])
        session.run(loads, feeds)
        return [each.tolist() for each in session.run(rows)]


def stride(parts, way):
    return parts if way == "mod" and parts else 1


def outcome(source, writer, reader):
    """What docs/checkpoints.md promises."""
    if source == "bare" or (reader[1] in ("gather", "allowing") and not reader[0]):
        return "stock"
    trained, asked = (way if way == "mod" else "div" for _, way in (writer, reader))
    if source == "dynamic":
        return "id" if trained == asked or stride(*writer) == stride(*reader) else "error"
    if writer[1] == "gather":
        return "stock"
    is_hidden = writer[0] is None and source != "converted"
    return "id" if trained == asked or is_hidden else "stock"


@pytest.mark.parametrize(
    ("source", "route", "count"),
    [
        ("dynamic", "saver", 16),
        ("dynamic", "init", 4),
        ("dynamic", "vocabulary", 6),
        ("meta", "saver", 10),
        ("meta", "warm_start", 4),
        ("meta", "vocabulary", 4),
        ("bare", "saver", 4),
        ("bare", "vocabulary", 3),
        ("v1", "saver", 2),
        ("converted", "init", 3),
    ],
)
def test_any_writer_and_reader_get_stocks_rows_unless_more_is_known(
    saved, vocabulary, source, route, count
):
    every = list(itertools.product(WRITERS, READERS))
    picked = np.random.default_rng(list((source + route).encode())).permutation(len(every))
    # Two that stock scrambles, in every sample.
    pairs = [((3, "mod"), (2, "mod")), ((4, "mod"), (None, "mod"))]
    pairs += [every[each] for each in picked[:count]]
    refused = [pair for pair in pairs if outcome(source, *pair) == "error"]
    for pair in refused[:2]:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"TableOptions\(reshard="):
            read(saved[source], {}, [pair], route, vocabulary)
    pairs = [pair for pair in pairs if pair not in refused]
    stock = read(saved["meta"], None, pairs, route, vocabulary)
    by_id = (BY_ID[::-1] if route == "vocabulary" else BY_ID).tolist()
    assert by_id not in stock[:2]
    for pair, expected, rows in zip(
        pairs, stock, read(saved[source], {}, pairs, route, vocabulary)
    ):
        assert rows == (by_id if outcome(source, *pair) == "id" else expected), pair


PAIRS = [((3, "mod"), each) for each in [(2, "mod"), (2, "div"), (3, "div"), (None, "gather")]]


@pytest.mark.parametrize("source", ["dynamic", "bare"])
def test_the_option_decides(saved, source, warnings):
    assert read(saved[source], options_with("mod"), PAIRS) == [BY_ID.tolist()] * len(PAIRS)
    assert read(saved[source], options_with("never"), PAIRS) == read(saved["bare"], None, PAIRS)
    assert not warnings()


@pytest.mark.parametrize("source", ["dynamic", "meta"])
def test_what_a_checkpoint_records_outranks_the_options_strategy(saved, source):
    pairs = [((3, "div"), (2, "mod"))]
    assert read(saved[source], options_with("mod"), pairs) == [BY_ID.tolist()]


def test_a_static_variable_goes_by_id_only_from_a_table_that_it_looks_up_alike(saved):
    static, stock = {"exclude": "t"}, read(saved["meta"], None, PAIRS)
    assert read(saved["meta"], static, PAIRS) == stock
    assert read(saved["dynamic"], static, PAIRS[::3]) == [BY_ID.tolist(), stock[3]]
    with pytest.raises(tf.errors.FailedPreconditionError, match="reshard='mod'"):
        read(saved["dynamic"], static, PAIRS[1:2])


@pytest.mark.parametrize(
    ("source", "writer", "reader", "lines"),
    [
        ("bare", (3, "mod"), (2, "mod"), 1),
        ("bare", (3, "mod"), (3, "mod"), 0),
        ("meta", (3, "mod"), (2, "div"), 1),
        ("meta", (3, "div"), (None, "gather"), 0),
        ("meta", (3, "mod"), (2, "mod"), 0),
        ("dynamic", (3, "mod"), (None, "gather"), 1),
    ],
)
def test_one_line_is_logged_if_rows_may_have_moved(saved, warnings, source, writer, reader, lines):
    read(saved[source], {}, [(writer, reader)])
    assert len(warnings()) == lines
    assert all("'t0' (partitions: 3 saved" in each and "\n" not in each for each in warnings())


@pytest.mark.parametrize("meta", ["no lookup", "not trained", "left over", "damaged"])
def test_a_checkpoint_that_a_script_rewrote_restores_as_in_stock(saved, tmp_path, meta):
    with fresh_graph(None), new_session() as session:
        copy = tf.Variable(tf.train.load_variable(saved["meta"], "3_mod"), name="3_mod")
        if meta == "not trained":
            tf.nn.embedding_lookup(copy, IDS)
        session.run(copy.initializer)
        prefix = tf.train.Saver().save(session, str(tmp_path / "copy"))
    if meta == "left over":
        shutil.copy(saved["meta"] + ".meta", prefix + ".meta")
    if meta == "damaged":
        (tmp_path / "copy.meta").write_bytes(b"\xff" * 9)
    assert read(prefix, {}, [((3, "mod"), (3, "mod"))]) == [BY_ID.tolist()]


@pytest.mark.parametrize(("hashed", "cause"), [(True, "without hash buckets"), (False, "id 50")])
def test_keys_that_have_no_position_are_not_dropped(tmp_path, hashed, cause):
    def ids():
        return tf.strings.to_hash_bucket_fast(["a"], ROWS) if hashed else [50]

    with fresh_graph({}), new_session() as session:
        rows = tf.nn.embedding_lookup(make_table(shape=(ROWS, 1)), ids())
        step = tf.train.GradientDescentOptimizer(1).minimize(tf.reduce_sum(rows))
        session.run(tf.global_variables_initializer())
        session.run(step)
        prefix = tf.train.Saver().save(session, str(tmp_path / "model"))
    with fresh_graph({}), new_session() as session:
        tf.gather(make_table(shape=(ROWS, 1), parts=None), ids())
        with pytest.raises(tf.errors.FailedPreconditionError, match=cause):
            tf.train.Saver().restore(session, prefix)


def test_an_optimizer_that_gathers_rows_does_not_hide_the_strategy(saved):
    with fresh_graph({}), new_session() as session:
        rows = look_up("3_mod", 2, "mod")
        saver = tf.train.Saver()
        for gradient, part in tf.train.MomentumOptimizer(1, 0).compute_gradients(rows):
            tf.scatter_sub(part, gradient.indices, tf.gather(part, gradient.indices))
        saver.restore(session, saved["dynamic"])
        assert_decisions(["3_mod"])
        assert session.run(rows).tolist() == BY_ID.tolist()


def test_slots_that_cannot_follow_their_rows_are_refused(tmp_path):
    def build(way):
        rows = look_up("table", 3, way)
        tf.keras.optimizers.legacy.Adagrad().get_updates(rows, tf.trainable_variables())
        return tf.train.Saver()

    with fresh_graph(None), new_session() as session:
        saver = build("mod")
        session.run(tf.global_variables_initializer())
        prefix = saver.save(session, str(tmp_path / "model"))
    refused = pytest.raises(tf.errors.FailedPreconditionError, match="Restore only the weights")
    with fresh_graph(options_with("mod")), new_session() as session, refused:
        build("div").restore(session, prefix)


def test_an_export_refuses_a_further_graph_that_looks_a_table_up_in_another_way(saved, tmp_path):
    with fresh_graph({}), new_session() as session:
        look_up("3_mod", 3, "mod")
        tf.train.Saver().restore(session, saved["dynamic"])
        builder = tf.saved_model.Builder(str(tmp_path / "export"))
        builder.add_meta_graph_and_variables(session, ["first"])
        with tf.Graph().as_default():
            look_up("3_mod", None, "gather")
            builder.add_meta_graph(["second"])
        with pytest.raises(ExportError, match=r"\['second'\] does not look '3_mod' up as it was"):
            builder.save()
