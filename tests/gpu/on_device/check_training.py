"""Models with storage="gpu" against stock TensorFlow."""

import ctypes

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    InTurn,
    assert_estimator_matches_stock,
    assert_matches_stock,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    tracing,
    train,
)
from harness.optimizers import OPTIMIZERS

import tfra_compat
from tfra_compat import TableOptions

ON_GPU = {"": TableOptions(storage="gpu")}
GPU_OPS = {"TfraCompatGpuFind", "TfraCompatGpuUpdate"}


def nodes_of(trace):
    return [node for graph in trace["run_metadata"].partition_graphs for node in graph.node]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sgd", tf.float32),
        ("adagrad", tf.float32),
        ("adagrad_da", tf.float32),
        ("ftrl_shrinkage", tf.float32),
        ("adam", tf.float32),
        ("keras_amsgrad", tf.float32),
        ("keras_rmsprop", tf.float32),
        ("adagrad", tf.float16),
        ("momentum", tf.bfloat16),
    ],
)
def test_optimizers(name, dtype):
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=2, dtype=dtype), batch.ids(shape=[2]))
        return train(rows, optimizer=OPTIMIZERS[name]())

    assert assert_matches_stock(model, dynamic=["table"], tables=ON_GPU) >= GPU_OPS


@pytest.mark.parametrize("old_style", [False, True])
def test_lookups_in_loops_and_branches(old_style):
    def model(batch):
        table, ids = make_table(parts=None), batch.ids(dtype=tf.int32)
        rows = tf.nn.embedding_lookup(table, ids)
        branch = tf.cond(batch.flag(), lambda: tf.gather(table, ids // 2), lambda: rows * 2)
        _, summed = tf.while_loop(
            lambda i, _: i < 2, lambda i, total: (i + 1, total + tf.gather(table, i)), [0, rows]
        )
        return InTurn(summed, train(rows, branch))

    style = {"ref_variables": old_style, "control_flow_v2": not old_style}
    assert assert_matches_stock(model, dynamic=["table"], tables=ON_GPU, **style) >= GPU_OPS


def test_scalar_operands_and_parts_of_rows():
    def model(batch):
        table, ids = make_table(parts=None), batch.ids()
        cells = tf.stack([ids, ids % DIM], axis=1)
        return InTurn(
            tf.group(tf.scatter_add(table, ids, 0.5)),
            tf.group(tf.scatter_nd_add(table, cells, batch.floats())),
            [tf.nn.embedding_lookup(table, ids), tf.gather_nd(table, cells)],
        )

    assert assert_matches_stock(model, dynamic=["table"], tables=ON_GPU) >= GPU_OPS


def test_a_canned_estimator_with_one_table_on_each_side():
    hashed = tf.feature_column.categorical_column_with_hash_bucket("word", ROWS)

    def make_estimator(**config):
        return tf.estimator.DNNLinearCombinedRegressor(
            linear_feature_columns=[hashed],
            dnn_feature_columns=[tf.feature_column.embedding_column(hashed, DIM)],
            dnn_hidden_units=[3],
            config=tf.estimator.RunConfig(**config),
        )

    assert_estimator_matches_stock(
        make_estimator,
        lambda batch: ({"word": batch.sparse_words()}, batch.floats()),
        dynamic=[
            "dnn/input_from_feature_columns/input_layer/word_embedding/embedding_weights",
            "linear/linear_model/word/weights",
        ],
        tables={"embedding": TableOptions(storage="gpu")},
    )


@pytest.mark.parametrize("storage", ["gpu", "memory"])
@pytest.mark.parametrize("variable_on", ["", "/cpu:0", "/device:{}:0"])
def test_placement_beside_a_model_on_the_gpu(device_type, variable_on, storage):
    start = distinct_rows(ROWS, DIM)
    with fresh_graph({"tables": {"": TableOptions(storage=storage)}}):
        with tf.device(variable_on.format(device_type)):
            table = tf.get_variable("table", initializer=start)
        with tf.device(f"/device:{device_type}:0"):
            ids = tf.placeholder(tf.int64, [None])
            rows = tf.nn.embedding_lookup(table, ids, name="lookup")
            dense = tf.identity(rows, name="dense")
            with tf.colocate_with(table):
                update = tf.raw_ops.ResourceScatterAdd(
                    resource=table.handle, indices=ids, updates=dense, name="update"
                )
        trace = tracing()
        with initialized_session() as session:
            session.run(update, {ids: [3, 5]}, **trace)
            np.testing.assert_array_equal(session.run(dense, {ids: [3]}), 2 * start[[3]])

    nodes = nodes_of(trace)
    placed = {node.name: tf.DeviceSpec.from_string(node.device).device_type for node in nodes}
    rows_on = device_type if storage == "gpu" else "CPU"
    assert [placed[name] for name in ("table", "lookup", "update")] == ["CPU", rows_on, rows_on]
    if storage == "gpu":
        received = [node.attr["tensor_type"].type for node in nodes if node.op.endswith("Recv")]
        assert tf.float32.as_datatype_enum not in received


def test_an_op_that_must_stay_on_the_cpu_takes_the_lookup_with_it():
    start = distinct_rows(ROWS, DIM)
    with fresh_graph({"tables": ON_GPU}):
        rows = tf.gather(table_of(start, parts=None), tf.constant([4, 2], tf.int64), name="lookup")
        with tf.colocate_with(tf.get_default_graph().get_operation_by_name("lookup")):
            text = tf.as_string(rows)
        trace = tracing()
        with initialized_session() as session:
            found = session.run(text, **trace).astype(float)
    np.testing.assert_allclose(found, start[[4, 2]], atol=1e-6)
    assert ["CPU" in node.device for node in nodes_of(trace) if node.op in GPU_OPS] == [True]


def test_a_bad_id_or_shape_is_refused_whole():
    with fresh_graph({"tables": {"": TableOptions(storage="gpu", out_of_range="key")}}):
        start = distinct_rows(ROWS, DIM)
        table = table_of(start, parts=None)
        ids, values = tf.placeholder(tf.int64), tf.placeholder(tf.float32)
        rows, add = tf.nn.embedding_lookup(table, ids), tf.group(tf.scatter_add(table, ids, values))
        with initialized_session() as session:
            for fetch in (rows, add):
                with pytest.raises(tf.errors.InvalidArgumentError, match=r"'table': id -3 is neg"):
                    session.run(fetch, {ids: [1, -3], values: np.ones([2, DIM])})
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"must have shape \[2,4\]"):
                session.run(add, {ids: [1, 2], values: np.ones([1, DIM])})
            session.run(add, {ids: [], values: np.ones([0, DIM])})
            np.testing.assert_array_equal(session.run(rows, {ids: [1, 2]}), start[[1, 2]])


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_a_step_waits_for_the_device_only_while_tables_grow(device_type, dtype, optimizer):
    if device_type == "GPU":
        pytest.skip("only the stand-in counts waits")
    waits = ctypes.CDLL(None).TfraCompatWaitsForDevice
    with fresh_graph({"tables": ON_GPU}):
        ids = tf.placeholder(dtype, [None])
        tables = [tf.get_variable(f"table_{i}", [1_000_000, DIM]) for i in range(3)]
        rows = tf.concat([tf.nn.embedding_lookup(table, ids) for table in tables], 1)
        step = train(rows, optimizer=OPTIMIZERS[optimizer]())
        sizes = [tfra_compat.table(table).size() for table in tables]
        with initialized_session() as session:

            def steps_that_wait(batches):
                counts = [waits()]
                for batch in batches:
                    session.run(step, {ids: batch})
                    counts.append(waits())
                return np.count_nonzero(np.diff(counts))

            batches = np.arange(2000).reshape(200, 10)
            assert 0 < steps_that_wait(batches) < 40
            assert steps_that_wait(batches) == 0
            assert session.run(sizes) == [2000] * 3


def test_a_parameter_server_holds_the_table(device_type):
    server = tf.train.Server.create_local_server()
    start = distinct_rows(ROWS, DIM)
    with fresh_graph({"tables": ON_GPU}), tf.device("/job:localhost/task:0"):
        table = table_of(start, parts=None)
        with tf.control_dependencies([tf.scatter_mul(table, [7], 3.0)]):
            rows = tf.nn.embedding_lookup(table, [7, 8], name="lookup")
        trace = tracing()
        with initialized_session(server.target) as session:
            np.testing.assert_array_equal(session.run(rows, **trace), [3 * start[7], start[8]])
    placed = [node.device for node in nodes_of(trace) if node.op in GPU_OPS]
    assert [device_type in device for device in placed] == [True, True]
