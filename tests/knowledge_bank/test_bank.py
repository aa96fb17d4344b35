"""Every call of the knowledge bank: in this process and shared, eagerly and in graphs."""

import functools
import os
import re
import signal
import socket

import numpy as np
import pytest
import tensorflow as tf
from cluster.tasks import TaskFailed, free_cluster
from harness import fresh_graph, redis_servers
from knowledge_bank import jobs

from tfra_compat import knowledge_bank as kb

v1 = tf.compat.v1
MODES = pytest.mark.parametrize("mode", ["eager", "function", "graph"])


def run(mode, build):
    if mode == "graph":
        with fresh_graph(), v1.Session() as session:
            fetches = build()
            session.run(v1.global_variables_initializer())
            return session.run(fetches)
    results = (tf.function(build) if mode == "function" else build)()
    return tf.nest.map_structure(lambda each: each.numpy(), results)


def descend(mode, make_loss):
    """A step that is about another variable. Returns the loss."""
    other = None if mode == "graph" else tf.Variable(1.0)

    def step():
        if mode == "graph":
            loss = make_loss()
            with tf.control_dependencies([v1.train.GradientDescentOptimizer(9).minimize(loss)]):
                return tf.identity(loss)
        with tf.GradientTape() as tape:
            loss = make_loss() * other
        tape.gradient(loss, [other])
        return loss

    return run(mode, step)


def rows_in(bank, keys):
    return kb.dynamic_embedding_lookup(keys, *bank, skip_gradient_update=True).numpy()


def all_keys(bank):
    return sorted(kb.top_k(np.ones((1, bank[0].dim)), 1000, *bank)[0].numpy()[0])


@MODES
def test_lookup_and_update(mode, name, address):
    bank = (kb.Config(dim=2, initializer=[1, 2]), name, address)
    values = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    stored = run(mode, lambda: kb.dynamic_embedding_update([["a", "b"], ["a", ""]], values, *bank))
    assert stored.tolist() == [[[4, 5], [2, 3]], [[4, 5], [0, 0]]]
    found = run(mode, lambda: kb.dynamic_embedding_lookup([["b", "b\0"], ["", "a"]], *bank))
    assert found.tolist() == [[[2, 3], [1, 2]], [[0, 0], [4, 5]]]
    assert all_keys(bank) == [b"a", b"b"]


@pytest.mark.parametrize(
    ("keys", "values", "shape"),
    [
        (["a"], [3, 4], (1, 2)),
        ("a", [3, 4], (2,)),
        ([["a"], [""]], [[3, 4], [5, 6]], (2, 2)),
        ([[["a"], ["b"]]], [[[3, 4], [5, 6]]], (1, 2, 2)),
    ],
)
def test_the_shapes_of_an_update(keys, values, shape, name, address):
    cache = kb.DynamicEmbeddingNeighborCache(name, kb.Config(dim=2), address)
    assert cache.update(keys, values).shape == shape
    with tf.GradientTape() as tape:
        assert cache.lookup(["a"]).numpy().tolist() == [[3, 4]]
    assert not tape.watched_variables()


@MODES
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_training_equals_a_static_variable(mode, optimizer, name, address):
    config = kb.Config(3, tf.random_normal_initializer(), optimizer, 0.3, initial_accumulator=0.2)
    bank, keys = (config, name, address), np.array(["a", "b", "c", "d"])
    static = tf.Variable(rows_in(bank, keys))
    stock = {
        "sgd": v1.train.GradientDescentOptimizer(0.3),
        "adagrad": v1.train.AdagradOptimizer(0.3, 0.2),
    }[optimizer]
    for _ in range(2):
        batch = ["a", "c", "a", ""]
        descend(mode, lambda: tf.reduce_sum(tf.sin(kb.dynamic_embedding_lookup(batch, *bank))))  # noqa: B023
        stock.minimize(
            lambda: tf.reduce_sum(tf.sin(tf.gather(static, [0, 2, 0]))), var_list=[static]
        )
    np.testing.assert_allclose(rows_in(bank, keys), static, rtol=1e-5, atol=1e-6)
    assert all_keys(bank) == [b"a", b"c"]


def test_lookups_in_a_loop_and_in_a_branch_of_a_graph_train(name):
    bank = (kb.Config(dim=1), name)

    def total(key):
        return tf.reduce_sum(kb.dynamic_embedding_lookup([key], *bank))

    def make_loss():
        _, looped = tf.while_loop(
            lambda i, _: i < 2, lambda i, x: (i + 1, x + total("a")), [0, 0.0]
        )
        return looped + tf.cond(looped < 1, lambda: total("b"), lambda: total("c"))

    descend("graph", make_loss)
    assert rows_in(bank, ["a", "b", "c"]).ravel() == pytest.approx([-0.2, -0.1, 0])


def test_a_tape_around_a_function_trains(name, address):
    bank = (kb.Config(dim=1), name, address)
    lookup, other = tf.function(lambda: kb.dynamic_embedding_lookup(["a"], *bank)), tf.Variable(2.0)
    with tf.GradientTape() as tape:
        loss = lookup() * other
    tape.gradient(loss, [other])
    assert rows_in(bank, ["a"]) == pytest.approx(-0.2)


def test_keras_trains_the_bank(name):
    bank = (kb.Config(dim=1, learning_rate=0.25), name)

    class Lookup(tf.keras.layers.Layer):
        def call(self, keys):
            return kb.dynamic_embedding_lookup(keys, *bank)

    dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = tf.keras.Sequential([tf.keras.Input((), dtype=tf.string), Lookup(), dense])
    model.compile(tf.keras.optimizers.SGD(0), "mse")
    model.fit(tf.constant(["a", "b"]), np.array([4.0, 8.0]), epochs=2, verbose=0)
    assert rows_in(bank, ["a", "b"]).tolist() == [[1.75], [3.5]]


@MODES
def test_top_k(mode, name, address):
    bank = (kb.Config(dim=2), name, address)
    assert kb.top_k([[1, 2]], 3, *bank)[0].shape == (1, 0)
    kb.dynamic_embedding_update(["a", "b", "c"], [[2, 4], [4, 8], [8, 16]], *bank)
    keys, logits = run(mode, lambda: kb.top_k([[1, 2], [-1, -2]], 3, *bank))
    assert keys.tolist() == [[b"c", b"b", b"a"], [b"a", b"b", b"c"]]
    assert logits.tolist() == [[40, 20, 10], [-10, -20, -40]]


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
@pytest.mark.parametrize(("rows", "dim", "batch", "k"), [(20000, 19, 11, 7), (50, 3, 1, 60)])
def test_top_k_equals_numpy(similarity, rows, dim, batch, k, name):
    random, bank = np.random.default_rng(0), (kb.Config(dim, similarity=similarity), name)
    table, queries = random.normal(size=(rows, dim)), random.normal(size=(batch, dim))
    table[1], table[2] = 0, np.nan
    kb.dynamic_embedding_update(np.arange(rows).astype(bytes), table, *bank)
    keys, logits = kb.top_k(queries, k, *bank)
    scores = queries @ table.T
    if similarity == "cosine":
        scores /= np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(table, axis=1) + 1e-30)
    best = np.argsort(-scores)[:, :k]
    assert np.array_equal(keys.numpy().astype(int), best)
    np.testing.assert_allclose(logits, np.take_along_axis(scores, best, 1), atol=1e-5)


@MODES
def test_sampled_logits_train_the_bank(mode, name, address):
    bank, keys = (kb.Config(dim=3), name, address), ["a", "b", "c"]
    kb.dynamic_embedding_update(keys, [[1, 2, 3], [4, 5, 6], [7, 8, 9]], *bank)
    arguments = ([["a", ""], ["b", "c"]], [[9, 12, 15], [19, 26, 33]], 3, *bank)
    loss = descend(mode, lambda: tf.reduce_sum(kb.compute_sampled_logits(*arguments)[0]))
    assert loss == 28 * 12 + 38 * 15 + 48 * 18
    np.testing.assert_allclose(rows_in(bank, keys), [[-1.8] * 3, [1.2] * 3, [4.2] * 3], atol=1e-5)


def test_what_sampling_returns(name, address):
    bank, stored = (kb.Config(dim=1, initializer=-1), name, address), np.arange(10)
    kb.dynamic_embedding_update(stored.astype(bytes), stored[:, None] * 1.0, *bank)
    positives = [["3", "", "3", "new", ""], [""] * 5, list("01234")]
    results = kb.compute_sampled_logits(positives, [[2.0]] * 3, 4, *bank)
    logits, labels, keys, mask, weights = (each.numpy() for each in results)
    assert labels.tolist() == [[1, 1, 0, 0], [0] * 4, [1] * 4]
    assert mask.tolist() == [1, 0, 1]
    assert keys[0, :2].tolist() == [b"3", b"new"] and len(set(keys[0])) == 4
    assert keys[1].tolist() == [b""] * 4
    assert len(set(keys[2])) == 4 and set(keys[2]) < set(stored[:5].astype(bytes))
    rows = [[{b"": 0, b"new": -1}.get(key, key) for key in row] for row in keys]
    assert np.array_equal(weights[..., 0], [list(map(int, row)) for row in rows])
    counts = [[1, 1, 2 / 9, 2 / 9], [1] * 4, [4 / 5] * 4]
    np.testing.assert_allclose(logits, 2 * weights[..., 0] - np.log(counts), atol=1e-6)


@pytest.mark.parametrize("sampler", ["uniform", "log_uniform"])
@pytest.mark.parametrize("unique", [False, True])
def test_expected_counts_are_how_often_keys_come(sampler, unique, name):
    bank, examples = (kb.Config(dim=1, sampler=sampler, unique=unique), name), 20000
    for key in range(20):
        kb.dynamic_embedding_update([str(key)], [0], *bank)
    tf.random.set_seed(0)
    arguments = ([["new"]] * examples, np.zeros((examples, 1)), 4, *bank)
    logits, _, keys, _, _ = kb.compute_sampled_logits(*arguments)
    tf.random.set_seed(None)
    keys, stated = keys.numpy()[:, 1:].astype(int), np.exp(-logits.numpy()[:, 1:])
    seen = np.bincount(keys.ravel()) / examples
    estimate = 0.15 if unique and sampler == "log_uniform" else 0
    stated = [stated[keys == key].mean() for key in range(20)]
    np.testing.assert_allclose(seen, stated, rtol=0.1 + estimate)
    assert (seen[0] > 5 * seen[-1]) == (sampler == "log_uniform")


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_losses(kind, name):
    bank, table = (kb.Config(dim=2), name), np.array([[1, 2], [0.5, -1], [0, 1]])
    kb.dynamic_embedding_update(["a", "b", "c"], table, *bank)
    inputs = tf.constant([[1.0, 0.5], [-1.0, 2.0], [7.0, 7.0]])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        positives = [["a", ""], ["b", "c"], ["", ""]]
        loss = getattr(kb, f"sampled_{kind}_loss")(positives, inputs, 3, *bank)
        dense = getattr(tf.nn, f"{kind}_cross_entropy_with_logits")
        expected = tf.reduce_mean(dense([[1, 0, 0], [0, 0.5, 0.5]], inputs[:2] @ table.T))
    np.testing.assert_allclose(loss, expected, rtol=1e-6)
    np.testing.assert_allclose(*(tape.gradient(y, inputs) for y in (loss, expected)), atol=1e-6)


@MODES
def test_a_restore_brings_back_exactly_what_was_saved(mode, name, address, tmp_path):
    config = kb.Config(dim=2, optimizer="adagrad")
    bank, copy = (config, name, address), (config, f"{name}_copy", address)

    def step(bank, keys):
        descend("eager", lambda: tf.reduce_sum(kb.dynamic_embedding_lookup(keys, *bank) * [1, 2]))

    step(bank, ["a", "b"])
    (path,) = run(mode, lambda: kb.save_knowledge_bank(tmp_path, address, var_names=[name]))
    assert re.fullmatch(rf"{tmp_path}/knowledge_bank_data_\d+/{name}/rows", path.decode())
    step(bank, ["a", "later"])
    stepped = rows_in(bank, ["a"])

    def restore(config, name, address):
        done = kb.restore_knowledge_bank(config, name, path, address)
        return done or []

    for target in (bank, copy):
        run(mode, lambda: restore(*target))  # noqa: B023
        assert all_keys(target) == [b"a", b"b"]
        step(target, ["a"])
        assert np.array_equal(rows_in(target, ["a"]), stepped)
    with pytest.raises(tf.errors.NotFoundError):
        kb.restore_knowledge_bank(config, name, tmp_path / "nothing", address)
    assert all_keys(bank) == [b"a", b"b"]


def test_a_name_stays_one_folder(tmp_path):
    names = ["..", "../a/b c"]
    for name in names:
        kb.dynamic_embedding_update(["a"], [1], kb.Config(dim=1), name)
    kb.save_knowledge_bank(tmp_path / "in", append_timestamp=False, var_names=names)
    assert sorted(os.listdir(tmp_path / "in")) == ["%2E%2E", "..%2Fa%2Fb%20c"]
    assert os.listdir(tmp_path) == ["in"]


def test_processes_share_a_bank(tasks, name, shared_address):
    bank = (kb.Config(dim=1, learning_rate=1), name, shared_address)
    kb.dynamic_embedding_update(["c"], [7], *bank)
    others = [tasks.start(jobs.add_one, shared_address, name, 1, 30, install=None) for _ in "ab"]
    assert [task.result()[2] for task in others] == [[7], [7]]
    assert rows_in(bank, ["a", "b"]).tolist() == [[60], [60]]
    with pytest.raises(TaskFailed, match=r"as \(.*\b1\b.*\), but this \w+ needs \(.*\b2\b"):
        tasks.start(jobs.add_one, shared_address, name, 2, 1, install=None).result()


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_server(mode, listens, name):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if listens:
            reserved.listen()
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        message = f"The bank '{name}' at grpc://{address} did not answer within 200 ms"
        with pytest.raises(tf.errors.OpError, match=message):
            arguments = (["a"], kb.Config(dim=1), name, address)
            run(mode, lambda: kb.dynamic_embedding_lookup(*arguments, timeout_ms=200))


def test_a_server_that_stalls_dies_and_restarts(tasks, name, monkeypatch, tmp_path):
    (address,) = free_cluster(bank=1)["bank"]
    task = tasks.start(jobs.serve, address, install=None)
    process = task.result()
    cache = kb.DynamicEmbeddingNeighborCache(name, kb.Config(dim=1), address, timeout_ms=3000)
    cache.update(["a"], [5])
    os.kill(process, signal.SIGSTOP)
    try:
        with pytest.raises(tf.errors.DeadlineExceededError, match="within 3000 ms"):
            cache.lookup(["a"])
    finally:
        os.kill(process, signal.SIGCONT)
    assert cache.lookup(["a"]).numpy().tolist() == [[5]]

    unlimited = (kb.Config(dim=1), name, address)
    assert rows_in(unlimited, ["a"]).tolist() == [[5]]
    (saved,) = kb.save_knowledge_bank(tmp_path, address, var_names=[name])
    monkeypatch.setattr("tfra_compat.knowledge_bank.server._PATIENCE_MS", 200)
    task.kill()
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", int(address.partition(":")[2])))
        for _ in ("connected", "connecting"):
            with pytest.raises(tf.errors.OpError, match="did not answer within 200 ms"):
                rows_in(unlimited, ["a"])

    monkeypatch.undo()
    tasks.start(jobs.serve, address, install=None).result()
    patient = {"service_address": address, "timeout_ms": 300_000}
    for _ in range(2):
        with pytest.raises(tf.errors.DataLossError, match="has restarted, and the bank"):
            kb.save_knowledge_bank(tmp_path, var_names=[name], **patient)
    kb.restore_knowledge_bank(kb.Config(dim=1), name, saved, **patient)
    assert rows_in(unlimited, ["a"]).tolist() == [[5]]


def test_a_redis_that_fails_never_gives_initial_rows(name):
    with redis_servers.standalone() as server:
        cache = kb.DynamicEmbeddingNeighborCache(name, kb.Config(dim=1), server.url(), 1500)
        cache.update(["a"], [5])
        with server.stalled(), pytest.raises(tf.errors.DeadlineExceededError, match="1500 ms"):
            cache.lookup(["a"])
        assert cache.lookup(["a"]).numpy().tolist() == [[5]]
        server.client.delete(*server.client.keys("*:texts:*"))
        for call in (lambda: cache.lookup(["a"]), lambda: cache.update(["a"], [6])):
            with pytest.raises(tf.errors.DataLossError, match="no longer has the rows"):
                call()
        server.kill()
        with pytest.raises(tf.errors.DeadlineExceededError, match=f"127.0.0.1:{server.port}"):
            kb.top_k([[1]], 1, kb.Config(dim=1), "other", server.url(), timeout_ms=200)


def test_a_bank_that_redis_took_back_is_not_saved_until_it_is_restored(name, tmp_path):
    with redis_servers.standalone() as server:
        bank = (kb.Config(dim=1), name, server.url())
        cache = kb.DynamicEmbeddingNeighborCache(name, bank[0], bank[2])
        cache.update(["a"], [5])
        with server.forgetting():
            cache.update(["a"], [6])
            (saved,) = kb.save_knowledge_bank(tmp_path, bank[2], append_timestamp=False)
        for lose_more in (lambda: None, server.client.flushall):
            lose_more()
            with pytest.raises(tf.errors.DataLossError, match="Restore a checkpoint"):
                kb.save_knowledge_bank(tmp_path, bank[2], append_timestamp=False)
            kb.restore_knowledge_bank(bank[0], name, saved, bank[2])
            assert cache.lookup(["a"]).numpy().tolist() == [[6]]


def test_a_server_without_the_package(tasks, name):
    (address,) = free_cluster(bank=1)["bank"]
    tasks.start(jobs.serve, address, False, install=None).result()
    with pytest.raises(tf.errors.NotFoundError, match=r"must first import tfra_compat\.knowledge"):
        kb.dynamic_embedding_lookup(["a"], kb.Config(dim=1), name, address)


def with_unknown_shapes(call, *values):
    tensors = list(map(tf.constant, values))
    specs = [tf.TensorSpec([None] * each.shape.rank, each.dtype) for each in tensors]
    return tf.function(call, input_signature=specs)(*tensors)


def lookup(keys):
    return lambda b: kb.dynamic_embedding_lookup(keys, *b)


def update(keys, values):
    return lambda b: kb.dynamic_embedding_update(keys, values, *b)


def late(call, *values, between=()):
    return lambda b: with_unknown_shapes(lambda x, y: call(x, y, *between, *b), *values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: kb.Config(dim=0), "dim must be greater than zero"),
        (lambda b: kb.Config(dim=2.0), "dim must be an integer"),
        (lambda b: kb.Config(2, initializer=[1, 2, 3]), "initializer must be a number, 2 numbers"),
        (lambda b: kb.Config(2, initializer="zeros"), "initializer must be"),
        (lambda b: kb.Config(2, optimizer="adam"), "optimizer must be one of"),
        (lambda b: kb.Config(2, learning_rate=float("nan")), "learning_rate must be a positive"),
        (lookup("a"), "keys must have rank 1 or 2"),
        (lookup([[["a"]]]), "keys must have rank 1 or 2"),
        (lookup([1]), "keys must be a tensor of string"),
        (update(["a"], [[1, 2, 3]]), "values must have the config's dim, 2"),
        (update(["a"], tf.ones((1, 2), tf.float64)), "values must be a tensor of float32"),
        (update(["a", "b"], [[1, 2]]), "one row for each key"),
        (update(["a", "b"], [1, 2]), "one row for each key"),
        (update([["a", "b"]], [[1, 2]]), "one row for each key"),
        (late(kb.dynamic_embedding_update, ["a", "b"], [[1.0, 2.0]]), "shape"),
        (late(kb.dynamic_embedding_update, ["a"], [[1.0]]), r"must have shape \[1,2\]"),
        (lambda b: kb.top_k([[1, 2]], 0, *b), "k must be greater than zero, not 0"),
        (lambda b: kb.top_k([[1, 2]], -1, *b), "k must be greater than zero, not -1"),
        (lambda b: kb.top_k([1, 2], 1, *b), "inputs must have rank 2"),
        (lambda b: with_unknown_shapes(lambda x: kb.top_k(x, 1, *b), [[1.0]]), r"\[batch, 2\]"),
        (lambda b: kb.compute_sampled_logits([["a"]], [[1, 2]], 0, *b), "num_samples must be"),
        (lambda b: kb.compute_sampled_logits([["a"]], [[1, 2]], 3, *b), "too few for 2 unique"),
        (lambda b: kb.compute_sampled_logits([["a"]] * 2, [[1, 2]], 1, *b), "do not match"),
        (late(kb.sampled_softmax_loss, [["a"]] * 2, [[1.0, 2.0]], between=[1]), "do not match"),
        (lambda b: lookup(["a"])((kb.Config(dim=3), b[1])), "another config: dim is 2, not 3"),
        (lambda b: lookup(["a"])((kb.Config(2, 1), b[1])), "initializer is 0.0, not 1.0"),
        (lambda b: lookup(["a"])(({"dim": 2}, b[1])), "config must be a knowledge_bank.Config"),
        (lambda b: lookup(["a"])((b[0], "")), "var_name must be a string that is not empty"),
        (lambda b: lookup(["a"])((*b, "no port")), "service_address must be"),
        (lambda b: kb.top_k([[1, 2]], 1, *b, timeout_ms=0), "timeout_ms must be a positive"),
        (lambda b: kb.save_knowledge_bank("", var_names=[b[1]]), "directory must not be empty"),
        (lambda b: kb.save_knowledge_bank("unused", var_names=["?"]), "Only banks that this"),
    ],
)
def test_bad_input_is_refused(call, message, name):
    bank = (kb.Config(dim=2), name)
    kb.dynamic_embedding_update(["kept"], [1, 2], *bank)
    with pytest.raises((TypeError, ValueError, tf.errors.OpError), match=message):
        call(bank)
    assert all_keys(bank) == [b"kept"]


@pytest.mark.parametrize(
    "scaled",
    [
        lambda scale: lambda shape: tf.random.normal(shape, stddev=scale),
        lambda scale: functools.partial(tf.random.normal, stddev=scale),
    ],
    ids=["lambda", "partial"],
)
def test_nameless_initializers_are_told_apart(scaled, name):
    for _ in range(2):
        kb.dynamic_embedding_lookup(["a"], kb.Config(2, scaled(0.5)), name)
    with pytest.raises(ValueError, match=r"another config: initializer is .*0\.5.*, not .*0\.25"):
        kb.dynamic_embedding_lookup(["a"], kb.Config(2, scaled(0.25)), name)
