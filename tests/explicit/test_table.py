"""A table that a program holds directly, against a dict and against a static variable."""

import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf
from harness import fresh_graph

from tfra_compat.explicit import Table
from tfra_compat.explicit.inputs import VALUE_TYPES

v1 = tf.compat.v1
KEYS = {
    tf.int64: [0, -1, -2, 1, 7, 1021, 2**27 - 39, 2**40 + 3, 2**63 - 1, -(2**63)],
    tf.int32: [0, -1, -2, 1, 7, 1021, 2**27 - 39, 5, 2**31 - 1, -(2**31)],
    tf.string: [
        b"",
        b"\0",
        b"a",
        b"a\0",
        b"\xff\xfe",
        b"0",
        b"k" * 28,
        b"k" * 29,
        b"k" * 999,
        b"*",
    ],
}


def cpus(count):
    return ["/cpu:0"] * count


def values_of(random, count, dtype):
    numbers = random.integers(-100, 100, (count, 3))
    if dtype == tf.string:
        return np.array([[b"v\0" * abs(n) for n in row] for row in numbers], object).reshape(-1, 3)
    return numbers > 0 if dtype == tf.bool else numbers.astype(dtype.as_numpy_dtype)


def contents(table, slot=None):
    keys, rows = table.export(slot)
    assert keys.dtype == table.key_dtype and len(set(keys.numpy())) == len(keys)
    return dict(zip(keys.numpy().tolist(), rows.numpy().tolist()))


CASES = [(key, tf.float32, shards) for key in KEYS for shards in (1, 4)]
CASES += [(list(KEYS)[i % 3], dtype, 1 + i % 2) for i, dtype in enumerate(VALUE_TYPES[1:])]
CASES += [(tf.string, tf.string, 2)]


@pytest.mark.parametrize(("key_dtype", "dtype", "shards"), CASES, ids=str)
def test_it_behaves_like_a_dict(key_dtype, dtype, shards, tmp_path):
    random, known = np.random.default_rng(0), KEYS[key_dtype]
    initial = values_of(random, 1, dtype)[0]
    table, model = Table("t", 3, key_dtype, dtype, initial, cpus(shards)), {}
    for action in random.choice(["upsert", "add", "remove", "clear"], 30, p=[0.4, 0.3, 0.25, 0.05]):
        keys = [known[i] for i in random.integers(len(known), size=random.integers(6))]
        values = values_of(random, len(keys), dtype)
        if action == "upsert":
            table.upsert(keys, values)
            model.update(zip(keys, values.tolist()))
        elif action == "add" and dtype not in (tf.bool, tf.string, tf.bfloat16):
            table.accumulate(keys, values)
            for key, delta in zip(keys, values):
                model[key] = (np.array(model.get(key, initial), delta.dtype) + delta).tolist()
        elif action == "remove":
            table.remove(keys)
            model = {key: row for key, row in model.items() if key not in keys}
        elif action == "clear":
            table.clear()
            model = {}
        rows, exists = table.find_with_exists(known)
        assert rows.numpy().tolist() == [model.get(key, initial.tolist()) for key in known]
        assert exists.numpy().tolist() == [key in model for key in known]
        assert table.size() == len(model)
        assert contents(table) == model

    table.upsert(known[::2], values_of(random, 5, dtype))
    other = Table("t", 3, key_dtype, dtype, devices=cpus(3))
    other.upsert(known, values_of(random, 10, dtype))
    other.restore(table.save(str(tmp_path / "saved")))
    assert contents(other) == contents(table)


@pytest.mark.parametrize("shards", [1, 3])
def test_keys_of_any_shape(shards):
    table = Table("t", 2, devices=cpus(shards))
    values = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    table.upsert(np.arange(6).reshape(2, 3), values)
    table.upsert(9, [5.0, 6.0])
    assert np.array_equal(table.find(np.arange(6).reshape(2, 3)), values)
    assert table.find(9).numpy().tolist() == [5, 6]
    assert table.find(np.zeros((4, 0), np.int64)).shape == (4, 0, 2)
    find = tf.function(table.find, input_signature=[tf.TensorSpec([None, 3], tf.int64)])
    assert find.get_concrete_function().output_shapes.as_list() == [None, 3, 2]


@pytest.mark.parametrize("key_dtype", [tf.int64, tf.string], ids=str)
@pytest.mark.parametrize(
    "make",
    [lambda: v1.random_normal_initializer(0, 2), lambda: tf.keras.initializers.RandomNormal(0, 2)],
)
def test_an_unseen_key_reads_one_row_everywhere(key_dtype, make):
    keys = np.concatenate([np.arange(500), np.arange(1, 501) << 32])
    keys = keys if key_dtype == tf.int64 else keys.astype(bytes)
    table = Table("t", 8, key_dtype, initializer=make())
    rows = table.find(keys).numpy()
    assert len(np.unique(rows, axis=0)) == len(keys)
    assert rows.std() == pytest.approx(2, rel=0.05)
    assert table.size() == 0
    assert np.array_equal(Table("t", 8, key_dtype, tf.float32, make(), cpus(3)).find(keys), rows)
    assert not np.array_equal(Table("u", 8, key_dtype, initializer=make()).find(keys), rows)
    table.accumulate(keys, np.zeros_like(rows))
    assert np.array_equal(table.find(keys), rows)


@pytest.mark.parametrize(
    "kind", [v1.constant_initializer, tf.constant_initializer, tf.keras.initializers.Constant]
)
def test_a_constant_initializer_may_hold_a_row(kind):
    assert (
        Table("t", 3, initializer=kind([1, 2, 3])).find([7, 8]).numpy().tolist() == [[1, 2, 3]] * 2
    )


@pytest.mark.parametrize("dim", [1, 100, 20_000])
def test_rare_large_values_do_not_pass_for_columns_that_differ(dim):
    def mostly_zero(shape):
        return np.random.default_rng(dim).binomial(1, 0.002, shape) * 1e6

    rows = Table("t", dim, initializer=mostly_zero).find(np.arange(100_000 // dim))
    assert np.unique(rows).tolist() == [0, 1e6]


def test_an_unsigned_hash_is_a_key():
    table = Table("t", 1)
    table.upsert(np.array([2**64 - 1], np.uint64), [[3.0]])
    assert table.find([-1]).numpy().tolist() == [[3]]


@pytest.mark.parametrize("initializer", [0.5, [0.5, 1, 2]])
@pytest.mark.parametrize("key_dtype", [tf.int64, tf.string], ids=str)
def test_training_equals_a_static_variable(key_dtype, initializer):
    random = np.random.default_rng(0)
    as_keys = (lambda ids: ids) if key_dtype == tf.int64 else tf.strings.as_string
    table = Table("t", 3, key_dtype, initializer=initializer, devices=cpus(2))
    table.upsert(as_keys(np.arange(4)), table.find(as_keys(np.arange(4))))
    table.add_slot("sum", 0.1)
    static = tf.Variable(np.broadcast_to(np.float32(initializer), (10, 3)))
    optimizer = v1.train.AdagradOptimizer(0.3)

    @tf.function
    def step(ids, gradients):
        table.apply("adagrad", as_keys(ids), gradients, [tf.constant(0.3)], ["sum"], flag=True)
        return table.find(as_keys(tf.range(10, dtype=tf.int64)))

    for _ in range(10):
        ids, gradients = random.integers(10, size=8), random.normal(size=(8, 3)).astype(np.float32)
        optimizer.apply_gradients([(tf.IndexedSlices(gradients, ids, [10, 3]), static)])
        np.testing.assert_allclose(step(ids, gradients), static, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("evict", "kept"), [("lru", {2, 3}), ("lfu", {1, 3})])
def test_a_limit_evicts_rows(evict, kept, tmp_path):
    table = Table("t", 1, max_rows=2, evict=evict)
    for key in (1, 1, 1, 2, 3):
        table.accumulate([key], [[1.0]])
    assert set(contents(table)) == kept
    other = Table("t", 1)
    other.restore(table.save(str(tmp_path / "saved")))
    assert contents(other) == contents(table)


def test_threads_lose_no_update():
    table, keys = Table("t", 1, tf.string), tf.strings.as_string(tf.range(64))

    def add():
        for _ in range(200):
            table.accumulate(keys, tf.ones((64, 1)))

    threads = [threading.Thread(target=add) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert table.find(keys).numpy().tolist() == [[600]] * 64


def test_eager_tables_are_apart_and_end_with_their_objects():
    first, second = Table("t", 1), Table("t", 1)
    first.upsert([1], [[1.0]])
    assert second.size() == 0
    shard = weakref.ref(first.shards[0])
    del first
    assert shard() is None


def test_a_graph_needs_no_initializer():
    with fresh_graph(), v1.Session() as session:
        table = Table("t", 1, initializer=3.0, devices=cpus(2))
        session.run(table.accumulate([5, 5], [[1.0], [2.0]]))
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        assert session.run(table.find([5, 6])).tolist() == [[6], [3]]
        with pytest.raises(ValueError, match="already has a table named 't'"):
            Table("t", 1)


def test_it_goes_where_a_variable_would():
    with fresh_graph(), v1.device(v1.train.replica_device_setter(2, worker_device="/job:worker")):
        devices = [Table(name, 1).find([1]).device for name in "ab"]
    assert devices == [f"/job:ps/task:{task}/device:CPU:0" for task in range(2)]


def random_but_for_a_bias(shape):
    return tf.pad(tf.random.normal([shape[0], shape[1] - 1]), [[0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: Table("", 1), "needs a name"),
        (lambda t: Table("t", 0), "dimension above 0"),
        (lambda t: Table("t", 1, tf.float32), "keys of table 't' can be int64, int32, string"),
        (lambda t: Table("t", 1, dtype=tf.complex64), "but not complex64"),
        (lambda t: Table("t", 2, initializer=[1, 2, 3]), "one row of 2 values"),
        (lambda t: Table("t", 2, initializer=lambda shape: tf.zeros(3)), r"gave shape \[3\]"),
        (lambda t: Table("t", 2, initializer=v1.constant_initializer(np.eye(2))), "one row of 2"),
        (lambda t: Table("t", 2, initializer=v1.random_normal_initializer([0.0, 1.0])), "places"),
        (lambda t: Table("t", 64, initializer=random_but_for_a_bias), "places in a row"),
        (lambda t: Table("t", 1, dtype=tf.int8, initializer=300), "are int8, and 300 is not"),
        (lambda t: Table("t", 1, tf.int32).find([1, 2**32 + 1]), "int32, and 4294967297 is not"),
        (lambda t: t.upsert(np.array([1.0, 1.5]), np.ones((2, 2))), "int64, and 1.5 is not"),
        (lambda t: Table("i", 1, dtype=tf.int8).upsert([1], np.array([[300]])), "300 is not"),
        (lambda t: Table("t", 1, devices=[]), "1 to 1021 devices"),
        (lambda t: Table("t", 1, storage="gpu"), "kept in 'memory', or in Redis"),
        (lambda t: Table("t", 1, tf.string, max_rows=5), "only if it holds no strings"),
        (lambda t: Table("t", 1, max_rows=0), "a row for each shard"),
        (lambda t: t.find(["a"]), "keys of table 't' must be a tensor of int64"),
        (lambda t: t.find(tf.constant([1.5])), "keys of table 't' must be a tensor of int64"),
        (lambda t: t.upsert([1], tf.ones((1, 2), tf.int32)), "must be a tensor of float32"),
        (lambda t: t.upsert([1], [[1.0]]), r"must have shape \(1, 2\)"),
        (lambda t: t.find([1], slot="m"), "no slot 'm'"),
        (lambda t: t.size(2), "no shard 2"),
        (lambda t: t.apply("adagrad", [1], [[1.0, 2.0]], [0.1]), "takes 1 scalars and 1 slots"),
        (lambda t: t.apply("best", [1], [[1.0, 2.0]]), "no update rule 'best'"),
        (lambda t: Table("b", 1, dtype=tf.bool).accumulate([1], [[True]]), "not apply to bool"),
        (lambda t: Table("i", 1, dtype=tf.int32).apply("mul", [1], [[1]]), "not apply to int32"),
    ],
)
def test_bad_input_is_refused(call, message):
    table = Table("t", 2, devices=cpus(2))
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        call(table)
    assert table.size() == 0


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("shape", [(3, 1), (2, 2), (6,)])
def test_shapes_that_only_a_run_shows_are_refused(shards, shape):
    table = Table("t", 2, devices=cpus(shards))

    @tf.function(input_signature=[tf.TensorSpec(None, tf.int64), tf.TensorSpec(None)])
    def upsert(keys, values):
        table.upsert(keys, values)

    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        upsert(np.arange(3), tf.ones(shape))
    assert table.size() == 0
