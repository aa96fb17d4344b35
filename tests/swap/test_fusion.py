"""Fusion changes how many ops and messages a step takes, and nothing else."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    BATCH_SIZE,
    DIM,
    ROWS,
    Batch,
    InTurn,
    assert_close,
    assert_matches_stock,
    assert_script_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    tracing,
    train,
)
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import tfra_compat

lookup = tf.nn.embedding_lookup
# To lowering, this is another task than that of ops with no device.
SERVER = "/job:localhost/replica:0/task:0"
NAMES = ["first", "second", "third"]


def remote_tables():
    with tf.device(SERVER):
        return [
            table_of(distinct_rows(ROWS, DIM, seed=seed), name, parts=2)
            for seed, name in enumerate(NAMES)
        ]


def ops_of_a_step(model, **options):
    with fresh_graph(options):
        batch, trace = Batch(), tracing()
        step = model(batch)
        with initialized_session() as session:
            session.run(step["train"], batch.feeds(0), **trace)
    graphs = trace["run_metadata"].partition_graphs
    return collections.Counter(node.op for graph in graphs for node in graph.node)


def safe_lookup(batch, hashed=False, default_id=None):
    ids = batch.sparse_ids(empty_rows=True, lowest=-3)
    if hashed:
        ids = ids.with_values(tf.strings.to_hash_bucket_fast(tf.as_string(ids.values), ROWS))
    return train(tf.nn.safe_embedding_lookup_sparse(make_table(), ids, default_id=default_id))


@pytest.mark.parametrize("hashed", [False, True])
def test_a_safe_lookup_prepares_and_routes_its_ids_in_two_ops(hashed):
    apart = {"SparseFillEmptyRows", "Unique", "DynamicPartition", "UnsortedSegmentSum"}
    fused = {"TfraCompatPrepareBags", "TfraCompatPartition"}
    for fuse, present, absent in ((True, fused, apart), (False, apart, fused)):
        ops = ops_of_a_step(lambda batch: safe_lookup(batch, hashed), fuse=fuse).keys()
        assert present <= ops
        assert not absent & ops


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("default_id", [None, 5])
def test_every_tensor_of_a_safe_lookup_keeps_its_value(fuse, default_id):
    def model(batch):
        step = safe_lookup(batch, default_id=default_id)
        operations = tf.get_default_graph().get_operations()
        inside = [op for op in operations if op.name.startswith("embedding_lookup/")]
        return InTurn([tensor for op in inside for tensor in op.outputs], step)

    assert_matches_stock(model, dynamic=["table"], fuse=fuse)


def test_sparse_ids_out_of_order_and_none_at_all():
    def script():
        ids = tf.sparse_placeholder(tf.int64, [None, None])
        table = table_of(distinct_rows(ROWS, DIM))
        step = train(tf.nn.safe_embedding_lookup_sparse(table, ids))
        session = initialized_session()
        batches = [
            ([[3, 0], [0, 1], [3, 1], [0, 0]], [4, 9, -1, 4], [5, 2]),
            (np.zeros([0, 2]), [], [3, 2]),
        ]
        return session, [session.run(step, {ids: each}) for each in batches]

    assert_script_matches_stock(script, dynamic=["table"])


def test_a_sparse_id_outside_its_shape_is_an_error():
    tfra_compat.install()
    ids = tf.sparse_placeholder(tf.int64, [None, None])
    rows = tf.nn.safe_embedding_lookup_sparse(make_table(), ids)
    with initialized_session() as session, pytest.raises(tf.errors.InvalidArgumentError):
        session.run(rows, {ids: ([[7, 0]], [1], [2, 2])})


def independent(batch):
    return train(*(lookup(table, batch.ids()) for table in remote_tables()))


def chained(batch):
    """The ids of the later lookups come from the rows of the first."""
    first, *others = remote_tables()
    rows = lookup(first, batch.ids())
    ids = tf.argmax(rows, 1)
    return train(rows, *(lookup(table, ids) for table in others))


def conditional(batch):
    first, second, third = remote_tables()
    ids, flag = batch.ids(), batch.flag()
    either = tf.cond(flag, lambda: lookup(first, ids), lambda: lookup(second, ids))
    always = lookup(third, ids)
    return train(tf.cond(flag, lambda: always * 2, lambda: always), either)


def looped(batch):
    first, second, third = remote_tables()
    rows = lookup(first, batch.ids())
    scaled = tf.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x + rows), (0, 0 * rows))[1]
    return train(lookup(second, tf.argmax(scaled, 1)), lookup(third, batch.ids()), scaled)


@pytest.mark.parametrize("control_flow_v2", [False, True])
@pytest.mark.parametrize("model", [independent, chained, conditional, looped])
def test_packed_messages_keep_the_numbers(model, control_flow_v2):
    assert_matches_stock(model, dynamic=NAMES, steps=6, control_flow_v2=control_flow_v2)


def test_a_step_sends_ids_rows_and_gradients_once_each():
    assert ops_of_a_step(independent)["TfraCompatPackMessage"] == 3
    assert ops_of_a_step(independent, fuse=False)["TfraCompatPackMessage"] == 0


def repeated_ids(batch):
    return batch.ids() % 5 * 3


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_server_gets_each_id_and_its_gradient_once(resource, dtype):
    def model(batch):
        with tf.device(SERVER):
            table = make_table(shape=(ROWS, 2, 3), dtype=dtype, use_resource=resource)
        ids = tf.cast(tf.reshape(repeated_ids(batch), [2, -1]), tf.int32)
        return train(lookup(table, ids), optimizer=tf.train.AdagradOptimizer(0.1))

    ops = ops_of_a_step(model)
    assert ops["TfraCompatSpread"] == ops["TfraCompatCollect"] == 1
    assert not {"GatherV2", "ParallelDynamicStitch", "TfraCompatPartition"} & ops.keys()
    assert_matches_stock(model, dynamic=["table"])


@pytest.mark.parametrize(
    "optimizer",
    [tf.train.GradientDescentOptimizer, tf.train.AdamOptimizer, tf.train.FtrlOptimizer],
)
def test_every_tensor_of_a_remote_lookup_keeps_its_value_in_a_training_step(optimizer):
    def model(batch):
        tables = remote_tables()
        rows = [lookup(table, repeated_ids(batch), name="lookup") for table in tables]
        twice = lookup(tables[0], batch.ids(), name="lookup")
        operations = tf.get_default_graph().get_operations()
        inside = [each for op in operations if op.name.startswith("lookup") for each in op.outputs]
        return inside, train(tf.concat([*rows, twice], 1), optimizer=optimizer(0.1))

    assert_matches_stock(model, dynamic=NAMES)


@pytest.mark.parametrize("device", ["", SERVER])
@pytest.mark.parametrize("dense_pieces", [1, 17])
@pytest.mark.parametrize("axis", [-1, 0])
def test_updates_read_the_gradient_of_a_concatenation_in_place(device, dense_pieces, axis):
    def model(batch):
        with tf.device(device):
            tables = [make_table(name, parts=2 if device else None) for name in NAMES]
        ids = tf.placeholder_with_default(repeated_ids(batch), [None])
        pieces = [lookup(tables[0], ids), lookup(tables[1], batch.ids())]
        # Side by side, these rows are not evenly spaced.
        pairs = lookup(tables[2], tf.stack([ids, batch.ids()], 1))
        pieces.append(tf.reshape(pairs, [-1, 2 * DIM if axis else DIM]))
        dense = [tf.ones([BATCH_SIZE, DIM])] * dense_pieces
        joined = tf.reshape(
            tf.concat([*dense, *pieces], axis), [(dense_pieces + 4) * BATCH_SIZE, DIM]
        )
        return train(joined, optimizer=tf.train.AdagradOptimizer(0.1))

    ops = ops_of_a_step(model)
    cuts = ops["SplitV"] if dense_pieces > 16 else ops["Slice"]
    assert (cuts == 0) == (axis == -1)
    assert_matches_stock(model, dynamic=NAMES)


def test_a_run_needs_and_changes_only_what_it_asks_for():
    def script():
        counter = tf.data.make_one_shot_iterator(tf.data.Dataset.range(ROWS).batch(2)).get_next()
        ids = [tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [None]), counter]
        rows = [lookup(*each) for each in zip(remote_tables(), ids)]
        steps = [train(each) for each in rows]
        session = initialized_session()
        options = CallableOptions(feed=[ids[1].name], fetch=[rows[1].name])
        return session, [
            session.run(rows[0], {ids[0]: [1, 2]}),
            session.run(steps[1], {ids[1]: [3, 3]}),
            session._make_callable_from_options(options)(np.array([3], np.int64)),
            session.run(steps[2], {counter: [5, 6]}),
            session.make_callable(steps[2])(),
            session.run(counter),
        ]

    assert_script_matches_stock(script, dynamic=NAMES)


def test_partial_run_of_packed_lookups_names_the_switch():
    def run():
        ids = tf.placeholder(tf.int64, [None])
        rows = [lookup(table, ids) for table in remote_tables()]
        with initialized_session() as session:
            return session.partial_run(session.partial_run_setup(rows, ids), rows, {ids: [1]})

    with fresh_graph({}), pytest.raises(ValueError, match="fuse=False"):
        run()
    with fresh_graph({"fuse": False}):
        actual = run()
    with fresh_graph():
        assert_close(actual, run())
