"""Feature columns run as a few fused ops, and give stock TensorFlow's numbers and errors."""

import functools
import itertools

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
    loss_of,
    minimize,
    table_of,
    tracing,
)
from harness.columns import (
    BATCH,
    COMBINE,
    FUSED,
    GRADIENT,
    PREPARE,
    WORDS,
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
from harness.optimizers import OPTIMIZERS

import tfra_compat

STOCK = {"SparseFillEmptyRows", "SparseReshape", "SegmentSum", "Unique", "ParallelDynamicStitch"}
COMBINERS = ("sum", "mean", "sqrtn")


def clipped(optimizer, loss):
    gradients, variables = zip(*optimizer.compute_gradients(loss))
    return optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 0.5)[0], variables))


def train_columns(seed, config, *, is_weighted, is_sparse, combiner, optimizer):
    """Trains columns whose other settings come from `seed`. Returns the results and the ops."""
    random = np.random.default_rng(seed)
    kind = random.choice(["words", "words", "ids"])
    batch_size = None if is_sparse else random.choice([None, 5])
    features = [Feature(kind, is_sparse, batch_size) for _ in range(2)]
    given = {"a": features[0].values, "b": features[1].values}
    given.update(wa=features[0].weights, wb=features[1].weights)
    both = [categorical(kind, key, is_weighted and f"w{key}") for key in "ab"]
    settings = {"combiner": combiner, "initializer": rows_by_name}
    settings["max_norm"] = random.choice([None, None, 0.9])
    width, layer = random.choice([1, 3, 8, 16]), random.choice(["input_layer", "shared", "keras"])
    partitioner = random.choice([None, tf.fixed_size_partitioner(3)])
    with tf.variable_scope("net", partitioner=partitioner):
        if layer == "shared":
            embedded = columns.shared_embedding_columns(both, width, **settings)
        else:
            embedded = [columns.embedding_column(each, width, **settings) for each in both]
        if layer == "keras":
            deep = tf.keras.layers.DenseFeatures(embedded, partitioner=partitioner)(given)
        else:
            deep = columns.input_layer(given, embedded)
    with tf.variable_scope(
        "wide", partitioner=tf.min_max_variable_partitioner(2, min_slice_size=1)
    ):
        wide = columns.linear_model(given, both[:1], units=2, sparse_combiner=combiner)
    loss, made = loss_of(deep, wide), OPTIMIZERS[optimizer]()
    is_clipped = isinstance(made, tf.train.Optimizer) and random.random() < 0.3
    step = clipped(made, loss) if is_clipped else minimize(loss, made)

    def feeds(size):
        return {key: value for each in features for key, value in each.feeds(random, size).items()}

    trace = tracing()
    with initialized_session(config=config) as session:
        results = [session.run([deep, wide, step], feeds(size), **trace) for size in (7, 1, 6, 30)]
        # A linear model refuses an empty batch.
        results += [outcome(session, each, feeds(0)) for each in (deep, wide)]
        results.append(session.run([deep, wide], feeds(30)))
    return results, ops_of(trace)


# An optimizer with no slot, one with a sparse op, and those that are written in other ways.
_OPTIMIZERS = "sgd adagrad momentum ftrl adam keras_adagrad keras_adam keras_rmsprop".split()
_FORMS = list(itertools.product([False, True], [False, True], COMBINERS))


@pytest.mark.parametrize("seed", range(len(_FORMS)))
def test_columns_match_stock_fused_or_not(seed):
    form = dict(zip(("is_weighted", "is_sparse", "combiner"), _FORMS[seed % len(_FORMS)]))
    run = functools.partial(train_columns, seed, **form, optimizer=_OPTIMIZERS[seed % 8])
    # Keras cannot train ref variables.
    behaviour = {"ref_variables": seed % 5 == 4 and "keras" not in run.keywords["optimizer"]}
    options = {"keep_buckets": seed % 4 in (1, 2)}
    with fresh_graph(**behaviour):
        expected, _ = run(without_graph_rewrites())
    with fresh_graph(options, **behaviour):
        actual, ops = run(None if seed % 2 else without_graph_rewrites())
        assert all(record.dynamic for record in tfra_compat.explain())
    assert_close(actual, expected)
    # After 2.15, TensorFlow looks up a table of one partition in another way.
    assert ops[COMBINE] == ops[GRADIENT] >= (3 if tf.__version__.startswith("2.15") else 1)
    assert ops[COMBINE] < 3 or not {"SparseFillEmptyRows", "SparseReshape"} & ops.keys()
    if seed % 4 == 0:
        with fresh_graph({**options, "fuse": False}, **behaviour):
            actual, ops = run(without_graph_rewrites())
        assert_close(actual, expected)
        assert not FUSED & ops.keys()


def by_layers(features, column):
    deep = columns.input_layer(features, [columns.embedding_column(column, DIM)])
    return minimize(loss_of(deep, columns.linear_model(features, [column])))


def by_canned_estimator(features, column):
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        "ram://unused",
        linear_feature_columns=[column],
        dnn_feature_columns=[columns.embedding_column(column, DIM)],
        dnn_hidden_units=[2],
    )
    tf.train.get_or_create_global_step()
    return estimator.model_fn(features, [[0.0], [1.0]], "train", estimator.config).train_op


@pytest.mark.parametrize("model", [by_layers, by_canned_estimator])
def test_an_embedding_and_a_linear_weight_share_their_ids(model):
    with fresh_graph({}):
        words = tf.placeholder(tf.string, [None])
        with tf.variable_scope("net", partitioner=tf.min_max_variable_partitioner(2, 0, 8)):
            step = model({"a": words}, categorical("words", "a"))
        with initialized_session() as session:
            session.run(step, {words: ["w1", ""]}, **(trace := tracing()))
    ops = ops_of(trace)
    assert (ops["StringToHashBucketFast"], ops[PREPARE], ops[COMBINE], ops[GRADIENT]) == (
        1,
        1,
        2,
        2,
    )
    assert not {*STOCK, "Where", "GatherNd"} & ops.keys()


_NONE = np.zeros([0, 2])
_ODD_BATCHES = [
    ([[1, 0]], [3], [], [2, 1]),
    ([[1, 0]], [-1], [1, 2], [2, 1]),
    ([[1, 0]], [3], [1, 2], [2, 1]),
    ([[0, 0], [1, 0]], [3, 4], [2], [2, 1]),
    ([[0, 0], [1, 0]], [3, -1], [2], [2, 1]),
    ([[0, 0], [1, 0]], [3, 4], [], [2, 1]),
    ([[0, 0], [1, 0]], [3, 4], [1, 2, 3], [2, 1]),
    ([[0, 0]], [3, 4], [1, 2], [2, 1]),
    ([[0, 0]], [3, -1], [1, 2], [2, 1]),
    ([[0, 0], [1, 0]], [3], [1], [2, 1]),
    ([[2, 0]], [3], [1], [2, 1]),
    ([[-1, 0]], [3], [1], [2, 1]),
    ([[2, 0]], [3], [-1], [2, 1]),
    ([[2, 0]], [-1], [1], [2, 1]),
    ([[0, 7]], [3], [1], [2, 1]),
    ([[0, 0]], [3], [1], [0, 1]),
    ([[0, 0]], [3], [1], [2, 0]),
    ([[0, 0], [0, 1]], [3, 4], [np.nan, 2], [1, 2]),
    ([[0, 0]], [3], [1e-30], [1, 1]),
    (_NONE, [], [1], [2, 1]),
    (_NONE, [], [], [2, 0]),
    (_NONE, [], [], [0, 0]),
    (_NONE, [], [], [2, -3]),
]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_odd_batches_give_what_stock_gives_or_fail_as_there(is_weighted):
    def script():
        rows, inputs = sparse_lookup("sqrtn", is_weighted)
        step, trace = minimize(loss_of(rows)), tracing()
        with initialized_session() as session:
            feeds = (dict(zip(inputs, batch)) for batch in _ODD_BATCHES)
            results = [outcome(session, [rows, step], each, **trace) for each in feeds]
            assert 4 < results.count("invalid argument") < len(results) - 4
            return [results, session.run(tf.global_variables())], [trace]

    [ops] = compare(script)
    assert ops.keys() >= FUSED


def test_dense_weights_that_do_not_line_up_with_their_values():
    def script():
        words, weights = (tf.placeholder(each, [None, None]) for each in (tf.string, tf.float32))
        column = categorical("words", "a", "wa")
        embedded = columns.embedding_column(column, DIM, initializer=rows_by_name)
        rows, trace = columns.input_layer({"a": words, "wa": weights}, [embedded]), tracing()
        batches = [
            ([["w1", ""], ["w2", "w3"]], [[0, 2], [3, 4]]),
            ([["w1", "w2"]], [[1], [np.nan]]),
            ([["w1"]], [[-0.0]]),
            ([["w1", "w2", "w3"]], [[1, 0, 2]]),
            ([["w1", ""]], [[1, 2]]),
        ]
        with initialized_session() as session:
            feeds = (dict(zip((words, weights), batch)) for batch in batches)
            return [outcome(session, rows, each, **trace) for each in feeds], [trace]

    [ops] = compare(script)
    assert (ops[PREPARE], ops["Where"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "fused"),
    [({"default_id": 5}, FUSED), ({"rank": 3}, FUSED), ({"is_in_loop": True}, {PREPARE})],
)
def test_lookups_that_no_column_writes(arguments, fused):
    def script():
        settings = {key: value for key, value in arguments.items() if key != "is_in_loop"}
        indices, ids, weights, shape = BATCH
        if "rank" in settings:
            indices, shape = [[row // 2, row % 2, at] for row, at in indices], [2, 2, 2]
        rows, inputs = sparse_lookup("mean", **settings)
        if "is_in_loop" in arguments:
            table, sparse = tf.trainable_variables(), tf.SparseTensor(*inputs[:2], inputs[3])
            tf.disable_control_flow_v2()

            def body(turn, total):
                found = tf.nn.safe_embedding_lookup_sparse(table, sparse)
                return turn + 1, total * found

            rows = tf.while_loop(
                lambda turn, _: turn < 2,
                body,
                (0, tf.ones([4, DIM])),
                (tf.TensorShape([]), tf.TensorShape(None)),
            )[1]
        step, trace = minimize(loss_of(rows)), tracing()
        feeds = dict(zip(inputs, (indices, ids, weights, shape)))
        with initialized_session() as session:
            return [session.run([rows, step], feeds, **trace) for _ in range(3)], [trace]

    [ops] = compare(script)
    assert FUSED & ops.keys() == fused


def test_weights_that_are_trained_and_a_gradient_that_is_built_later():
    def script():
        rows, inputs = sparse_lookup("mean")
        feeds, loss, trace = dict(zip(inputs, BATCH)), loss_of(rows), tracing()
        of_weights = tf.convert_to_tensor(tf.gradients(loss, inputs[2])[0])
        with initialized_session() as session:
            results = [session.run([rows, of_weights], feeds)]
            step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
            results += [session.run([rows, step], feeds, **trace) for _ in range(3)]
        return results, [trace]

    [ops] = compare(script)
    assert ops[COMBINE] == 1


def test_a_column_runs_after_what_it_was_told_to_wait_for():
    def script():
        is_fine, counter = tf.placeholder(tf.bool, []), tf.Variable(0)
        check = tf.group(tf.debugging.Assert(is_fine, [is_fine]), counter.assign_add(1))
        table, values = table_of(distinct_rows(ROWS, DIM)), tf.placeholder(tf.int64, [None])
        ids = tf.SparseTensor([[1, 0]], values, [2, 1])
        with tf.control_dependencies([check]):
            rows = tf.nn.safe_embedding_lookup_sparse(table, ids)
        step, trace = minimize(loss_of(rows)), tracing()
        with initialized_session() as session:
            feeds = {is_fine: True, values: [3]}
            results = [session.run([rows, step], feeds, **trace), session.run(counter)]
            results.append(outcome(session, step, {**feeds, is_fine: False}))
            return [results, session.run(rows, feeds)], [trace]

    [ops] = compare(script)
    assert ops.keys() >= FUSED


def test_a_gradient_does_not_wait_for_what_a_later_reshape_waits_for():
    def script():
        rows, inputs = sparse_lookup("mean")
        parts, trace = tf.trainable_variables(), tracing()
        gradients = tf.gradients(rows, parts, distinct_rows(4, DIM))
        step = tf.train.GradientDescentOptimizer(0.1).apply_gradients(zip(gradients, parts))
        with tf.control_dependencies([step]):
            after = tf.reshape(rows, [-1, DIM])
        with initialized_session() as session:
            feeds = dict(zip(inputs, BATCH))
            return [session.run(after, feeds, **trace) for _ in range(2)], [trace]

    [ops] = compare(script)
    assert ops.keys() >= FUSED


@pytest.mark.parametrize(
    ("edit", "fused"),
    [
        (tf.tanh, FUSED),
        (lambda rows: tf.concat([rows, tf.zeros([1, DIM])], 0), {PREPARE}),
        (lambda rows: tf.reshape(rows, [-1, DIM // 2]), {PREPARE}),
    ],
)
def test_a_lookup_by_hand_may_combine_other_rows_than_one_for_each_id(edit, fused):
    def script():
        values, trace = tf.placeholder(tf.int64, [None]), tracing()
        ids = tf.SparseTensor(BATCH[0], values, BATCH[3])
        ids, _ = tf.sparse.fill_empty_rows(tf.sparse.retain(ids, values >= 0), 0)
        distinct, positions = tf.unique(ids.values)
        rows = edit(tf.nn.embedding_lookup(table_of(distinct_rows(ROWS, DIM)), distinct))
        combined = tf.sparse.segment_mean(rows, positions, ids.indices[:, 0])
        fetches = [combined, minimize(loss_of(combined))]
        with initialized_session() as session:
            return [session.run(fetches, {values: BATCH[1]}, **trace) for _ in range(2)], [trace]

    [ops] = compare(script)
    assert FUSED & ops.keys() == fused


def test_a_batch_that_lacks_its_declared_size_is_padded_or_refused():
    def script():
        words, trace = tf.placeholder(tf.string), tracing()
        feature = tf.identity(words)
        feature.set_shape([3, 1])
        column = columns.embedding_column(categorical("words", "a"), 2, initializer=rows_by_name)
        with tf.variable_scope("net", partitioner=tf.fixed_size_partitioner(2)):
            rows = columns.input_layer({"a": feature}, [column])
        fetches = [rows, minimize(loss_of(rows))]
        with initialized_session() as session:
            batches = ({words: WORDS[:size, None]} for size in (2, 4, 3))
            return [outcome(session, fetches, each, **trace) for each in batches], [trace]

    [ops] = compare(script)
    assert ops.keys() >= FUSED
