"""Saving and restoring: any layout into any other, and every way of using a Saver."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    BEYOND,
    DECLARED,
    WORDS,
    assert_same_future,
    files_in,
    in_form,
    running,
    stock,
    swapped,
    trained_checkpoint,
)
from harness import DIM, ROWS, assert_decisions, fresh_graph

import tfra_compat

OPTIMIZERS = {
    "mod": lambda: tf.train.AdamOptimizer(0.1),
    "div": lambda: tf.train.FtrlOptimizer(0.1),
}


@pytest.mark.parametrize("strategy", ["mod", "div"])
@pytest.mark.parametrize("saved_parts", [None, 3])
def test_a_static_checkpoint_restores_into_any_shard_count(tmp_path, strategy, saved_parts):
    model = {"strategy": strategy, "optimizer": OPTIMIZERS[strategy]}
    prefix, expected = trained_checkpoint(tmp_path, stock(parts=saved_parts, **model), DECLARED)
    for parts in (None, 3, 5):
        with swapped(parts=parts, **model) as job:
            assert_same_future(job.restore(prefix).future(DECLARED), expected, exact=False)


def test_stock_scrambles_what_the_swap_reshards(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, stock(parts=3), DECLARED)
    with stock(parts=5) as job:
        assert not np.array_equal(job.restore(prefix).read(DECLARED), expected["rows"])


@pytest.mark.parametrize(
    ("model", "ids"),
    [
        ({"strategy": "mod"}, DECLARED + BEYOND),
        ({"strategy": "div", "shape": (10**6,)}, DECLARED + BEYOND),
        ({"hashed": True, "ref_variables": True}, WORDS),
        ({"shape": (ROWS, 2, 3), "dtype": tf.float64}, DECLARED),
    ],
)
def test_a_dynamic_checkpoint_restores_into_any_shard_count(tmp_path, model, ids):
    prefix, expected = trained_checkpoint(tmp_path, swapped(parts=3, **model), ids)
    for parts in (None, 3, 5):
        with swapped(parts=parts, **model) as job:
            assert_same_future(job.restore(prefix).future(ids), expected)


@pytest.mark.parametrize("hashed", [False, True])
def test_a_restored_table_saves_the_same_bytes(tmp_path, hashed):
    """Estimator saves over the checkpoint that it resumes from, which a kill would then tear."""
    prefix, _ = trained_checkpoint(tmp_path, swapped(hashed=hashed), np.arange(20_000))
    before = files_in(tmp_path)
    with swapped(hashed=hashed) as job:
        assert job.restore(prefix).save(tmp_path) == prefix
    assert files_in(tmp_path) == before


def test_restoring_takes_back_all_that_was_learned_since(tmp_path):
    with swapped() as job:
        size = tfra_compat.table(job.table).size()
        prefix = job.initialize().train([1, 2]).save(tmp_path)
        expected = job.future(DECLARED + BEYOND)
        assert job.restore(prefix).session.run(size) == 2
        assert_same_future(job.future(DECLARED + BEYOND), expected)


@pytest.mark.parametrize("options", [None, {"keep_buckets": True}])
def test_hashes_start_from_their_buckets_and_then_part(tmp_path, options):
    prefix, expected = trained_checkpoint(tmp_path / "a", running(options, hashed=True), WORDS)
    with swapped(hashed=True, parts=2) as job:
        np.testing.assert_array_equal(job.restore(prefix).read(WORDS), expected["rows"])
        assert len(np.unique(job.train(WORDS).read(WORDS), axis=0)) == len(WORDS)
        prefix = job.save(tmp_path / "b")
    for options in ({"keep_buckets": True}, {"exclude": "table"}):
        refused = pytest.raises(tf.errors.FailedPreconditionError, match=r"table.*without hash")
        with swapped(options, hashed=True) as job, refused:
            job.restore(prefix)


@pytest.mark.parametrize("parts", [3, None])
def test_negative_ids_do_not_restore_into_a_graph_that_would_drop_them(tmp_path, parts):
    signed = {"tables": {"table": tfra_compat.TableOptions(negative_ids=True)}}
    with swapped(signed) as job:
        before = job.initialize().train([3]).save(tmp_path / "a")
        expected = job.read([3])
        after = job.train([3, -7]).save(tmp_path / "b")
    with swapped(parts=parts) as job:
        job.restore(before)
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"id -7.*negative_ids=True"):
            job.restore(after)
        np.testing.assert_array_equal(job.read([3]), expected)


def test_stock_tensorflow_fails_on_a_table_in_keyed_form(tmp_path):
    prefix, _ = trained_checkpoint(tmp_path, swapped(hashed=True), WORDS)
    with stock() as job, pytest.raises(tf.errors.NotFoundError, match=r"Key table.* not found"):
        job.restore(prefix)


@pytest.mark.parametrize("form", ["stock", "keyed"])
@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_a_table_that_stays_static_restores_from_a_dynamic_checkpoint(tmp_path, strategy, form):
    prefix, expected = trained_checkpoint(tmp_path / "a", swapped(strategy=strategy), DECLARED)
    in_form(form, prefix)
    too_wide, _ = trained_checkpoint(tmp_path / "b", swapped(strategy=strategy), BEYOND)
    with swapped({"exclude": "table"}, strategy=strategy, parts=2) as job:
        assert_same_future(job.restore(prefix).future(DECLARED), expected, exact=False)
        with pytest.raises(tf.errors.FailedPreconditionError, match="outside its 23 declared"):
            job.restore(too_wide)


def test_restoring_only_the_weights_leaves_the_slots(tmp_path):
    prefix, _ = trained_checkpoint(tmp_path, stock(), DECLARED)
    futures = []
    for options in (None, {}):
        with running(options, optimizer=lambda: tf.train.MomentumOptimizer(0.1, 0.9)) as job:
            weights = tf.train.Saver(tf.trainable_variables())
            weights.restore(job.initialize().session, prefix)
            weights.restore(job.train([1, 2, 4]).session, prefix)
            futures.append(job.future(DECLARED))
    assert_same_future(*futures, exact=False)


def test_a_saver_of_one_partition_round_trips(tmp_path):
    with swapped() as job:
        saver = tf.train.Saver([list(job.table)[1]])
        prefix = job.initialize().train([1, 2]).save(tmp_path, saver)
        saved, later = job.read([1, 2]), job.train([1, 2]).read([1, 2])
        saver.restore(job.session, prefix)
        np.testing.assert_array_equal(job.read([1, 2]), [saved[0], later[1]])


def test_reshape_restores_a_variable_of_another_shape(tmp_path):
    prefix, expected = trained_checkpoint(tmp_path, stock(parts=None, shape=(ROWS, 2, 2)), DECLARED)
    with swapped(parts=None) as job:
        tf.train.Saver(reshape=True).restore(job.session, prefix)
        np.testing.assert_array_equal(job.read(DECLARED), expected["rows"].reshape(ROWS, DIM))


def test_the_v1_format_saves_declared_rows_and_refuses_to_drop_others(tmp_path):
    with swapped() as job:
        saver = tf.train.Saver(write_version=tf.train.SaverDef.V1)
        prefix = job.initialize().train([1, 2]).save(tmp_path, saver)
        expected = job.future(DECLARED)
        with pytest.raises(tf.errors.OpError, match=r"table.*would drop"):
            job.train(BEYOND).save(tmp_path, saver)
    with stock() as job:
        assert_same_future(job.restore(prefix).future(DECLARED), expected, exact=False)


def test_a_meta_graph_restores_and_trains_without_the_model(tmp_path):
    with swapped(hashed=True) as job:
        job.initialize().train(WORDS[::3])
        prefix = job.saver.save(job.session, str(tmp_path / "model"))
        expected = job.future(WORDS)
    with fresh_graph({}), tf.Session() as session:
        tf.train.import_meta_graph(prefix + ".meta").restore(session, prefix)
        assert_decisions(collision_free=["table"])
        np.testing.assert_array_equal(session.run("outputs:0", {"ids:0": WORDS}), expected["now"])
        session.run("step", {"ids:0": WORDS[::2]})
        np.testing.assert_array_equal(session.run("outputs:0", {"ids:0": WORDS}), expected["next"])


@pytest.mark.parametrize("options", [None, {}])
def test_an_object_checkpoint_in_graph_mode(tmp_path, options):
    ids = DECLARED if options is None else DECLARED + BEYOND

    def checkpoint_of(job, optimizer):
        return tf.train.Checkpoint(table=job.table, scale=job.scale, optimizer=optimizer)

    optimizer = tf.train.AdagradOptimizer(0.1)
    with running(options, parts=None, optimizer=lambda: optimizer) as job:
        job.initialize().train(ids[::3])
        prefix = checkpoint_of(job, optimizer).save(str(tmp_path / "model"), job.session)
        expected = job.future(ids)
    other = tf.train.AdagradOptimizer(0.1)
    with swapped(name="renamed", parts=None, optimizer=lambda: other) as job:
        checkpoint_of(job, other).restore(prefix).initialize_or_restore(job.initialize().session)
        assert_same_future(job.future(ids), expected, exact=False)


def test_old_checkpoints_go_with_all_their_files(tmp_path):
    with swapped() as job:
        saver = tf.train.Saver(max_to_keep=1)
        job.initialize()
        for _ in range(3):
            job.train([1]).save(tmp_path, saver)
    assert sorted(files_in(tmp_path)) == [
        "checkpoint",
        "model.ckpt-3.data-00000-of-00001",
        "model.ckpt-3.index",
    ]


def test_files_go_through_the_file_systems_of_tensorflow():
    prefix, expected = trained_checkpoint("ram://saver", swapped(hashed=True), WORDS)
    with swapped(hashed=True, parts=2) as job:
        assert_same_future(job.restore(prefix).future(WORDS), expected)


def test_a_table_far_larger_than_memory_trains_saves_and_resumes(tmp_path):
    model = {"shape": (2_000_000_000, 64), "initializer": None}
    ids = np.random.default_rng(0).integers(2_000_000_000, size=500)
    prefix, expected = trained_checkpoint(tmp_path, swapped(**model), ids)
    assert sum(map(len, files_in(tmp_path).values())) < 2e6
    with swapped(parts=4, **model) as job:
        assert_same_future(job.restore(prefix).future(ids), expected)
