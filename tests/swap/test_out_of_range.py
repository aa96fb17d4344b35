"""Ids outside the declared rows. tests/gpu and tests/redis_storage check their storages."""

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
from harness.exports import simple_save
from harness.optimizers import OPTIMIZERS
from harness.out_of_range import (
    BEYOND,
    DECLARED,
    assert_ids_beyond_start_fresh,
    assert_reads_zeros,
    assert_refuses,
    job,
    served,
)

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.native import ops


def with_mode(mode, **options):
    return fresh_graph({"tables": {"": TableOptions(out_of_range=mode)}, **options})


def test_an_id_beyond_the_rows_starts_fresh(tmp_path):
    assert_ids_beyond_start_fresh(tmp_path)


@pytest.mark.parametrize("parts", [None, 3])
def test_zeros(parts, tmp_path):
    assert_reads_zeros(job(parts, "div", pretrained=True, out_of_range="zeros"), tmp_path)


@pytest.mark.parametrize("parts", [None, 3])
def test_error(parts, tmp_path):
    assert_refuses(tmp_path, parts=parts)


@pytest.mark.parametrize("fuse", [False, True])
def test_no_partition_is_written_by_a_step_that_fails(fuse):
    """This gradient does not wait for the rows."""
    with with_mode("error", fuse=fuse):
        start, ids = distinct_rows(ROWS, DIM), tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(table_of(start), ids, "div")
        gradients = tf.gradients(rows, tf.trainable_variables(), tf.ones([3, DIM]))
        last = tf.scatter_sub(tf.trainable_variables()[-1], gradients[-1].indices, 1.0).op
        with initialized_session() as session:
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"id {ROWS} is not in"):
                session.run(last, {ids: [ROWS - 1, ROWS - 2, ROWS]})
            np.testing.assert_array_equal(session.run(rows, {ids: DECLARED}), start)


def test_zeros_for_scalar_operands_and_parts_of_rows(tmp_path):
    with with_mode("zeros"):
        start, ids = distinct_rows(ROWS, DIM), tf.placeholder(tf.int32, [None])
        table, cells = table_of(start, parts=None), tf.stack([ids, ids % DIM], 1)
        steps = [tf.scatter_add(table, ids, 0.5), tf.scatter_nd_add(table, cells, [1.0, 2, 3])]
        found = tf.gather_nd(table, cells)
        with initialized_session() as session:
            for step in steps:
                for batch in ([-1, 2, ROWS], [-1, -1, ROWS]):
                    session.run(step.op, {ids: batch})
            start[2] += 0.5
            start[2, 2] += 2
            assert_close(session.run(table), start)
            expected = np.float32([0, start[2, 2], 0])
            assert_close(session.run(found, {ids: [ROWS, 2, -1]}), expected)
            assert_decisions(dynamic=["table"])
            simple_save(session, tmp_path, {"ids": ids}, {"rows": found})
    assert_close(served(tmp_path, [ROWS, 2, -1]), expected)


@pytest.mark.parametrize("is_one_table", [False, True])
def test_zeros_in_a_gather_from_a_concatenation(is_one_table, tmp_path):
    start, batch = distinct_rows(ROWS, DIM), [-1, 0, ROWS - 1, ROWS]
    with with_mode("zeros"):
        ids = tf.placeholder(tf.int64, [None])
        if is_one_table:
            whole = table_of(start)
        else:
            whole = tf.concat([table_of(start[:9], "a", None), table_of(start[9:], "b", None)], 0)
        rows = tf.gather(whole, ids)
        step = tf.train.GradientDescentOptimizer(1.0).minimize(tf.reduce_sum(rows))
        with initialized_session() as session:
            assert_decisions(dynamic=["table"] if is_one_table else ["a", "b"])
            session.run(step, {ids: batch})
            expected = np.stack([0 * start[0], start[0] - 1, start[-1] - 1, 0 * start[0]])
            assert_close(session.run(rows, {ids: batch}), expected)
            simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
    assert_close(served(tmp_path, batch), expected)


def test_a_signature_that_takes_bucket_ids_may_get_any(tmp_path):
    with fresh_graph({"keep_buckets": True}):
        ids = tf.strings.to_hash_bucket_fast(tf.placeholder(tf.string, [None]), ROWS)
        rows = tf.nn.embedding_lookup(make_table(), ids)
        with initialized_session() as session:
            expected = session.run(rows, {ids: [1, *BEYOND]})
            assert_decisions(dynamic=["table"])
            simple_save(session, tmp_path, {"ids": ids}, {"rows": rows})
    np.testing.assert_array_equal(served(tmp_path, [1, *BEYOND]), expected)


def test_a_broadcast_copies_the_mode():
    """Only the first rank of a job restores the checkpoint that may hold it."""

    def column(name, mode):
        return ops.tfra_compat_column(
            **dict.fromkeys(["shared_name", "shard_name", "table_name"], name),
            **{"dtype": tf.float32, "row_shape": [], "declared_rows": 1, "shards": 1, "shard": 0},
            **{"strategy": "div", "wide": False, "negative_ids": False, "out_of_range": mode},
        )

    source, copy = column("source", "zeros"), column("copy", "")
    with tf.Session() as session:
        session.run(ops.tfra_compat_assign(source, [7.0]))
        session.run(ops.tfra_compat_unpack(copy, True, ops.tfra_compat_pack(source, True)))
        assert session.run(ops.tfra_compat_find(copy, [-1, 0], tf.float32, [])).tolist() == [0, 7]


@pytest.mark.parametrize("name", ["adam", "keras_rmsprop"])
def test_zeros_under_an_optimizer_that_moves_other_rows(name):
    """The oracle pads with a last row, which it masks."""
    results = []
    for graph, rows in ((fresh_graph(), ROWS + 1), (with_mode("zeros"), ROWS)):
        with graph:
            ids = tf.placeholder(tf.int64, [None])
            found = tf.gather(table_of(distinct_rows(ROWS + 1, DIM)[:rows], parts=None), ids)
            if rows > ROWS:
                found *= tf.cast(ids < ROWS, tf.float32)[:, None]
            step = minimize(loss_of(found), OPTIMIZERS[name]())
            with initialized_session() as session:
                for batch in ([1, ROWS, 2], [ROWS], [2, ROWS, ROWS]):
                    session.run(step, {ids: batch})
                results.append(session.run(found, {ids: [*DECLARED, ROWS]}))
            if rows == ROWS:
                assert_decisions(dynamic=["table"])
    assert_close(results[1], results[0])


def test_a_job_without_the_option_does_as_its_checkpoint_did(tmp_path):
    with job(out_of_range="zeros") as model:
        model.save(tmp_path / "zeros")
    with job(parts=2) as model:
        model.save(tmp_path / "keys")
        model.restore(tmp_path / "zeros")
        assert not model.read([-1, *BEYOND]).any()
        model.export(tmp_path / "export")
        model.restore(tmp_path / "keys")
        assert model.read(BEYOND).all()
    assert not served(tmp_path / "export", [-1, *BEYOND]).any()
    with job(out_of_range="key") as model:
        model.restore(tmp_path / "zeros")
        assert model.read(BEYOND).all()


@pytest.mark.parametrize("mode", ["error", "zeros"])
def test_rows_that_a_mode_hides_are_kept(mode, tmp_path):
    with job() as model:
        model.train(BEYOND)
        expected = model.read(BEYOND)
        model.save(tmp_path / "first")
    with job(out_of_range=mode) as model:
        model.restore(tmp_path / "first")
        model.train(DECLARED)
        model.save(tmp_path / "second")
    with job(out_of_range="key") as model:
        model.restore(tmp_path / "second")
        np.testing.assert_array_equal(model.read(BEYOND), expected)


def test_negative_ids_stay_keys_in_any_mode(tmp_path):
    with job(out_of_range="zeros", negative_ids=True) as model:
        fresh = model.read([-1, -2, ROWS])
        model.train([-1, ROWS])
        rows = model.read([-1, -2, ROWS])
        model.export(tmp_path)
    assert rows[:2].all() and not rows[2].any()
    assert (rows != fresh).any(axis=1).tolist() == [True, False, False]
    np.testing.assert_array_equal(served(tmp_path, [-1, -2, ROWS]), rows)
    with job(out_of_range="error", negative_ids=True) as model:
        model.train([-1])
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            model.train([ROWS])


@pytest.mark.parametrize("mode", ["error", "zeros"])
def test_whole_hashes_are_never_out_of_range(mode):
    with with_mode(mode):
        rows = tf.nn.embedding_lookup(make_table(), tf.strings.to_hash_bucket_fast(["a"], ROWS))
        with initialized_session() as session:
            assert session.run(rows).all()
        assert_decisions(collision_free=["table"])


def test_a_row_that_no_lookup_would_read_cannot_be_written():
    with with_mode("zeros"):
        upsert = tfra_compat.table(make_table()).upsert([1, ROWS], tf.ones([2, DIM]))
        with initialized_session() as session:  # noqa: SIM117
            with pytest.raises(tf.errors.InvalidArgumentError, match="out_of_range='key'"):
                session.run(upsert)


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="out_of_range must be 'key', 'error' or 'zeros', not 0"):
        TableOptions(out_of_range=0)
