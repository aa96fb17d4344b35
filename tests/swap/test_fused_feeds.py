"""The tensors inside a fused column can still be fetched and fed."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    fresh_graph,
    initialized_session,
    loss_of,
    minimize,
    tracing,
)
from harness.columns import (
    BATCH,
    COMBINE,
    FUSED,
    GRADIENT,
    SERVER,
    Feature,
    categorical,
    columns,
    compare,
    ops_of,
    outcome,
    rows_by_name,
    sparse_lookup,
)
from harness.graphs import without_graph_rewrites
from tensorflow.core.protobuf.config_pb2 import CallableOptions


def changed(value):
    """Another value that the ops which read this one may accept."""
    value = np.array(value)
    if value.dtype.kind == "f":
        return value * 1.5 + 0.25
    return value[::-1] if value.ndim else value + type(value.item())(value.dtype.kind != "S")


def test_each_tensor_of_a_fused_column_can_be_fetched_and_fed():
    """Unless swapping or another fusion refuses it by name."""

    def column():
        feature = Feature("words", is_sparse=False)
        given = {"a": feature.values, "wa": feature.weights}
        weighted = categorical("words", "a", "wa")
        embedded = columns.embedding_column(weighted, 2, initializer=rows_by_name)
        with tf.variable_scope("net", partitioner=tf.fixed_size_partitioner(2)):
            rows = columns.input_layer(given, [embedded])
        gradients = tf.gradients(tf.nn.l2_loss(rows), tf.trainable_variables(), gate_gradients=True)
        ends = [rows, *(each.values for each in gradients)]
        feeds = feature.feeds(np.random.default_rng(3), 5)
        # Shapes and constants make sense only as they are. The test below feeds one.
        tensors = [
            tensor
            for op in tf.get_default_graph().get_operations()
            for tensor in op.outputs
            if tensor.shape.rank and tensor.shape[0] is None and op.type != "Placeholder"
        ]
        return initialized_session(config=without_graph_rewrites()), ends, feeds, tensors

    with fresh_graph():
        stock, stock_ends, stock_feeds, stock_tensors = column()
    values = stock.run(stock_tensors, stock_feeds)
    with stock, fresh_graph({"keep_buckets": True}):
        session, ends, feeds, tensors = column()
        assert_close(session.run(tensors, feeds), values)
        detours = 0
        for tensor, value in zip(tensors, map(changed, values)):
            trace = tracing()
            try:
                actual = outcome(session, ends, {**feeds, tensor: value}, **trace)
            except ValueError as error:
                assert f"{tensor.name} cannot be fed" in str(error)
                assert "embedding_lookup_sparse/embedding_lookup" in tensor.name
                continue
            expected = outcome(stock, stock_ends, {**stock_feeds, tensor.name: value})
            assert_close({tensor.name: actual}, {tensor.name: expected})
            detours += not isinstance(actual, str) and not FUSED & ops_of(trace).keys()
        assert detours > 40
        session.run(ends, feeds, **trace)
        assert ops_of(trace).keys() >= FUSED
        session.close()


@pytest.mark.parametrize("device", ["", SERVER])
def test_a_run_that_feeds_inside_a_lookup_needs_nothing_before_that(device):
    def script():
        first, unfed = sparse_lookup("mean", device=device, name="first")
        second, inputs = sparse_lookup("mean", device=device, name="second")
        noise = tf.random.uniform(tf.shape(second))
        step, trace = minimize(loss_of(first, second)), tracing()
        feeds, whole = dict(zip(inputs, BATCH)), dict(zip(unfed + inputs, BATCH * 2))
        inside = {"first/embedding_lookup_sparse/SegmentSum:0": np.ones([4, DIM], np.float32)}
        inside["first/embedding_lookup_sparse/SegmentSum_1:0"] = np.full([4, 1], 2, np.float32)
        inside["first/Tile:0"] = np.eye(4, dtype=bool)
        inside[unfed[-1].name] = np.int64([4, 2])
        with initialized_session() as session:
            call = session._make_callable_from_options(
                CallableOptions(feed=inside, fetch=[first.name])
            )
            return [
                session.run([first, second, noise, step], whole, **trace),
                session.run([first, second, noise], {**feeds, **inside}),
                session.run([first, noise, step], {**whole, "second/Greater/y:0": 1.5}),
                call(*inside.values()),
                session.run([first, second, noise, step], whole),
            ], [trace]

    [ops] = compare(script)
    assert ops[GRADIENT] == 2
    assert ops["TfraCompatPackMessage"] == (3 if device else 0)


def test_a_run_can_feed_inside_a_lookup_beside_one_in_a_loop():
    def script():
        rows, inputs = sparse_lookup("mean", name="lookup")
        table, ids = tf.trainable_variables(), tf.SparseTensor(*inputs[:2], inputs[3])
        tf.disable_control_flow_v2()
        _, total = tf.while_loop(
            lambda turn, _: turn < 2,
            lambda turn, total: (turn + 1, total + tf.nn.safe_embedding_lookup_sparse(table, ids)),
            (0, rows),
            (tf.TensorShape([]), tf.TensorShape(None)),
        )
        feeds, trace = {**dict(zip(inputs, BATCH)), "lookup/Greater/y:0": 1.5}, tracing()
        with initialized_session() as session:
            return session.run(total, feeds, **trace), [trace]

    [ops] = compare(script)
    assert ops[COMBINE] == 1


def test_partial_run_cannot_feed_inside_a_lookup():
    with fresh_graph({}):
        rows, inputs = sparse_lookup("sum", name="lookup")
        feeds = dict(zip(inputs, BATCH))
        inside = {**feeds, "lookup/Tile:0": np.eye(4, dtype=bool)}
        with initialized_session() as session:
            handle = session.partial_run_setup(rows, list(feeds))
            assert_close(session.partial_run(handle, rows, feeds), session.run(rows, feeds))
            handle = session.partial_run_setup(rows, list(inside))
            with pytest.raises(ValueError, match="fuse=False"):
                session.partial_run(handle, rows, inside)
