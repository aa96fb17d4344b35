"""A checkpoint with fewer rows than the table declares."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    DECLARED,
    WORDS,
    assert_same_future,
    in_form,
    running,
    stock,
    swapped,
    trained_checkpoint,
)
from harness import DIM, ROWS, fresh_graph, make_table

import tfra_compat

MORE = (40, DIM)


@pytest.mark.parametrize("strategy", ["mod", "div"])
@pytest.mark.parametrize("form", ["static", "stock", "keyed"])
def test_each_id_keeps_its_row_and_its_slot(tmp_path, log, strategy, form):
    job = running(None if form == "static" else {}, strategy=strategy)
    prefix, expected = trained_checkpoint(tmp_path, job, DECLARED)
    if form != "static":
        in_form(form, prefix)
    for parts, rows in [(3, ROWS + 1), (2, 10**9)]:
        with swapped(shape=(rows, DIM), strategy=strategy, parts=parts) as job:
            new = job.restore(prefix).read([rows - 1])
            assert_same_future(job.future(DECLARED), expected, exact=form != "static")
            assert new.all() and not np.isin(new, job.read(DECLARED)).all()
            trained = job.train([rows - 1]).read([*DECLARED, rows - 1])
            assert np.isfinite(trained).all() and (trained[-1] != new).all()
            job.restore(job.save(tmp_path / str(parts)))
            np.testing.assert_array_equal(job.read([*DECLARED, rows - 1]), trained)
    assert f"declares 24 rows, and {prefix!r} has 23" in log.text


def test_ids_beyond_the_old_size_keep_their_rows_and_a_policy_its_hold(tmp_path):
    options = {"tables": {"table": tfra_compat.TableOptions(max_rows=3)}}
    with swapped(options, parts=None) as job:
        prefix = job.initialize().train([1], [30], [1000]).save(tmp_path)
        expected = job.read([*DECLARED, 30, 1000])
    with swapped(options, parts=None, shape=MORE) as job:
        np.testing.assert_array_equal(job.restore(prefix).read([*DECLARED, 30, 1000]), expected)
        assert (job.train([35]).read([1]) != expected[1]).all()


def test_the_checkpoint_from_before_is_kept_because_a_table_cannot_shrink(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, swapped(), DECLARED)
    for _ in range(2):
        with swapped(shape=MORE) as job:
            assert job.restore(prefix).save(tmp_path) == prefix
    (kept,) = (tmp_path / "tfra_compat_kept").iterdir()
    assert kept.name == "smaller-model.ckpt-3"
    with swapped() as job:
        assert_same_future(job.restore(tf.train.latest_checkpoint(kept)).future(DECLARED), expected)


@pytest.mark.parametrize("options", [None, {}])
def test_new_ids_start_from_the_initializer_where_the_old_ones_were_pretrained(tmp_path, options):
    rows = np.float32(np.arange(ROWS * DIM).reshape(ROWS, DIM)) / 100
    job = running(options, shape=None, parts=None, initializer=rows)
    prefix, expected = trained_checkpoint(tmp_path, job, DECLARED)
    with swapped(shape=MORE, initializer=tf.constant_initializer(0.25)) as job:
        np.testing.assert_array_equal(job.restore(prefix).read([ROWS, 39]), 0.25)
        assert_same_future(job.future(DECLARED), expected, exact=options is not None)


def test_a_large_migrated_table_grows(tmp_path):
    ids = [0, 1, 9_999, 10_000, 19_999]
    start, _ = trained_checkpoint(tmp_path / "start", stock(shape=(20_000, 64), parts=2), ids)
    with swapped(shape=(20_000, 64), parts=2) as job:
        prefix = in_form("stock", job.restore(start).save(tmp_path / "swapped"))
        rows, expected = job.read(np.arange(20_000)), job.future(ids)
    with swapped(shape=(21_000, 64), parts=2) as job:
        np.testing.assert_array_equal(job.restore(prefix).read(np.arange(20_000)), rows)
        assert_same_future(job.future(ids), expected)


@pytest.mark.parametrize(
    ("saved", "options"),
    [(None, {}), ({}, {}), (None, {"keep_buckets": True}), ({"keep_buckets": True},) * 2],
)
def test_a_hashed_table_need_not_grow(tmp_path, saved, options):
    prefix, _ = trained_checkpoint(tmp_path, running(saved, hashed=True), WORDS)
    refused = pytest.raises(tf.errors.InvalidArgumentError, match="need not grow any more")
    with swapped(options, hashed=True, shape=MORE) as job, refused:
        job.restore(prefix)


def in_dataset(function):
    def ids_of(values):
        dataset = tf.data.Dataset.from_tensors(values).map(function)
        return tf.data.make_initializable_iterator(dataset).get_next()

    return ids_of


def words(ids):
    vocabulary = tf.lookup.KeyValueTensorInitializer(["1", "2"], np.int64([0, 1]))
    return tf.lookup.StaticHashTable(vocabulary, 0).lookup(tf.as_string(ids))


def hashes(ids):
    return tf.strings.to_hash_bucket_fast(tf.as_string(ids), MORE[0])


def in_queue(function):
    return lambda ids: tf.train.batch([tf.reshape(function(ids), [ROWS])], 2)


def staged(ids):
    tf.raw_ops.Stage(values=[ids, hashes(ids)], shared_name="area")
    return tf.raw_ops.Unstage(dtypes=[tf.int64] * 2, shared_name="area")[1]


def floats(ids):
    return tf.cast(ids, tf.float32)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    prefix, future = trained_checkpoint(folder, swapped(parts=None), DECLARED)
    return prefix, future["rows"]


def restored_rows(prefix, ids_of, options=None, **table):
    with fresh_graph(options or {}), tf.Session() as session:
        variable = make_table(**{"shape": MORE, "parts": None, **table})
        ids = tf.placeholder_with_default(np.int64(DECLARED), [None])
        tf.nn.embedding_lookup(variable, ids_of(ids))
        rows = tf.nn.embedding_lookup(variable, ids)
        tf.train.Saver().restore(session, prefix)
        return session.run(rows)


@pytest.mark.parametrize(
    ("ids_of", "message"),
    [
        (lambda ids: ids + 17, "changed their meaning"),
        (lambda ids: ids * 2, "changed their meaning"),
        (words, "VocabInfo"),
        (tf.function(lambda ids: ids + 17), "changed their meaning"),
        (lambda ids: tf.abs(words(ids)), "VocabInfo"),
        (lambda ids: ids % MORE[0], "need not grow"),
        (lambda ids: tf.bitwise.bitwise_and(ids, 31), "need not grow"),
        (lambda ids: tf.cast(floats(hashes(ids)), tf.int64), "need not grow"),
        (lambda ids: tf.cast(tf.floor(floats(ids) / 0.6), tf.int64), "changed their meaning"),
        (lambda ids: tf.histogram_fixed_width_bins(floats(ids), [0.0, 23.0], 40), "their meaning"),
        (in_queue(hashes), "need not grow"),
        (in_queue(words), "VocabInfo"),
        (staged, "need not grow"),
        (in_dataset(hashes), "need not grow"),
        (in_dataset(lambda ids: ids + 17), "changed their meaning"),
    ],
)
def test_ids_that_the_graph_numbers_may_have_moved(small, ids_of, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        restored_rows(small[0], ids_of)


@pytest.mark.parametrize(
    "ids_of",
    [
        lambda ids: ids * tf.cast(ids > 0, tf.int64),
        tf.function(tf.abs),
        lambda ids: tf.cast(floats(ids), tf.int64),
        lambda ids: tf.argmax(floats(ids)[:, None] * [1.0, 2.0], 1),
        in_queue(tf.identity),
        in_dataset(lambda ids: tf.reshape(ids, [1, -1])),
    ],
)
def test_ids_that_are_only_moved_or_masked_have_not(small, ids_of):
    np.testing.assert_array_equal(restored_rows(small[0], ids_of), small[1])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"shape": (ROWS - 1, DIM)}, "not shrink"),
        ({"shape": None, "initializer": np.float32(np.arange(160).reshape(MORE))}, "VocabInfo"),
        (
            {"options": {"tables": {"table": tfra_compat.TableOptions(reshard="never")}}},
            "positions",
        ),
    ],
)
def test_other_changes_of_size_are_refused(small, other, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        restored_rows(small[0], tf.identity, **other)


def test_static_partitions_of_unknown_order_are_refused(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, stock(), DECLARED)
    tf.io.gfile.remove(prefix + ".meta")
    with pytest.raises(tf.errors.FailedPreconditionError, match="reshard='mod'"):
        restored_rows(prefix, tf.identity)
    options = {"tables": {"table": tfra_compat.TableOptions(reshard="mod")}}
    np.testing.assert_array_equal(restored_rows(prefix, tf.identity, options), expected["rows"])


def test_a_canned_estimator_resumes_with_a_larger_identity_column(tmp_path):
    def estimator(rows):
        ids = tf.feature_column.categorical_column_with_identity("item", rows, default_value=0)
        return tf.estimator.DNNRegressor(
            [4], [tf.feature_column.embedding_column(ids, DIM)], folder
        )

    def batch():
        return {"item": tf.constant(DECLARED)[:, None]}, tf.range(ROWS, dtype=tf.float32)

    folder = str(tmp_path)
    with fresh_graph(None):
        expected = estimator(ROWS).train(batch, steps=2).evaluate(batch, steps=1)["loss"]
    with fresh_graph({}):
        larger = estimator(MORE[0])
        np.testing.assert_allclose(larger.evaluate(batch, steps=1)["loss"], expected, rtol=1e-6)
        assert larger.train(batch, steps=2).evaluate(batch, steps=1)["loss"] < expected
