"""`tfra_compat.table`: graph ops on the rows of a swapped variable."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_close,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    train,
)

import tfra_compat

DECLARED = 100_003


def by_key(exported):
    keys, rows = exported
    assert keys.dtype == np.int64
    assert len(set(keys)) == len(keys) == len(rows)
    return dict(zip(keys.tolist(), rows))


@pytest.mark.parametrize(
    ("parts", "strategy", "ref_variables"),
    [(None, "mod", True), (3, "mod", False), (4, "div", False)],
)
def test_seeded_operations_agree_with_a_dict(parts, strategy, ref_variables):
    rng = np.random.default_rng(0)
    # No two share a base row, so that a key without a row of its own reads its initial one.
    universe = rng.choice(DECLARED, 30, replace=False) + DECLARED * rng.choice([0, 1, 10**9], 30)
    with fresh_graph({}, ref_variables):
        table = make_table(shape=[DECLARED, DIM], parts=parts)
        keys, values = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None, DIM])
        rows = tf.nn.embedding_lookup(table, keys, strategy)
        step = tf.train.GradientDescentOptimizer(1.0).minimize(tf.reduce_sum(rows * values))
        view = tfra_compat.table(table)
        writes = {
            "upsert": view.upsert(keys, values),
            "train": step,
            "remove": view.remove(keys),
            "clear": view.clear(),
        }
        reads = [view.size(), view.export(), rows]
        assert (reads[0].dtype, reads[0].shape) == (tf.int64, [])

        with initialized_session() as session:
            initial, written = by_key((universe, session.run(rows, {keys: universe}))), {}
            for number, name in enumerate(rng.choice(list(writes), 60, p=[0.3, 0.3, 0.3, 0.1])):
                chosen = rng.choice(universe, rng.integers(8), replace=False)
                operands = distinct_rows(len(chosen), DIM, seed=number)
                session.run(writes[name], {keys: chosen, values: operands})
                written = apply(name, written, initial, by_key((chosen, operands)))

                size, exported, found = session.run(reads, {keys: universe})
                assert size == len(written)
                assert_close(by_key(exported), written)
                assert_close(by_key((universe, found)), {**initial, **written})


def apply(name, written, initial, operands):
    if name == "upsert":
        return {**written, **operands}
    if name == "train":
        current = {**initial, **written}
        return {**written, **{key: current[key] - operands[key] for key in operands}}
    if name == "remove":
        return {key: row for key, row in written.items() if key not in operands}
    return {}


@pytest.mark.parametrize("hashed", [False, True])
def test_size_counts_adopted_rows_only_where_they_are_keys(hashed, tmp_path):
    def build():
        ids = tf.strings.to_hash_bucket_fast(["a", "b"], ROWS) if hashed else [1, ROWS, ROWS + 1]
        table = make_table()
        return table, train(tf.nn.embedding_lookup(table, ids)), tf.train.Saver()

    with fresh_graph():
        *_, saver = build()
        with initialized_session() as session:
            path = saver.save(session, str(tmp_path / "model"))
    tfra_compat.install()
    table, step, saver = build()
    size, adopted = tfra_compat.table(table).size(), 0 if hashed else ROWS
    with tf.Session() as session:
        saver.restore(session, path)
        assert session.run(size) == adopted
        session.run(step)
        assert session.run(size) == adopted + 2


def test_removed_key_starts_again_with_fresh_slots():
    tfra_compat.install()
    table = make_table(shape=[DECLARED, DIM])
    step = train(tf.nn.embedding_lookup(table, [7]))
    remove = tfra_compat.table(table).remove(np.int64([7]))
    with initialized_session() as session:
        first_life = [session.run(step) for _ in range(3)]
        session.run(remove)
        assert_close([session.run(step) for _ in range(3)], first_life)


@pytest.mark.parametrize("ref_variables", [False, True])
def test_a_view_needs_all_partitions(ref_variables):
    with fresh_graph({}, ref_variables):
        table = make_table()
        step, parts = train(tf.nn.embedding_lookup(table, [0, 1, 2])), list(table)
        for some in (parts[0], parts[1:]):
            with pytest.raises(ValueError, match="only some partitions of 'table'"):
                tfra_compat.table(some)
        for mixed in ([*parts, parts[0]], [*parts, make_table("other", parts=None)]):
            with pytest.raises(ValueError, match="takes one variable"):
                tfra_compat.table(mixed)
        view = tfra_compat.table(parts[::-1])
        remove, export = view.remove([1]), view.export()
        with initialized_session() as session:
            session.run(step)
            session.run(remove)
            assert set(by_key(session.run(export))) == {0, 2}


def test_a_view_needs_all_partitions_that_were_named_by_hand():
    tfra_compat.install()
    parts = [make_table(f"table/part_{number}", parts=None) for number in range(2)]
    tf.nn.embedding_lookup(parts, [0, 1])
    size = tfra_compat.table(parts[0]).size()
    refusal = pytest.raises(tf.errors.OpError, match="needs all partitions of 'table'")
    with initialized_session() as session, refusal:
        session.run(size)


def test_static_table_has_no_view():
    tfra_compat.install(exclude="words")
    table = make_table("words")
    tf.nn.embedding_lookup(table, [1])
    refusal = pytest.raises((ValueError, tf.errors.OpError), match=r"(?s)words.*exclude=")
    with initialized_session() as session, refusal:
        session.run(tfra_compat.table(table).size())


def test_a_view_without_install_says_so():
    size = tfra_compat.table(make_table()).size()
    refusal = pytest.raises(tf.errors.InvalidArgumentError, match=r"Call install\(\) before")
    with initialized_session() as session, refusal:
        session.run(size)
