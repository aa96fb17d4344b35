"""Small TF1 models, which also run on a real TensorFlow 1.15.

There, `python models.py` rewrites tensorflow_1_15.json, which the checks compare against. Each
model takes the step number and returns its outputs and a training op, or None.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

RECORDED = Path(__file__).with_name("tensorflow_1_15.json")
STEPS = 3
MODELS = {}


def model(function):
    MODELS[function.__name__] = function
    return function


def run(name, restore_from=None, save_to=None, inspect_graph=None, config=None):
    """The model's variables, and its outputs before each training step and after the last."""
    with tf.Graph().as_default() as graph:
        step = tf.placeholder(tf.int64, [])
        outputs, train_op = MODELS[name](step)
        saver = tf.train.Saver() if restore_from or save_to else None
        with tf.Session(config=config) as session:
            session.run([tf.local_variables_initializer(), tf.tables_initializer()])
            if restore_from:
                saver.restore(session, restore_from)
                variables = None
            else:
                variables = _initialize(session)
            if save_to:
                saver.save(session, save_to, write_meta_graph=False)
            history = [session.run(outputs, {step: 0})]
            for number in range(STEPS if train_op is not None else 0):
                session.run(train_op, {step: number})
                history.append(session.run(outputs, {step: number + 1}))
        if inspect_graph:
            inspect_graph(graph)
    return {"variables": variables, "history": history}


def _initialize(session):
    """Describes the variables, then gives the trainable ones values that all differ."""
    session.run(tf.global_variables_initializer())
    described, feeds = {}, {}
    for variable, value in zip(tf.global_variables(), session.run(tf.global_variables())):
        name = variable.op.name
        start = f"{value.flat[0]:.3g}" if np.ptp(value) == 0 else "random"
        described[name] = f"{list(value.shape)} {start}"
        if variable in tf.trainable_variables():
            phases = zlib.crc32(name.encode()) % 100 + 0.7 * np.arange(value.size)
            feeds[variable.initializer.inputs[1]] = 0.5 * np.sin(phases).reshape(value.shape)
    # As `Variable.load` does, but in one run.
    session.run([variable.initializer for variable in tf.trainable_variables()], feeds)
    return described


def _ids(step, rows=11):
    """Has repeats within a step, and rows that skip steps."""
    return (tf.constant([[1, 3, 3], [0, 1, 8]], tf.int64) * (step + 1)) % rows


def _sparse(rows, dtype=None):
    indices = [[i, j] for i, row in enumerate(rows) for j in range(len(row))]
    values = tf.constant([value for row in rows for value in row], dtype)
    return tf.SparseTensor(indices, values, [len(rows), max(map(len, rows))])


def _loss(output):
    return tf.reduce_sum(tf.square(output - 1))


def _adagrad(output):
    return tf.train.AdagradOptimizer(0.1).minimize(_loss(output))


def _partitioned(**options):
    return tf.variable_scope("model", partitioner=tf.fixed_size_partitioner(2), **options)


def _lazy_adam(step, use_resource):
    with _partitioned(use_resource=use_resource):
        rows = tf.nn.embedding_lookup(tf.get_variable("table", [11, 2]), _ids(step))
    rows *= tf.get_variable("scale", [2], use_resource=use_resource)
    return {"rows": rows}, tf.contrib.opt.LazyAdamOptimizer(0.1, beta1=0.8).minimize(_loss(rows))


@model
def lazy_adam_ref(step):
    return _lazy_adam(step, use_resource=False)


@model
def lazy_adam_resource(step):
    return _lazy_adam(step, use_resource=True)


def _trained_by(optimizer, step, use_resource):
    with _partitioned(use_resource=use_resource):
        table = tf.get_variable("table", [11, 2])
    shift = tf.get_variable("shift", [2], use_resource=use_resource)
    rows = tf.nn.embedding_lookup(table, _ids(step)) + shift
    # The gradient does not depend on the weights: in 1.15 it races with their decay.
    slopes = tf.sin(tf.cast(step + tf.reshape(tf.range(12, dtype=tf.int64), [2, 3, 2]), tf.float32))
    return {"rows": rows}, optimizer(tf.reduce_sum(rows * slopes), shift)


def _minimizing(optimizer):
    return lambda loss, shift: optimizer(tf.contrib.opt).minimize(loss)


def _decaying_only_the_shift(loss, shift):
    optimizer = tf.contrib.opt.AdamWOptimizer(0.2, 0.1)
    return optimizer.apply_gradients(optimizer.compute_gradients(loss), decay_var_list=[shift])


OPTIMIZERS = {
    "nadam": _minimizing(lambda opt: opt.NadamOptimizer(0.1, beta1=0.8)),
    "adam_w": _minimizing(lambda opt: opt.AdamWOptimizer(0.2, 0.1)),
    "adam_w_of_some": _decaying_only_the_shift,
    "adam_w_ignoring_the_list": lambda loss, shift: tf.contrib.opt.AdamWOptimizer(
        0.2, 0.1
    ).minimize(loss, decay_var_list=[shift]),
    "momentum_w": _minimizing(lambda opt: opt.MomentumWOptimizer(0.2, 0.1, 0.9, use_nesterov=True)),
    "adagrad_w": _minimizing(
        lambda opt: opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)(
            0.2, learning_rate=0.1
        )
    ),
    "clipped": _minimizing(
        lambda opt: tf.contrib.estimator.clip_gradients_by_norm(tf.train.AdagradOptimizer(0.5), 0.3)
    ),
}
# Each kind of variable takes other methods of an optimizer.
for _name, _optimizer in OPTIMIZERS.items():
    for _kind in ["ref", "resource"] if _name in ("nadam", "adam_w") else ["ref"]:
        MODELS[f"{_name}_{_kind}"] = functools.partial(
            _trained_by, _optimizer, use_resource=_kind == "resource"
        )


@model
def moving_average(step):
    adagrad = tf.train.AdagradOptimizer(0.5)
    optimizer = tf.contrib.opt.MovingAverageOptimizer(adagrad, 0.7)
    table = tf.get_variable("table", [11, 2], initializer=tf.ones_initializer())
    rows = tf.nn.embedding_lookup(table, _ids(step))
    train_op = optimizer.minimize(_loss(rows))
    (average,) = (each for each in tf.global_variables() if "MovingAverage" in each.name)
    return {"rows": rows, "average": tf.nn.embedding_lookup(average, _ids(step))}, train_op


@model
def sequence_columns(step):
    columns = tf.contrib.feature_column
    tags = columns.sequence_categorical_column_with_hash_bucket("tags", 13)
    known = columns.sequence_categorical_column_with_vocabulary_list("tags", ["c", "a"])
    weights = columns.sequence_numeric_column(
        "tag_weights", default_value=-1.0, normalizer_fn=lambda weights: weights * 2.0
    )
    output, lengths = columns.sequence_input_layer(
        _features(),
        [tf.feature_column.embedding_column(tags, 2), weights],
    )
    one_hot, _ = columns.sequence_input_layer(
        _features(), [tf.feature_column.indicator_column(known)]
    )
    return {"output": output, "lengths": lengths, "one_hot": one_hot}, _adagrad(output)


@model
def linear_of_a_cell(step):
    from tensorflow.contrib.rnn.python.ops.core_rnn_cell import _Linear, _linear

    first, second, _ = tf.unstack(tf.contrib.layers.embed_sequence(_ids(step), 11, 2), axis=1)
    with _partitioned():
        gates = _Linear([first, second], 3, True, tf.ones_initializer())([second, first])
    output = _linear(gates, 2, False)
    return {"output": output}, _adagrad(output)


@model
def private_feature_layers(step):
    from tensorflow.python.feature_column import feature_column_lib as lib

    tags = lib.categorical_column_with_hash_bucket("tags", 13)
    age = lib.numeric_column("age")
    deep = lib.DenseFeatures([lib.embedding_column(tags, 2), age])(_features())
    wide = lib.LinearModel([tags, age], units=3)(_features())
    return {"deep": deep, "wide": wide}, _adagrad(deep * wide)


@model
def preprocessing(step):
    from tensorflow.contrib import learn

    texts = ["b a HTTPServer's b-c", "a b zed c CamelCase", "c b zed", "d"]
    outputs = {}
    for least in (0, 1):
        words = learn.preprocessing.VocabularyProcessor(4, least).fit(texts)
        outputs[f"words {least}"] = list(words.transform([*texts, "new Case"]))
        outputs[f"size {least}"] = len(words.vocabulary_)
        outputs[f"text {least}"] = list(next(words.reverse([[2, 0, 1]])).encode())
        for share in (False, True):
            rows = [["x", 1], ["y", float("nan")], ["y", 1], [1, "x"], ["y", 2]]
            categories = learn.preprocessing.CategoricalProcessor(least, share)
            outputs[f"categories {least} {share}"] = list(categories.fit_transform(rows))
    outputs["mode"] = list(learn.ModeKeys.INFER.encode())
    return {key: tf.constant(np.array(value)) for key, value in outputs.items()}, None


@model
def embed_sequence(step):
    layers = tf.contrib.layers
    with _partitioned():
        plain = layers.embed_sequence(_ids(step), 11, 2)
        unique = layers.embed_sequence(_ids(step), 11, 2, unique=True)
    first = layers.embed_sequence(_ids(step), 11, 2, scope="words")
    again = layers.embed_sequence(_ids(step + 1), scope="words", reuse=True)
    total = plain + 2 * unique + first * again
    return {"total": total}, _adagrad(total)


@model
def bow_encoder(step):
    layers = tf.contrib.layers
    with _partitioned():
        padded = layers.bow_encoder(_ids(step), 11, 2)
    sparse = layers.bow_encoder(_sparse([[2, 5], []], tf.int64), 11, 2)
    dense = layers.bow_encoder(_ids(step), 11, 2, sparse_lookup=False)
    joined = tf.concat([padded, sparse, dense], 1)
    return {"joined": joined}, _adagrad(joined)


@model
def safe_lookup(step):
    lookup = tf.contrib.layers.safe_embedding_lookup_sparse
    ids = _sparse([[1, 7, -1], [], [9, 4]], tf.int64)
    weights = _sparse([[0.5, 2.0, 1.0], [], [-1.0, 3.0]])
    with _partitioned():
        table = tf.get_variable("table", [11, 2])
    joined = tf.concat(
        [
            lookup(table, ids),
            lookup(table, ids, weights, "sum", default_id=3),
            lookup(table, ids, weights, "sqrtn", max_norm=0.4),
        ],
        axis=1,
    )
    return {"joined": joined}, _adagrad(joined)


@model
def optimize_loss(step):
    table = tf.get_variable("table", [11, 2])
    rows = tf.nn.embedding_lookup(table, _ids(step))
    output = tf.contrib.layers.fully_connected(rows, 1, activation_fn=None)
    train_op = tf.contrib.layers.optimize_loss(
        _loss(output),
        tf.train.get_or_create_global_step(),
        0.1,
        "Adam",
        gradient_multipliers={table: 2.0},
        clip_gradients=1.0,
        summaries=["loss", "gradients", "gradient_norm"],
    )
    return {"output": output}, train_op


@model
def slim_train_op(step):
    slim = tf.contrib.slim
    table = slim.model_variable("table", [11, 2])
    net = tf.reshape(tf.nn.embedding_lookup(table, _ids(step)), [6, 2])
    with slim.arg_scope([slim.fully_connected], weights_regularizer=slim.l2_regularizer(0.1)):
        net = slim.fully_connected(net, 3, normalizer_fn=slim.batch_norm)
        net = slim.batch_norm(net, scale=True, decay=0.5, fused=False, updates_collections=None)
        output = slim.fully_connected(net, 1, activation_fn=None)
    train_op = slim.learning.create_train_op(
        _loss(output) + tf.losses.get_regularization_loss(),
        tf.train.MomentumOptimizer(0.1, 0.9),
        clip_gradient_norm=0.5,
        gradient_multipliers={table: 2.0},
        summarize_gradients=True,
    )
    means = slim.get_variables_by_name("moving_mean")
    return {"output": output, "mean": means[0]}, train_op


def _features():
    return {
        "tags": _sparse([["a", "b", "a"], [], ["c"]]),
        "tag_weights": _sparse([[0.5, 2.0, 1.5], [], [3.0]]),
        "city": tf.constant([["rome", ""], ["oslo", "lima"], ["rome", "nowhere"]]),
        "colour": _sparse([["red"], ["blue", "mauve"], ["red"]]),
        "colour_weights": tf.constant([[2.0, 0.0], [0.5, 4.0], [3.0, 0.0]]),
        "item": _sparse([[3, 2**40], [-7], [12]], tf.int64),
        "shop": tf.constant([5, -1, 9], tf.int64),
        "age": tf.constant([1.0, 2.5, 4.0]),
        "age2": tf.constant([[1, 9], [3, 0], [2, 2]]),
    }


def _columns():
    layers = tf.contrib.layers
    found = {
        "tags": layers.sparse_column_with_hash_bucket("tags", 13),
        "city": layers.sparse_column_with_hash_bucket("city", 13, hash_keys=[[1, 2], [3, 4]]),
        "colour": layers.sparse_column_with_keys("colour", ["blue", "red"]),
        "item": layers.sparse_column_with_integerized_feature("item", 10),
        "shop": layers.sparse_column_with_hash_bucket("shop", 7, dtype=tf.int64),
        "age": layers.real_valued_column("age", normalizer=lambda age: age / 2),
        "age2": layers.real_valued_column("age2", 2, dtype=tf.int32),
    }
    found["weighted"] = layers.weighted_sparse_column(found["tags"], "tag_weights")
    found["ages"] = layers.bucketized_column(found["age2"], [1, 1, 3])
    found["cross"] = layers.crossed_column([found["colour"], found["city"]], 17)
    found["nested"] = layers.crossed_column([found["cross"], found["item"], found["ages"]], 19)
    found["keyed"] = layers.crossed_column([found["tags"], found["ages"]], 23, hash_key=99)
    return found


def _deep_columns():
    layers, found = tf.contrib.layers, _columns()
    return [
        found["age2"],
        found["age"],
        layers.one_hot_column(found["colour"]),
        layers.embedding_column(found["weighted"], 2, combiner="sqrtn"),
        layers.embedding_column(found["item"], 2, max_norm=0.3),
        layers.embedding_column(found["shop"], 1, trainable=False, initializer=tf.ones_initializer),
        layers.embedding_column(found["cross"], 2),
        *layers.shared_embedding_columns([found["tags"], found["city"]], 2),
        found["ages"],
    ]


@model
def deep_columns(step):
    layers, found = tf.contrib.layers, _columns()
    colours = layers.weighted_sparse_column(
        layers.sparse_column_with_keys("colour", ["red", "mauve", "blue"]), "colour_weights"
    )
    # The second embedding of "item" comes first, because "10" sorts before "2".
    more = [layers.embedding_column(found["item"], 10), layers.one_hot_column(colours)]
    with _partitioned():
        output = layers.input_from_feature_columns(_features(), _deep_columns() + more)
    return {"output": output}, _adagrad(output)


@model
def wide_columns(step):
    layers = tf.contrib.layers
    columns = _columns()
    columns["tags"] = layers.sparse_column_with_hash_bucket("tags", 13, combiner="sqrtn")
    output, by_column, _ = layers.weighted_sum_from_feature_columns(
        _features(), list(columns.values()), 2
    )
    outputs = {"output": output, "cross": tf.gather(by_column[columns["cross"]][0], [0, 5])}
    return outputs, tf.train.FtrlOptimizer(0.1).minimize(_loss(output))


@model
def joint_columns(step):
    columns = [_columns()[name] for name in ("tags", "colour", "item", "shop", "cross")]
    with _partitioned():
        output, _, _ = tf.contrib.layers.joint_weighted_sum_from_feature_columns(
            _features(), columns, 2
        )
    return {"output": output}, _adagrad(output)


@model
def columns_in_core_layers(step):
    deep = tf.feature_column.input_layer(_features(), _deep_columns())
    wide = tf.feature_column.linear_model(_features(), list(_columns().values()))
    return {"deep": deep, "wide": wide}, None


@model
def vocabulary_file(step):
    layers = tf.contrib.layers
    path = str(Path(__file__).with_name("cities.txt"))
    city = layers.sparse_column_with_vocabulary_file("city", path, 2, vocab_size=2)
    table = tf.contrib.lookup.index_table_from_file(path, num_oov_buckets=3)
    one_hot = layers.input_from_feature_columns(_features(), [layers.one_hot_column(city)])
    return {"one_hot": one_hot, "ids": table.lookup(_features()["city"])}, None


@model
def lookups(step):
    lookup = tf.contrib.lookup
    ids = lookup.index_table_from_tensor(mapping=["lima", "rome"], num_oov_buckets=5).lookup(
        _features()["city"]
    )
    names = lookup.index_to_string_table_from_tensor(mapping=["x", "yy"]).lookup(ids)
    table = lookup.HashTable(lookup.KeyValueTensorInitializer(["rome"], [7]), -2)
    found = table.lookup(_features()["city"])
    return {"ids": ids, "lengths": tf.strings.length(names), "found": found}, None


@model
def rnn_cells(step):
    rnn = tf.contrib.rnn
    inputs = tf.contrib.layers.embed_sequence(_ids(step), 11, 2)
    cell = rnn.MultiRNNCell([rnn.BasicLSTMCell(2), rnn.DropoutWrapper(rnn.GRUCell(2))])
    outputs, _ = tf.nn.dynamic_rnn(cell, inputs, sequence_length=[3, 2], dtype=tf.float32)
    static, _ = rnn.static_rnn(rnn.LSTMCell(2), tf.unstack(outputs, axis=1), dtype=tf.float32)
    return {"last": static[-1]}, _adagrad(static[-1])


@model
def streaming_metrics(step):
    metrics = tf.contrib.metrics
    scores = tf.sigmoid(tf.cast(_ids(step), tf.float32) - 4)
    labels = tf.constant([[True, False, True], [False, False, True]])
    values, updates = metrics.aggregate_metric_map(
        {
            "auc": metrics.streaming_auc(scores, labels),
            "accuracy": metrics.streaming_accuracy(scores > 0.5, labels),
        }
    )
    return values, updates


def _head_model(head, labels):
    features = {"weight": tf.constant([[1.0], [2.0], [0.5]])}
    logits = tf.get_variable("logits", [3, head.logits_dimension])
    tf.train.get_or_create_global_step()
    optimizer = tf.train.GradientDescentOptimizer(0.5)
    train = head.create_estimator_spec(features, "train", logits, labels, optimizer=optimizer)
    evaluate = head.create_estimator_spec(features, "eval", logits, labels)
    predict = head.create_estimator_spec(features, "infer", logits)
    outputs = {"loss": train.loss}
    outputs.update({key: update for key, (_, update) in evaluate.eval_metric_ops.items()})
    outputs.update({f"signature {key}": tf.constant(0) for key in predict.export_outputs})
    for key, value in predict.predictions.items():
        if value.dtype.is_floating:
            outputs[f"prediction {key}"] = value[0]
    return outputs, train.train_op


@model
def multi_head(step):
    estimator = tf.contrib.estimator
    heads = [
        estimator.binary_classification_head("weight", name="click"),
        estimator.multi_class_head(3, name="kind"),
        estimator.regression_head(name="price"),
        estimator.poisson_regression_head(name="count"),
        estimator.logistic_regression_head(name="rate"),
    ]
    labels = {
        "click": tf.constant([[1], [0], [1]]),
        "kind": tf.constant([[2], [0], [1]]),
        "price": tf.constant([[1.5], [0.2], [3.0]]),
        "count": tf.constant([[2.0], [0.0], [5.0]]),
        "rate": tf.constant([[0.3], [1.0], [0.0]]),
    }
    return _head_model(estimator.multi_head(heads, [1.0, 2.0, 0.5, 0.1, 3.0]), labels)


@model
def multi_label_head(step):
    head = tf.contrib.estimator.multi_label_head(
        3,
        "weight",
        thresholds=[0.45],
        label_vocabulary=["a", "b", "c"],
        classes_for_class_based_metrics=["c"],
        name="tags",
    )
    return _head_model(head, _sparse([["a", "c"], ["b"], ["c"]]))


def _record():
    """Keeps the first and the last outputs, one model to a line."""
    lines = []
    for name in MODELS:
        result = run(name)
        ends = [
            {key: [float(f"{x:.7g}") for x in np.ravel(value)] for key, value in outputs.items()}
            for outputs in (result["history"][0], result["history"][-1])
        ]
        record = {"variables": result["variables"], "first": ends[0], "last": ends[1]}
        lines.append(f'"{name}": {json.dumps(record)}')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    assert tf.compat.v1.__version__.startswith("1.15"), "record with a real TensorFlow 1.15"
    _record()
