"""Everything that a script does with a Session works on the lowered graph as on its own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    InTurn,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    assert_script_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    table_of,
    train,
)

import tfra_compat

START = distinct_rows(ROWS, DIM)
BATCHES = np.random.default_rng(0).integers(ROWS, size=(3, 8))


def build(parts=3, **arguments):
    table, ids = table_of(START, parts=parts, **arguments), tf.placeholder(tf.int64, [None], "ids")
    return table, ids, train(tf.nn.embedding_lookup(table, ids, name="rows"))


def run_all(session, ids, step):
    return [session.run(step, {ids: batch}) for batch in BATCHES]


def session_opened_before_the_model():
    session = tf.Session()
    assert session.run(tf.constant(3)) == 3
    _, ids, step = build()
    assert session.graph is tf.get_default_graph()
    session.run(tf.global_variables_initializer())
    return session, run_all(session, ids, step)


def lookup_and_optimizer_added_after_the_first_run():
    table, ids, step = build()
    session = initialized_session()
    results = run_all(session, ids, step)
    adam = tf.train.AdamOptimizer(0.05)
    later_step = train(tf.nn.embedding_lookup(table, ids // 2), optimizer=adam)
    session.run(tf.variables_initializer(adam.variables()))
    return session, [results, run_all(session, ids, later_step), session.run(tf.reduce_max(table))]


def feeds_and_fetches_by_name():
    _, _, step = build(parts=None)
    rows = step["outputs"][0].name
    session = initialized_session()
    return session, [
        session.run([rows, step["train"].name], {"ids:0": BATCHES[0]}),
        session.run(step, {"ids:0": BATCHES[1], rows: START[:8]}),
    ]


def callables():
    _, ids, step = build()
    session = initialized_session()
    with_feeds = session.make_callable(step, [ids])
    without_feeds = session.make_callable(tf.reduce_sum(tf.trainable_variables()[0]))
    return session, [(with_feeds(batch), without_feeds()) for batch in BATCHES]


def partial_run():
    _, ids, step = build()
    scale = tf.placeholder(tf.float32, [])
    scaled = step["loss"] * scale
    session = initialized_session()
    handle = session.partial_run_setup([step["outputs"][0], scaled], [ids, scale])
    rows = session.partial_run(handle, step["outputs"][0], {ids: BATCHES[0]})
    return session, [rows, session.partial_run(handle, scaled, {scale: 2.0})]


def py_func():
    ids = tf.placeholder(tf.int64, [None])
    rows = tf.nn.embedding_lookup(table_of(START), tf.py_func(np.sort, [ids], tf.int64))
    step = train(rows), tf.py_func(np.tanh, [rows], tf.float32)
    session = initialized_session()
    return session, run_all(session, ids, step)


def dataset_with_a_vocabulary():
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(np.arange(ROWS).astype(str), np.arange(ROWS)), 0
    )
    dataset = tf.data.Dataset.from_tensor_slices(BATCHES.astype(str)).map(vocabulary.lookup)
    iterator = tf.data.make_initializable_iterator(dataset)
    step = train(tf.nn.embedding_lookup(table_of(START), iterator.get_next()))
    session = initialized_session()
    session.run(iterator.initializer)
    results = [session.run(step) for _ in BATCHES]
    with pytest.raises(tf.errors.OutOfRangeError):
        session.run(step)
    return session, results


def finalized_graph():
    _, ids, step = build()
    initialize = tf.global_variables_initializer()
    graph = tf.get_default_graph()
    graph.finalize()
    before = graph.as_graph_def()
    session = tf.Session()
    session.run(initialize)
    results = run_all(session, ids, step)
    assert graph.as_graph_def() == before
    return session, results


def load():
    table, ids = make_table(shape=[50_000, DIM]), tf.placeholder(tf.int64, [None])
    step = train(tf.nn.embedding_lookup(table, ids))
    session = initialized_session()
    for seed, part in enumerate(table):
        part.load(distinct_rows(*part.shape, seed=seed), session)
    return session, run_all(session, ids, step)


def initial_value_from_a_placeholder():
    start, ids = tf.placeholder(tf.float32, [ROWS, DIM]), tf.placeholder(tf.int64, [None])
    step = train(tf.nn.embedding_lookup(tf.Variable(start, name="table"), ids))
    session = tf.Session()
    session.run(tf.global_variables_initializer(), {start: START})
    return session, run_all(session, ids, step)


def initialized_value():
    # TensorFlow 2.15 has this method on ref variables only, and it races in a v2 cond.
    tf.disable_control_flow_v2()
    table, ids, step = build(parts=None, use_resource=False)
    tf.Variable(table.initialized_value() * 2, name="copy")
    session = initialized_session()
    return session, run_all(session, ids, step)


def two_sessions_have_their_own_rows():
    _, ids, step = build()
    first, second = initialized_session(), initialized_session()
    with first:
        results = [run_all(first, ids, step), run_all(second, ids, step)]
    return second, [results, run_all(second, ids, step)]


def grpc_server_keeps_the_rows_between_sessions():
    _, ids, step = build()
    target = tf.train.Server.create_local_server().target
    with initialized_session(target) as session:
        results = run_all(session, ids, step)
    session = tf.Session(target)
    return session, [results, run_all(session, ids, step)]


@pytest.mark.parametrize(
    "script",
    [
        session_opened_before_the_model,
        lookup_and_optimizer_added_after_the_first_run,
        feeds_and_fetches_by_name,
        callables,
        partial_run,
        py_func,
        dataset_with_a_vocabulary,
        finalized_graph,
        load,
        initial_value_from_a_placeholder,
        initialized_value,
        two_sessions_have_their_own_rows,
        grpc_server_keeps_the_rows_between_sessions,
    ],
)
def test_script(script):
    assert_script_matches_stock(script, dynamic=["table"])


def test_keras_in_graph_mode():
    def script():
        session = tf.Session()
        tf.keras.backend.set_session(session)
        layer = tf.keras.layers.Embedding(ROWS, DIM, input_length=8, name="words")
        model = tf.keras.Sequential([layer])
        model.compile(tf.keras.optimizers.legacy.Adam(0.05), "mse")
        layer.set_weights([START])
        losses = [model.train_on_batch(BATCHES, distinct_rows(3, 8, DIM)) for _ in range(3)]
        return session, [losses, model.predict(BATCHES), layer.get_weights()]

    assert_script_matches_stock(script, dynamic=["words/embeddings"])


def test_ref_variables_that_are_not_tables_stay_refs():
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=None), batch.ids())
        return InTurn(train(rows @ make_table("kernel", [DIM, 2], None)), ["kernel:0", "table:0"])

    assert "VariableV2" in assert_matches_stock(model, dynamic=["table"], ref_variables=True)


@pytest.mark.parametrize("parts", [None, 3])
@pytest.mark.parametrize("written_under", [None, {}], ids=["stock", "swapped"])
def test_imported_meta_graph(written_under, parts):
    with fresh_graph(written_under):
        _, ids, step = build(parts)
        meta_graph = tf.train.export_meta_graph()

    def script():
        tf.train.import_meta_graph(meta_graph)
        session = initialized_session()
        return session, run_all(session, ids.name, [step["loss"].name, step["train"].name])

    assert_script_matches_stock(script, dynamic=["table"])


def test_later_use_that_a_table_cannot_serve_fails_alone_and_names_the_way_out():
    tfra_compat.install()
    table, ids, step = build(parts=None)
    with initialized_session() as session:
        logits = tf.matmul(START, table, transpose_b=True)
        dense_step = tf.train.GradientDescentOptimizer(0.1).minimize(loss_of(logits))
        with pytest.raises(tf.errors.OpError, match="exclude="):
            session.run(dense_step)
        assert_close(session.run(step, {ids: BATCHES[0]})["outputs"][0], START[BATCHES[0]])


def test_open_session_keeps_its_tables_after_uninstall():
    tfra_compat.install()
    _, ids, step = build(parts=None)
    with initialized_session() as session:
        tfra_compat.uninstall()
        doubled = step["outputs"][0] * 2
        assert_close(
            session.run(doubled, {ids: [1, ROWS + 1]}), START[[1, 1]] * np.float32([[2], [0]])
        )
    with initialized_session() as session, pytest.raises(tf.errors.InvalidArgumentError):
        session.run(doubled, {ids: [ROWS + 1]})


def test_threads_that_share_a_session_lose_no_update():
    tfra_compat.install()
    table = make_table(shape=[64, DIM], initializer=tf.zeros_initializer())
    rows = tf.nn.embedding_lookup(table, tf.range(64))
    step = tf.train.GradientDescentOptimizer(1.0).minimize(-tf.reduce_sum(rows))
    with initialized_session() as session, ThreadPoolExecutor(4) as pool:
        list(pool.map(session.run, [step] * 1000))
        np.testing.assert_array_equal(session.run(rows), 1000)
    assert_decisions(dynamic=["table"])
