"""Where TFRA is wrong, a static variable is the oracle."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from dynamic_embedding.ported import programs
from harness import assert_close

import tfra_compat
from tfra_compat import dynamic_embedding as de
from tfra_compat import embedding_variable as ev
from tfra_compat.tf1.contrib.lazy_adam import LazyAdamOptimizer

v1 = tf.compat.v1
KEYS, ROWS, DIM = programs.KEYS, programs.ROWS, programs.DIM
# Positions in KEYS. Every step has them all, so that a lazy optimizer equals a dense one.
FIRST, SECOND = np.array([0, 1, 1, 2, 3, 4, 5, 6, 0, 0]), np.array([[1, 7], [8, 9], [10, 11]])


def loss_of(look_up):
    return tf.reduce_sum(tf.sin(look_up(FIRST))) + tf.reduce_sum(tf.cos(2 * look_up(SECOND)))


def dense_rows(variable):
    return lambda positions: tf.matmul(tf.one_hot(positions, len(KEYS)), variable)


def sgd(rate=1.0):
    return de.DynamicEmbeddingOptimizer(v1.train.GradientDescentOptimizer(rate))


@pytest.mark.parametrize("name", programs.V1_OPTIMIZERS)
def test_repeated_ids_and_lookups_are_summed_in_graphs(session, name):
    v1.train.create_global_step()
    table, static = de.get_variable("table", dim=DIM, devices=["/CPU:0"] * 2), tf.Variable(ROWS)
    make = programs.V1_OPTIMIZERS[name]
    loss = loss_of(lambda positions: de.embedding_lookup(table, KEYS[positions]))
    steps = [de.DynamicEmbeddingOptimizer(make()).minimize(loss)]
    steps.append(make().minimize(loss_of(dense_rows(static)), var_list=[static]))
    session.run([v1.global_variables_initializer(), table.upsert(KEYS, ROWS)])
    for _ in range(3):
        session.run(steps)
    assert_close(*session.run([table.lookup(KEYS), static]))
    assert np.abs(session.run(static) - ROWS).max() > 0.01


@pytest.mark.parametrize("name", programs.KERAS_OPTIMIZERS)
def test_repeated_ids_and_lookups_are_summed_under_a_tape(name):
    table, static = de.Variable(tf.string, dim=DIM), tf.Variable(ROWS)
    keys = programs.words(KEYS)
    table.upsert(keys, ROWS)
    ours, stock = (programs.KERAS_OPTIMIZERS[name]() for _ in range(2))
    de.DynamicEmbeddingOptimizer(ours)
    for optimizer in (ours, stock):
        # Clipping sees the parts of a sparse gradient, and the sum of a dense one.
        optimizer.clipnorm = optimizer.clipvalue = optimizer.global_clipnorm = None

    def look_up(positions):
        return de.embedding_lookup(table, tf.gather(keys, positions), name=f"n{positions.ndim}")

    for _ in range(3):
        ours.minimize(lambda: loss_of(look_up), lambda: list(table.trainable_store.values()))
        stock.minimize(lambda: loss_of(dense_rows(static)), [static])
    assert_close(table.lookup(keys).numpy(), static.numpy())
    assert np.abs(static - ROWS).max() > 0.01


def test_contribs_lazy_adam_trains_a_table_as_it_does_a_variable(session):
    table, static = de.get_variable("table", dim=DIM), tf.Variable(ROWS)
    positions = v1.placeholder(tf.int32, [None])
    rows = de.embedding_lookup(table, tf.gather(KEYS, positions)), tf.gather(static, positions)
    optimizer = de.DynamicEmbeddingOptimizer(LazyAdamOptimizer(0.1))
    step = optimizer.minimize(tf.reduce_sum(tf.sin(rows)))
    session.run([v1.global_variables_initializer(), table.upsert(KEYS, ROWS)])
    for batch in (FIRST, [1, 7], FIRST):
        session.run(step, {positions: batch})
    assert_close(*session.run([table.lookup(KEYS), static]))
    assert np.abs(session.run(static) - ROWS).max() > 0.01


def test_clipping_and_max_norm_equal_a_static_table(session):
    table, static = de.get_variable("table", dim=DIM), tf.Variable(ROWS)
    lookups = [
        lambda positions: de.embedding_lookup(table, KEYS[positions], max_norm=1.0),
        lambda positions: tf.nn.embedding_lookup(static, positions, max_norm=1.0),
    ]
    steps = []
    for look_up in lookups:
        optimizer = sgd()
        gradients, variables = zip(*optimizer.compute_gradients(loss_of(look_up)))
        steps.append(
            optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 1)[0], variables))
        )
    session.run([static.initializer, table.upsert(KEYS, ROWS)])
    session.run(steps)
    assert_close(*session.run([table.lookup(KEYS), static]))


@pytest.mark.parametrize("taken", [True, False])
def test_gradients_leave_functions_and_branches(taken):
    layer = de.keras.layers.Embedding(DIM, initializer="zeros")

    @tf.function
    def loss(condition):
        return tf.reduce_sum(layer([5, 5, -1])) if condition else 0.0

    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.SGD(1.0))
    optimizer.minimize(lambda: loss(tf.constant(taken)), layer.trainable_variables)
    assert layer.params.lookup([5, -1])[:, 0].numpy().tolist() == ([-2, -1] if taken else [0, 0])
    assert layer.params.size() == 2 * taken


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_v1_adam_trains_a_table_alone_in_a_function(dtype):
    layer = de.keras.layers.Embedding(1, value_dtype=dtype, initializer="ones")
    optimizer = de.DynamicEmbeddingOptimizer(v1.train.AdamOptimizer(0.25))

    @tf.function(autograph=False)
    def step():
        optimizer.minimize(lambda: tf.reduce_sum(layer([1])), var_list=layer.trainable_variables)

    step()
    step()
    # Under a constant gradient, each step of Adam is as long as its rate.
    assert float(layer.params.lookup(1)[0]) == pytest.approx(0.5, abs=0.01)


def test_a_gradient_that_a_loop_made_dense_is_refused(session):
    table = de.get_variable("table")
    rows = tf.map_fn(
        lambda key: de.embedding_lookup(table, key), KEYS, fn_output_signature=tf.float32
    )
    with pytest.raises(TypeError, match=r"look up outside tf\.while_loop"):
        sgd().minimize(tf.reduce_sum(rows))


def test_an_unseen_id_keeps_one_row(session):
    table = de.get_variable("table", dim=8, initializer=v1.random_normal_initializer(0, 0.1))
    rows = de.embedding_lookup(table, [7, 7, 8])
    train = sgd().minimize(tf.reduce_sum(rows[0]))
    before, again = session.run(rows), session.run(rows)
    assert session.run(table.size()) == 0
    np.testing.assert_array_equal(before, again)
    np.testing.assert_array_equal(before[0], before[1])
    assert (before[0] != before[2]).any()
    session.run(train)
    assert_close(session.run(rows), before - np.float32([[1], [1], [0]]))


def test_an_empty_example_trains_no_row(session):
    table = de.get_variable("table", tf.string, dim=DIM, initializer=1.0)
    rows = de.safe_embedding_lookup_sparse(table, tf.SparseTensor([[1, 0]], ["a"], [3, 1]))
    assert session.run([rows, sgd().minimize(tf.reduce_sum(rows))])[0][:, 0].tolist() == [0, 1, 0]
    assert session.run(table.export())[0].tolist() == [b"a"]


def test_threads_lose_no_update(session):
    table = de.get_variable("table", dim=2)
    train = sgd().minimize(-tf.reduce_sum(de.embedding_lookup(table, tf.range(64, dtype=tf.int64))))
    threads = [
        threading.Thread(target=lambda: [session.run(train) for _ in range(500)]) for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(session.run(table.export())[1], np.full([64, 2], 1000))


def test_a_device_setter_shares_the_state_and_keeps_lookups_on_the_worker():
    with tf.Graph().as_default() as graph, tf.device("/job:worker"):
        with v1.device(v1.train.replica_device_setter(2)):
            step, table = v1.train.create_global_step(), de.get_variable("table", dim=DIM)
            loss = tf.reduce_sum(de.embedding_lookup(table, KEYS))
            de.DynamicEmbeddingOptimizer(v1.train.AdamOptimizer()).minimize(loss, step)
        assert [each.op.name for each in v1.global_variables()[1:]] == [
            "beta1_power",
            "beta2_power",
        ]
        assert all(each.device.startswith("/job:ps") for each in v1.global_variables())
    jobs = {op.type: tf.DeviceSpec.from_string(op.device).job for op in graph.get_operations()}
    assert jobs["TfraCompatShardFind"] == jobs["TfraCompatShardUpdate"] == "ps"
    assert jobs["TfraCompatAnchorRows"] == "worker"


def test_sync_replicas_optimizer_equals_a_static_table(session):
    step, ids = v1.train.create_global_step(), v1.placeholder(tf.int64, [None])
    table, static = de.get_variable("table", dim=DIM), tf.Variable(ROWS)
    inner = v1.train.AdagradOptimizer(0.1)
    optimizer = de.DynamicEmbeddingOptimizer(v1.train.SyncReplicasOptimizer(inner, 2, 2))
    both = de.embedding_lookup(table, ids * 1000), tf.gather(static, ids)
    train = optimizer.minimize(tf.reduce_sum(tf.sin(both)), step)
    keys = np.arange(len(ROWS)) * 1000
    session.run([v1.global_variables_initializer(), table.upsert(keys, ROWS)])
    session.run([optimizer.chief_init_op, optimizer.get_init_tokens_op()])
    session.run(train, {ids: [0, 1, 2]})
    session.run(train, {ids: [2, 5]})
    session.run(optimizer.get_chief_queue_runner().enqueue_ops)
    assert_close(*session.run([table.lookup(keys), static]))
    assert np.flatnonzero((session.run(static) != ROWS).any(1)).tolist() == [0, 1, 2, 5]


def test_tables_that_are_not_trained(session):
    frozen, counts = de.Variable(trainable=False), de.Variable(value_dtype=tf.int32, name="counts")
    de.embedding_lookup(frozen, KEYS), de.embedding_lookup(counts, KEYS)
    assert v1.trainable_variables() == []
    de.enable_inference_mode()
    try:
        assert de.get_model_mode() == de.ModelMode.INFERENCE
        rows, trainable = de.embedding_lookup(
            de.get_variable("served"), KEYS, return_trainable=True
        )
    finally:
        de.enable_train_mode()
    assert tf.gradients(rows, trainable) == [None]


def test_works_beside_swapped_tables():
    tfra_compat.install()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            swapped = v1.get_variable("swapped", [4, 1], initializer=tf.zeros_initializer())
            table = de.get_variable("table")
            rows = tf.nn.embedding_lookup(swapped, [9]) + de.embedding_lookup(table, [-9])
            train = sgd().minimize(tf.reduce_sum(rows))
            session.run(v1.global_variables_initializer())
            session.run(train)
            assert session.run(rows) == -2
            assert [(each.name, each.dynamic) for each in tfra_compat.explain()] == [
                ("swapped", True)
            ]
    finally:
        tfra_compat.uninstall()


@pytest.mark.parametrize("key_dtype", [tf.int32, tf.int64])
@pytest.mark.parametrize("name", ["GradientDescentOptimizer", "AdagradOptimizer", "AdamOptimizer"])
def test_embedding_variable_equals_a_static_table(session, name, key_dtype):
    with v1.variable_scope("model", partitioner=v1.fixed_size_partitioner(3)):
        variable = ev.get_variable("table", DIM, key_dtype)
    with v1.variable_scope("model", reuse=True):
        assert ev.get_variable("table", DIM, key_dtype) is variable
    assert variable.params.shard_num == 3
    static = tf.Variable(ROWS)
    keys = tf.cast(np.arange(len(ROWS)) * 7 - 20, key_dtype)
    loss = loss_of(lambda positions: tf.nn.embedding_lookup(variable, tf.gather(keys, positions)))
    steps = [getattr(ev, name)(0.1).minimize(loss)]
    steps.append(getattr(v1.train, name)(0.1).minimize(loss_of(dense_rows(static))))
    session.run([v1.global_variables_initializer(), variable.params.upsert(keys, ROWS)])
    for _ in range(3):
        session.run(steps)
    assert_close(*session.run([tf.gather(variable, keys), static]))
    sparse = tf.SparseTensor([[0, 0], [0, 1]], keys[:2], [1, 2])
    pooled = tf.nn.embedding_lookup_sparse(variable, sparse, None, combiner="sum")
    assert_close(*session.run([pooled[0], static[0] + static[1]]))
    assert session.run(variable.total_count()).tolist() == [len(ROWS), DIM]


def test_embedding_variable_is_partitioned_over_servers():
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(2)):
        variable = ev.get_variable("table", DIM, partitioner=v1.min_max_variable_partitioner(2))
    assert [tf.DeviceSpec.from_string(each).task for each in variable.params.devices] == [0, 1]


def test_embedding_variables_are_made_directly_in_a_graph(session):
    with tf.name_scope("model"):
        made = [ev.EmbeddingVariable(tf.TensorShape([DIM]), v1.ones_initializer()) for _ in "ab"]
    assert [each.params.name for each in made] == [each.op.name for each in made]
    assert [each.op.name for each in made] == [
        "model/EmbeddingVariable",
        "model/EmbeddingVariable_1",
    ]
    train = ev.GradientDescentOptimizer(1.0).minimize(tf.nn.embedding_lookup(made[1], [-1, -1]))
    session.run(v1.global_variables_initializer())
    session.run(train)
    assert session.run([tf.gather(each, -1)[0] for each in made]) == [1, -1]


def test_a_model_trains_and_saves_its_embedding_variable(tmp_path):
    def new_model():
        model = tf.keras.Model()
        model.users = ev.EmbeddingVariable(
            name="users", ktype=tf.int64, embedding_dim=1, initializer=tf.keras.initializers.Ones()
        )
        return model

    model, restored = new_model(), new_model()
    with tf.GradientTape() as tape:
        loss = tf.nn.embedding_lookup(model.users, np.array([2**40]))
    variables = model.trainable_variables
    ev.AdamOptimizer(0.25).apply_gradients(zip(tape.gradient(loss, variables), variables))
    model.save_weights(tmp_path / "weights")
    restored.load_weights(tmp_path / "weights")
    assert_close(tf.gather(restored.users, np.array([2**40, 0])).numpy(), np.float32([[0.75], [1]]))


@pytest.mark.parametrize("name", ["nadam", "adamax"])
def test_a_step_of_several_ops_keeps_its_order_in_a_function(name):
    layer, static = de.keras.layers.Embedding(DIM), tf.Variable(ROWS)
    layer.params.upsert(KEYS, ROWS)
    ours, stock = (programs.KERAS_OPTIMIZERS[name]() for _ in range(2))
    de.DynamicEmbeddingOptimizer(ours)

    @tf.function(autograph=False)
    def step():
        ours.minimize(lambda: loss_of(lambda at: layer(KEYS[at])), layer.trainable_variables)

    for _ in range(3):
        step()
        stock.minimize(lambda: loss_of(dense_rows(static)), [static])
    assert_close(layer.params.lookup(KEYS).numpy(), static.numpy())


def test_a_checkpoint_holds_no_wrapper_of_a_slot(tmp_path):
    layer, inner = de.keras.layers.Embedding(DIM), tf.keras.optimizers.legacy.Adam()
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.mixed_precision.LossScaleOptimizer(inner))
    optimizer.minimize(lambda: tf.reduce_mean(layer(KEYS)), layer.trainable_variables)
    assert optimizer.get_slot(layer.shadow, "m").params.lookup(KEYS).numpy().all()
    with pytest.raises(KeyError):
        optimizer.get_slot(layer.shadow, "momentum")
    path = tf.train.Checkpoint(layer=layer, optimizer=optimizer).write(tmp_path / "model")
    assert not [name for name, _ in tf.train.list_variables(path) if ".OPTIMIZER_SLOT" in name]


def test_a_hook_asks_for_sizes_in_a_finalized_graph(session):
    table = de.get_variable("table", devices=["/CPU:0"] * 2)
    fill = table.upsert(KEYS, ROWS[:, :1])
    second = table.size(1)
    with v1.train.MonitoredSession() as monitored:
        assert monitored.run(table.size()) == 0
        monitored.run(fill)
        assert monitored.run(table.size()) == len(KEYS)
        assert 0 < monitored.run(table.tables[1].size()) == monitored.run(second) < len(KEYS)


@pytest.mark.parametrize("name", ["Nadam", "Adamax"])
def test_a_step_of_several_ops_keeps_its_order_on_shards_in_a_graph(name):
    new_optimizer, static = getattr(tf.keras.optimizers.legacy, name), tf.Variable(ROWS)
    stock = new_optimizer(0.1)
    for _ in range(3):
        stock.minimize(lambda: loss_of(dense_rows(static)), [static])
    with tf.Graph().as_default(), v1.Session() as session:
        layer = de.keras.layers.Embedding(DIM, devices=["/CPU:0"] * 2)
        optimizer = de.DynamicEmbeddingOptimizer(new_optimizer(0.1))
        step = optimizer.minimize(lambda: loss_of(lambda at: layer(KEYS[at])), [layer.shadow])
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        session.run(layer.params.upsert(KEYS, ROWS))
        for _ in range(3):
            session.run(step)
        rows = session.run(layer.params.lookup(KEYS))
    assert_close(rows, static.numpy())


def test_embedding_variables_with_no_name_draw_their_own_rows():
    first, second = (ev.EmbeddingVariable(DIM, v1.random_normal_initializer()) for _ in "ab")
    assert (tf.gather(first, 1) != tf.gather(second, 1)).numpy().any()


@pytest.mark.parametrize("seed", [None, 0, 5])
def test_tables_with_no_name_draw_their_own_rows_and_a_seed_repeats_them(seed):
    def first_rows():
        tf.random.set_seed(seed)
        tables = [de.Variable(dim=DIM, initializer=v1.random_normal_initializer()) for _ in "ab"]
        return [table.lookup(1).numpy().tolist() for table in tables]

    try:
        (first, second), again = first_rows(), first_rows()
    finally:
        tf.random.set_seed(None)
    assert first != second
    assert ([first, second] == again) == (seed is not None)
