"""A table with just its declared rows is saved as stock TensorFlow would save the variable."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    DECLARED,
    WORDS,
    assert_same_future,
    files_in,
    forms_in,
    running,
    stock,
    swapped,
    tensors_in,
    trained_checkpoint,
    write_tensors,
)
from harness import DIM, ROWS, fresh_graph, make_table

import tfra_compat
from tfra_compat.checkpoints import Checkpoint, Level
from tfra_compat.cli import main

# Each of its partitions is more than one chunk.
LARGE = {"shape": (20_001, 64), "parts": 2}
SOME = [0, 1, 2, 77, 9_999, 10_000, 10_001, 20_000]


def adam():
    return tf.train.AdamOptimizer(0.1)


def keras_adagrad():
    return tf.keras.optimizers.legacy.Adagrad(0.1)


@pytest.mark.parametrize(
    ("model", "ids"),
    [
        ({"hashed": True}, WORDS),
        ({"strategy": "div", "optimizer": adam, "ref_variables": True}, DECLARED),
        ({"parts": None, "shape": (ROWS, 2, 3), "dtype": tf.float64}, DECLARED),
        ({**LARGE, "optimizer": adam}, SOME),
    ],
)
def test_plain_tensorflow_resumes_a_trial_that_kept_its_buckets(tmp_path, model, ids):
    start, _ = trained_checkpoint(tmp_path / "start", stock(**model), ids)
    with swapped({"keep_buckets": True}, **model) as job:
        prefix = job.restore(start).train(ids[::2], ids[:3]).save(tmp_path / "trial")
        expected = job.future(ids)
    assert set(forms_in(prefix)) == {"stock"}
    assert tf.train.list_variables(prefix) == tf.train.list_variables(start)
    assert len(tf.io.gfile.glob(prefix + ".data-00000-of-00001")) == 1
    with stock(**model) as job:
        assert_same_future(job.restore(prefix).future(ids), expected, exact=False)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_plain_tensorflow_reads_partitions_of_16_bits(tmp_path, dtype):
    model = {"dtype": dtype, "optimizer": lambda: tf.train.GradientDescentOptimizer(0.1)}
    prefix, expected = trained_checkpoint(tmp_path, swapped(**model), DECLARED)
    with stock(**model) as job:
        np.testing.assert_array_equal(job.restore(prefix).read(DECLARED), expected["rows"])


def test_a_small_table_needs_no_row_of_its_own(tmp_path):
    model = {"initializer": tf.constant_initializer(0.25)}
    with swapped(**model) as job:
        size = tfra_compat.table(job.table).size()
        prefix = job.initialize().train([1, 5]).save(tmp_path)
        expected = job.future(DECLARED)
        assert job.restore(prefix).session.run(size) == 2
    with stock(**model) as job:
        assert_same_future(job.restore(prefix).future(DECLARED), expected, exact=False)


def test_a_removed_row_goes_back_to_its_initial_value_after_a_restore(tmp_path):
    with swapped() as job:
        remove = tfra_compat.table(job.table).remove([4])
        initial = job.initialize().read([4])
        prefix = job.train([4]).save(tmp_path)
        assert not np.array_equal(job.restore(prefix).read([4]), initial)
        job.session.run(remove)
        np.testing.assert_array_equal(job.read([4]), initial)


@pytest.mark.parametrize("parts", [None, 3])
def test_a_large_table_restores_into_other_partitions_and_hashes(tmp_path, parts):
    start, _ = trained_checkpoint(tmp_path / "start", stock(hashed=True, **LARGE), SOME)
    with swapped({"keep_buckets": True}, hashed=True, **LARGE) as job:
        prefix = job.restore(start).save(tmp_path / "trial")
        expected = job.future(SOME)
    with swapped(hashed=True, **{**LARGE, "parts": parts}) as job:
        assert_same_future(job.restore(prefix).future(SOME), expected)
        assert set(forms_in(job.save(tmp_path / "trial"))) == {"keyed"}
    assert tf.io.gfile.exists(f"{tmp_path}/trial/tfra_compat_kept/buckets-model.ckpt-3/checkpoint")


def test_each_partition_decides_for_itself_and_stock_loads_no_part(tmp_path, capsys):
    with swapped() as job:
        whole = job.initialize().train([1, 2]).save(tmp_path / "whole")
        prefix = job.train([ROWS + 1]).save(tmp_path / "mixed")
        expected = job.future([*DECLARED, ROWS + 1])
    assert forms_in(prefix) == forms_in(prefix, "table/Adagrad") == ["stock", "keyed", "stock"]
    with swapped(parts=2) as job:
        assert_same_future(job.restore(prefix).future([*DECLARED, ROWS + 1]), expected)
        with pytest.raises(tf.errors.FailedPreconditionError, match="outside its 23 declared"):
            tf.train.load_variable(prefix, "table")
    for parts in (3, None):
        with stock(parts=parts) as job, pytest.raises(tf.errors.OpError, match="sufficient slices"):
            job.restore(prefix)
    for path, form in [(whole, "stock"), (prefix, "mixed")]:
        assert main(["inspect", path, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert [each["form"] for each in report["tables"]] == [form]
        assert report["static"] == ["global_step", "scale", "scale/Adagrad"]
        assert main(["inspect", path]) == 0
        assert ("Stock TensorFlow reads" in capsys.readouterr().out) == (form == "stock")


def test_the_slots_of_a_keras_optimizer_stay_whole_variables(tmp_path):
    values = []
    for options in (None, {}):
        with fresh_graph(options), tf.Session() as session:
            table = make_table(initializer=tf.ones_initializer())
            loss = tf.reduce_sum(tf.nn.embedding_lookup(table, [1, 5, 22]))
            step = keras_adagrad().get_updates(loss, list(table))
            session.run(tf.global_variables_initializer())
            session.run(step)
            prefix = tf.train.Saver().save(session, f"{tmp_path}/{len(values)}")
        assert len(Checkpoint(prefix).table_names) == (0 if options is None else 4)
        values.append(tensors_in(prefix))
    assert values[0].keys() == values[1].keys()
    for name, value in values[0].items():
        np.testing.assert_allclose(values[1][name], value, rtol=1e-6)
        assert np.shape(values[1][name]) == np.shape(value)


def test_strings_and_iterators_are_saved_beside_a_table(tmp_path):
    with swapped() as job:
        text = tf.Variable([["", "ünï"], ["a" * 300, "\0"]], name="text")
        iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(9).shuffle(4, seed=1))
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        saver, item = tf.train.Saver([*tf.global_variables(), saveable]), iterator.get_next()
        job.initialize().session.run(item)
        prefix = job.save(tmp_path, saver)
        expected = [job.session.run(item) for _ in range(8)]
        saver.restore(job.session, prefix)
        assert [job.session.run(item) for _ in range(8)] == expected
        value = job.session.run(text)
    np.testing.assert_array_equal(tf.train.load_variable(prefix, "text"), value)
    assert not tf.io.gfile.glob("ram://tfra_compat*")


def test_a_stock_program_that_rewrites_the_tensor_leaves_no_stale_row(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, swapped(parts=None), DECLARED)
    tensors = tensors_in(prefix)
    write_tensors(prefix, {**tensors, "table": tensors["table"] + 1})
    assert not Checkpoint(prefix).table_names
    with swapped(parts=None) as job:
        np.testing.assert_array_equal(job.restore(prefix).read(DECLARED), expected["rows"] + 1)


def test_a_migrated_table_is_no_larger_than_stocks_and_saves_the_same_bytes_again(tmp_path):
    start, _ = trained_checkpoint(tmp_path / "start", stock(**LARGE), SOME)
    for source, folder in [(start, "first"), (f"{tmp_path}/first/model.ckpt-3", "second")]:
        with swapped(**LARGE) as job:
            shards = Checkpoint(job.restore(source).save(tmp_path / folder)).table("table").shards
        assert [list(each.rows.values()) for each in shards] == [[10_001, 0], [10_000, 0]]
    data = "model.ckpt-3.data-00000-of-00001"
    first, pools = files_in(tmp_path / "first"), 2 * 4 * 2**16
    assert first == files_in(tmp_path / "second")
    assert len(first[data]) < len(files_in(tmp_path / "start")[data]) + pools + 1000


@pytest.mark.parametrize("sharded", [False, True])
def test_a_save_during_training_holds_each_row_with_its_slot(tmp_path, sharded):
    rows, done, trains = 40_000, threading.Event(), threading.Event()
    with fresh_graph({}), tf.Session() as session:
        table = make_table(shape=(rows, 32), parts=2, initializer=tf.zeros_initializer())
        ids = tf.placeholder(tf.int64, [None])
        loss = tf.reduce_sum(tf.nn.embedding_lookup(table, ids))
        step = tf.train.MomentumOptimizer(1.0, 1.0).minimize(loss)
        saver = tf.train.Saver(sharded=sharded, max_to_keep=1)
        session.run(tf.global_variables_initializer())
        session.run(step, {ids: np.arange(rows)})

        def train():
            while not done.is_set():
                session.run(step, {ids: np.arange(0, rows, 51)})
                trains.set()

        with ThreadPoolExecutor() as pool:
            trainer = pool.submit(train)
            try:
                assert trains.wait(60)
                # Until a step has come between the weights and the slot.
                for _ in range(100):
                    prefix = saver.save(session, f"{tmp_path}/model", write_meta_graph=False)
                    n = tf.train.load_variable(prefix, "table/Momentum")
                    weights = tf.train.load_variable(prefix, "table")
                    np.testing.assert_array_equal(weights, -n * (n + 1) / 2)
                    if len(data_files := tf.io.gfile.glob(prefix + ".data-*")) > 1:
                        break
            finally:
                done.set()
        trainer.result()
        assert len(data_files) == 2 and forms_in(prefix) == ["stock"] * 2 and n.max() > 1
        saver.restore(session, prefix)
        np.testing.assert_array_equal(session.run(tf.concat(list(table), 0)), weights)


def test_a_policy_goes_on_where_it_was(tmp_path):
    options = {"tables": {"table": tfra_compat.TableOptions(max_rows=4, admit_after=2)}}
    with running(options, parts=None) as job:
        prefix = job.initialize().train([3, 1], [3, 1], [2, 9, 5], [9, 2], [3]).save(tmp_path)
        expected = job.train([5]).read(DECLARED)
    (shard,) = Checkpoint(prefix).table("table").shards
    assert shard.is_stock and shard.rows[Level.OWN] == 4
    assert tensors_in(prefix)["table"].shape == (ROWS, DIM)
    with running(options, parts=None) as job:
        keys = tfra_compat.table(job.table).export()[0]
        np.testing.assert_array_equal(job.restore(prefix).train([5]).read(DECLARED), expected)
        assert job.session.run(keys).tolist() == [2, 3, 5, 9]
