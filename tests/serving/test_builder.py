"""What an export holds, where it is placed, and when it is refused."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
    table_of,
)
from harness.exports import (
    ServingError,
    as_arrays,
    assert_identical,
    nodes_of,
    prefix_of,
    read_export,
    simple_save,
    variables_of,
)
from tensorflow.python.framework import kernels, op_def_registry

import tfra_compat
from tfra_compat import TableOptions

WORDS = np.array([f"word {number}" for number in range(60)])


class Model:
    """Hashed words, a table and a dense layer."""

    def __init__(self, parts=2, rows=ROWS):
        self.words = tf.placeholder(tf.string, [None], "words")
        self.ids = tf.strings.to_hash_bucket_fast(self.words, rows)
        self.table = make_table(shape=[rows, DIM], parts=parts)
        self.rows = tf.nn.embedding_lookup(self.table, self.ids, name="rows")
        self.scores = tf.identity(tf.layers.dense(self.rows, 1), "scores")
        self.signature = {"words": self.words}, {"scores": self.scores}

    def train(self, optimizer=None, target=""):
        self.step = minimize(loss_of(self.scores), optimizer)
        session = initialized_session(target)
        session.run(self.step, {self.words: WORDS[:40]})
        assert_decisions(collision_free=["table"])
        self.expected = [session.run(self.signature[1], {self.words: WORDS})]
        return session

    def signatures(self):
        return {"serving_default": tf.saved_model.predict_signature_def(*self.signature)}


@pytest.fixture(autouse=True)
def installed(default_graph):
    with fresh_graph({}):
        yield


@pytest.mark.parametrize("optimizer", [tf.train.AdamOptimizer, tf.train.MomentumOptimizer])
def test_a_training_session_leaves_its_optimizer_behind(optimizer, consumer, tmp_path):
    model = Model()
    tf.summary.histogram("table", model.table)
    tf.summary.scalar("sparsity", tf.nn.zero_fraction(model.table))
    tfra_compat.table(model.table).size()
    tf.train.Saver()
    with model.train(optimizer(0.1, 0.9, name="Slot")) as session:
        simple_save(session, tmp_path, *model.signature)
        assert_identical([session.run(model.signature[1], {model.words: WORDS})], model.expected)
    assert [name for name in variables_of(tmp_path) if "Slot" in name] == []
    assert sorted(each.name for each in tmp_path.glob("variables/*") if each.is_dir()) == []
    for route in (consumer.v1_loader, consumer.v2_loader, consumer.saved_again):
        assert_close(route(tmp_path, [{"words": WORDS}]), model.expected)


def test_names_keep_their_value_or_are_gone(consumer, tmp_path):
    words = tf.placeholder(tf.string, [None], "words")
    ids = tf.strings.to_hash_bucket_fast(words, ROWS, name="ids")
    unique, positions = tf.unique(ids, name="unique")
    tf.gather(tf.nn.embedding_lookup(make_table(), unique), positions, name="rows")
    with initialized_session() as session, as_arrays():
        assert_decisions(collision_free=["table"])
        expected = session.run("rows:0", {words: WORDS})
        builder = tf.saved_model.Builder(str(tmp_path))
        builder.add_meta_graph_and_variables(session, ["serve"])
        builder.save(as_text=True)
        builder.save()
        builder.add_meta_graph(["late"])
        with pytest.raises(ValueError, match="add every meta graph before saving"):
            builder.save()
    assert_identical(consumer.by_name(tmp_path, "rows:0", {"words:0": WORDS}), expected)
    with pytest.raises(ServingError, match="does not exist"):
        consumer.by_name(tmp_path, "rows:0", {"words:0": WORDS, "ids:0": [0] * len(WORDS)})
    for name in ("unique:0", "table/part_0/Read/ReadVariableOp:0"):
        with pytest.raises(ServingError, match="does not exist"):
            consumer.by_name(tmp_path, name, {"words:0": WORDS})


def test_a_second_meta_graph_with_other_partitions(consumer, tmp_path):
    model, builder = Model(), tf.saved_model.Builder(str(tmp_path))
    with model.train() as session:
        builder.add_meta_graph_and_variables(session, ["serve"], model.signatures())
    with tf.Graph().as_default():
        builder.add_meta_graph(["other"], Model(parts=5).signatures())
    builder.save()
    for tag in ("serve", "other"):
        assert_close(consumer.v1_loader(tmp_path, [{"words": WORDS}], tags=[tag]), model.expected)


@pytest.mark.parametrize("clear_devices", [False, True])
def test_tables_stay_on_the_host_and_forget_the_cluster(clear_devices, consumer, tmp_path):
    server = tf.train.Server({"ps": ["localhost:0"]})
    with tf.device("/job:ps/task:0"):
        model = Model()
    with model.train(target=server.target) as session:
        builder = tf.saved_model.Builder(str(tmp_path))
        builder.add_meta_graph_and_variables(
            session, ["serve"], model.signatures(), clear_devices=clear_devices
        )
        builder.save()
    assert not any("job" in node.device or "task" in node.device for node in nodes_of(tmp_path))
    arrays = [n for n in nodes_of(tmp_path) if n.op == "VarHandleOp" and "table" in n.name]
    arrays = [node for node in arrays if not node.name.endswith("/tripwire")]
    reads = [node for node in nodes_of(tmp_path) if node.op == "ResourceGather"]
    assert arrays
    assert {node.device for node in arrays + reads} == {"/device:CPU:0"}
    # The wheel registers its GPU kernels on any host. A loader that drops devices finds none.
    elsewhere = {
        dtype
        for kernel in kernels.get_registered_kernels_for_op("VarHandleOp").kernel
        for constraint in kernel.constraint
        for dtype in constraint.allowed_values.list.type
        if kernel.device_type in ("GPU", "DEFAULT")
    }
    assert elsewhere.isdisjoint(node.attr["dtype"].type for node in arrays)
    assert_close(consumer.v1_loader(tmp_path, [{"words": WORDS}]), model.expected)


def test_lookup_tables_and_assets_are_kept(consumer, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(WORDS[:ROWS]))
    words = tf.placeholder(tf.string, [None])
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), 0
    )
    boosts = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 1.0)
    rows = tf.nn.embedding_lookup(make_table(), vocabulary.lookup(words))
    rows *= boosts.lookup(words)[:, None]
    with initialized_session() as session:
        session.run(boosts.insert(WORDS[:1], [7.0]))
        assert_decisions(["table"])
        expected = [{"rows": session.run(rows, {words: WORDS})}]
        simple_save(session, tmp_path / "export", {"words": words}, {"rows": rows})
    (tmp_path / "words.txt").unlink()
    assert_identical(consumer.v1_loader(tmp_path / "export", [{"words": WORDS}]), expected)


@pytest.mark.parametrize("form", [contextlib.nullcontext, as_arrays])
def test_neither_an_initial_value_nor_an_incremental_base_is_left(form, consumer, tmp_path):
    values = distinct_rows(5000, 16)
    with fresh_graph({"incremental_saves": True}, ref_variables=True):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(table_of(values, parts=2), ids, "div")
        minimize(loss_of(rows))
        with initialized_session() as session, form():
            assert_decisions(["table"])
            simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
    size = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert size < 1.3 * values.nbytes
    assert_identical(consumer.v1_loader(tmp_path, [{"ids": range(5000)}]), [{"rows": values}])


def test_an_export_with_no_table_is_stock_s(tmp_path):
    for name, install in (("stock", None), ("patched", {"exclude": "table"})):
        with fresh_graph(install):
            model = Model()
            with initialized_session() as session:
                simple_save(session, tmp_path / name, *model.signature)
    stock, patched = (tmp_path / "stock", tmp_path / "patched")
    assert [node.name for node in nodes_of(patched)] == [node.name for node in nodes_of(stock)]
    assert variables_of(patched) == variables_of(stock)


def test_an_export_is_not_swapped_again(tmp_path):
    model = Model()
    with model.train() as session:
        simple_save(session, tmp_path, *model.signature)
    with fresh_graph({"strict": True}), tf.Session() as session:
        tf.saved_model.loader.load(session, ["serve"], str(tmp_path))
        assert_close([{"scores": session.run("scores:0", {"words:0": WORDS})}], model.expected)
        assert_decisions()


def test_a_table_saved_under_another_name(consumer, tmp_path):
    model = Model()
    dense = {each.op.name: each for each in tf.global_variables("dense")}
    saver = tf.train.Saver({"any name: at all": model.table, **dense})
    with model.train() as session:
        builder = tf.saved_model.Builder(str(tmp_path))
        builder.add_meta_graph_and_variables(session, ["serve"], model.signatures(), saver=saver)
        builder.save()
    assert_close(consumer.v1_loader(tmp_path, [{"words": WORDS}]), model.expected)
    assert read_export(tmp_path).meta_graphs[0].saver_def == saver.saver_def
    assert dict(tf.train.list_variables(prefix_of(tmp_path)))["any name: at all"] == [ROWS, DIM]


@pytest.mark.parametrize("strips", [False, True])
def test_default_attributes_are_stripped_on_request(strips, consumer, tmp_path):
    model, builder = Model(), tf.saved_model.Builder(str(tmp_path))
    looped = tf.map_fn(lambda ids: tf.nn.embedding_lookup(model.table, ids), model.ids, tf.float32)
    model.signature[1]["looped"] = looped
    with model.train() as session:
        builder.add_meta_graph_and_variables(
            session, ["serve"], model.signatures(), strip_default_attrs=strips
        )
        builder.save()
    defaults = [
        (node.name, attr.name)
        for node in nodes_of(tmp_path)
        for attr in op_def_registry.get(node.op).attr
        if attr.name in node.attr and node.attr[attr.name] == attr.default_value
    ]
    assert bool(defaults) != strips
    assert read_export(tmp_path).meta_graphs[0].meta_info_def.stripped_default_attrs == strips
    assert_close(consumer.v1_loader(tmp_path, [{"words": WORDS}]), model.expected)


def feeding_buckets(model, session, folder):
    simple_save(session, folder, {"ids": model.ids}, {"scores": model.scores})


def counting_rows(model, session, folder):
    simple_save(
        session, folder, model.signature[0], {"size": tfra_compat.table(model.table).size()}
    )


def reading_all_buckets(model, session, folder):
    simple_save(session, folder, model.signature[0], {"sum": tf.reduce_sum(model.table)})


def looking_up_plain_ids(model, session, folder):
    ids = tf.placeholder(tf.int64, [None])
    simple_save(session, folder, {"ids": ids}, {"rows": tf.nn.embedding_lookup(model.table, ids)})


def initialising_at_load(model, session, folder):
    tf.saved_model.simple_save(
        session, str(folder), *model.signature, tf.global_variables_initializer()
    )


def tagged_for_training(model, session, folder):
    builder = tf.saved_model.Builder(str(folder))
    builder.add_meta_graph_and_variables(session, ["train"])
    builder.save()


def with_another_shape(model, session, folder):
    builder = tf.saved_model.Builder(str(folder))
    builder.add_meta_graph_and_variables(session, ["serve"])
    with tf.Graph().as_default():
        builder.add_meta_graph(["other"], Model(rows=ROWS + 1).signatures())
    builder.save()


@pytest.mark.parametrize(
    ("export", "reason"),
    [
        (feeding_buckets, "feeds StringToHashBucketFast:0.*keep_buckets=True"),
        (counting_rows, "can only be looked up"),
        (reading_all_buckets, "needs all rows of 'table'.*without hash buckets"),
        (looking_up_plain_ids, "Placeholder.*no hashes"),
        (initialising_at_load, "main op"),
        (tagged_for_training, "is a training graph"),
        (with_another_shape, "declares 'table' as .*24"),
    ],
)
def test_a_refused_export_leaves_nothing(export, reason, tmp_path):
    model = Model()
    with model.train() as session:
        with pytest.raises(ValueError, match=f"cannot export: .*{reason}"):
            export(model, session, tmp_path / "export")
        assert_identical([session.run(model.signature[1], {model.words: WORDS})], model.expected)
    assert list(tmp_path.iterdir()) == []


def freeze(session, output):
    graph_def = session.graph.as_graph_def()
    return tf.graph_util.convert_variables_to_constants(session, graph_def, [output.op.name])


def test_freezing_a_session_with_wide_keys_is_refused():
    model = Model()
    with (
        model.train() as session,
        pytest.raises(ValueError, match=r"'table'.*drop \d+ keys.*Saved"),
    ):
        freeze(session, model.scores)


def test_freezing_a_session_with_negative_keys_is_refused():
    with fresh_graph({"tables": {"table": TableOptions(negative_ids=True)}}):
        ids = tf.sparse_placeholder(tf.int64, [None, None])
        rows = tf.nn.safe_embedding_lookup_sparse(make_table(), ids)
        with initialized_session() as session, pytest.raises(ValueError, match="negative ids"):
            freeze(session, rows)


@pytest.mark.parametrize("ref_variables", [False, True])
def test_freezing_a_session_that_kept_its_buckets(ref_variables):
    with fresh_graph({"keep_buckets": True}, ref_variables):
        model = Model()
        step = minimize(loss_of(model.scores))
        with initialized_session() as session:
            session.run(step, {model.words: WORDS[:9]})
            assert_decisions(["table"])
            expected = session.run(model.scores, {model.words: WORDS})
            graph_def = freeze(session, model.scores)
    with fresh_graph(), tf.Session() as session:
        tf.import_graph_def(graph_def, name="")
        assert_close(session.run("scores:0", {"words:0": WORDS}), expected)


def test_an_export_of_a_hashed_column_also_loads_under_install(tmp_path):
    with fresh_graph({}):
        words = tf.placeholder(tf.string, [None, 1])
        hashed = tf.feature_column.categorical_column_with_hash_bucket("words", 5)
        column = tf.feature_column.embedding_column(hashed, 2)
        rows, feeds = (
            tf.feature_column.input_layer({"words": words}, [column]),
            {words.name: [["a"]]},
        )
        with initialized_session() as session, as_arrays():
            expected = session.run(rows, feeds)
            assert [each.collision_free for each in tfra_compat.explain()] == [True]
            simple_save(session, tmp_path / "export", {"words": words}, {"rows": rows})
    with fresh_graph({}), tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(tmp_path / "export"))
        np.testing.assert_array_equal(session.run(rows.name, feeds), expected)
