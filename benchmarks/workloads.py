"""What is timed. To add a workload, write its model and its batches and list it in WORKLOADS.

Models import TensorFlow when they are built, so that the driver can read this file without it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]
# The collection of the ops that a model needs run once, after its initializers.
SET_UP = "benchmark_set_up"


@dataclasses.dataclass(frozen=True)
class Workload:
    """`model(contender, inputs)` gets a placeholder per key of a batch. It gives loss and step."""

    description: str
    batches: Callable[[np.random.Generator], list[Batch]]
    model: Callable[[Any, dict[str, Any]], tuple[Any, Any]]
    contenders: tuple[str, ...] = ("static", "tfra", "tfra_compat")
    servers: int = 0


_BIG_SHAPE = (10_000_000, 32)
_CTR_ROWS, _CTR_DIMENSION, _CTR_TABLES, _CTR_BATCH_SIZE = 1_000_000, 16, 26, 1024
_COLUMN_BUCKETS, _LONGEST_LIST = 20_000, 5
_RATE = 0.05


def _big_batches(random: np.random.Generator) -> list[Batch]:
    return [{"ids": random.integers(_BIG_SHAPE[0], size=65_536)} for _ in range(30)]


def _big(contender: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    import tensorflow.compat.v1 as tf

    loss = tf.reduce_sum(tf.square(contender.embed("table", _BIG_SHAPE, inputs["ids"])))
    return loss, contender.adapt(tf.train.AdagradOptimizer(_RATE)).minimize(loss)


def _ctr_batches(
    random: np.random.Generator, tables: int = _CTR_TABLES, rows: int = _CTR_ROWS
) -> list[Batch]:
    # Popular ids are not neighbours in real data, so they must not share cache lines here.
    row_of_rank = random.permutation(rows)
    batches = row_of_rank[random.zipf(1.1, size=(100, tables, _CTR_BATCH_SIZE)) % rows]
    # The label follows from an id, so that a trial can tell whether the tables learn.
    return [{"ids": ids, "labels": (ids[0, :, None] % 2).astype(np.float32)} for ids in batches]


def _ctr(
    contender: Any, inputs: dict[str, Any], rows: int = _CTR_ROWS, adam: bool = False, l2: float = 0
) -> tuple[Any, Any]:
    import tensorflow.compat.v1 as tf

    fields = enumerate(tf.unstack(inputs["ids"]))
    embedded = [contender.embed(f"table_{i}", (rows, _CTR_DIMENSION), ids) for i, ids in fields]
    hidden = tf.layers.dense(tf.concat(embedded, axis=1), 64, tf.nn.relu)
    loss = tf.losses.sigmoid_cross_entropy(inputs["labels"], tf.layers.dense(hidden, 1))
    if l2:
        loss += l2 * tf.add_n([tf.nn.l2_loss(each) for each in tf.trainable_variables()])
    optimizer = tf.train.AdamOptimizer() if adam else tf.train.AdagradOptimizer(_RATE)
    return loss, contender.adapt(optimizer).minimize(loss)


def _penalised_batches(random: np.random.Generator, stride: int) -> list[Batch]:
    batches = stride * random.integers(_CTR_ROWS // stride, size=(20, _CTR_TABLES, _CTR_BATCH_SIZE))
    labels = (batches[:, 0, :, None] // stride % 2).astype(np.float32)
    return [{"ids": ids, "labels": each} for ids, each in zip(batches, labels)]


def _penalised(contender: Any, inputs: dict[str, Any], stride: int) -> tuple[Any, Any]:
    """Each `stride`-th row exists before the first step, and no batch has another."""
    import tensorflow.compat.v1 as tf

    loss, step = _ctr(contender, inputs, l2=1e-5)
    ids = tf.range(0, _CTR_ROWS, stride)
    for table in tf.trainable_variables("table_"):
        tf.add_to_collection(SET_UP, tf.scatter_add(table, ids, 0.0).op)
    # A job fetches its loss, and with that the penalty.
    return loss, tf.group(loss, step)


def _word_batches(random: np.random.Generator) -> list[Batch]:
    return [
        {"words": batch["ids"].astype(bytes).astype(object), "labels": batch["labels"]}
        for batch in _ctr_batches(random)
    ]


def _ranker(contender: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    """Half of the features are fields of one table, and half a padded history in another."""
    import tensorflow.compat.v1 as tf

    count, words = _CTR_TABLES // 2, tf.transpose(inputs["words"])
    fields = tf.strings.to_hash_bucket_fast(words[:, :count], _CTR_ROWS)
    fields += tf.range(count, dtype=tf.int64) * _CTR_ROWS
    history = tf.strings.to_hash_bucket_fast(words[:, count:], _CTR_ROWS - 1) + 1
    lengths = tf.range(tf.shape(words)[0]) % count + 1
    history *= tf.sequence_mask(lengths, count, tf.int64)
    embedded = [
        contender.embed("fields", (count * _CTR_ROWS, _CTR_DIMENSION), fields),
        contender.embed("items", (_CTR_ROWS, _CTR_DIMENSION), history),
    ]
    features = tf.reshape(tf.concat(embedded, 1), [-1, _CTR_TABLES * _CTR_DIMENSION])
    hidden = tf.layers.dense(features, 64, tf.nn.relu)
    loss = tf.losses.sigmoid_cross_entropy(inputs["labels"], tf.layers.dense(hidden, 1))
    return loss, contender.adapt(tf.train.AdagradOptimizer(_RATE)).minimize(loss)


def _with_string_ids(
    batches: Callable[[np.random.Generator], list[Batch]], random: np.random.Generator
) -> list[Batch]:
    return [
        {**batch, "ids": np.char.add(b"item/", batch["ids"].astype(bytes)).astype(object)}
        for batch in batches(random)
    ]


def _wide_and_deep(contender: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    import tensorflow.compat.v1 as tf

    features = {f"field_{i}": words for i, words in enumerate(tf.unstack(inputs["words"]))}
    columns = [
        tf.feature_column.categorical_column_with_hash_bucket(name, _CTR_ROWS) for name in features
    ]
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        model_dir="ram://unused",
        linear_feature_columns=columns,
        dnn_feature_columns=[
            tf.feature_column.embedding_column(c, _CTR_DIMENSION) for c in columns
        ],
        dnn_hidden_units=[64],
    )
    tf.train.get_or_create_global_step()
    spec = estimator.model_fn(features, inputs["labels"], "train", estimator.config)
    return spec.loss, spec.train_op


def _column_batches(
    random: np.random.Generator, weighted: bool = False, longest: int = 1
) -> list[Batch]:
    """Each feature is a matrix of strings, in which '' pads the shorter lists."""
    batches = []
    for _ in range(100):
        values = random.zipf(1.1, size=(_CTR_TABLES, _CTR_BATCH_SIZE, longest))
        words = values.astype(bytes).astype(object)
        lengths = random.integers(1, longest + 1, size=(_CTR_TABLES, _CTR_BATCH_SIZE, 1))
        words[np.arange(longest) >= lengths] = b""
        batch = {f"words_{i}": each for i, each in enumerate(words)}
        if weighted:
            weights = random.uniform(0.5, 1.5, words.shape).astype(np.float32) * (words != b"")
            batch.update((f"weights_{i}", each) for i, each in enumerate(weights))
        batches.append({**batch, "labels": (values[0, :, :1] % 2).astype(np.float32)})
    return batches


def _columns(contender: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    import tensorflow.compat.v1 as tf

    api, columns = tf.feature_column, []
    for i in range(_CTR_TABLES):
        column = api.categorical_column_with_hash_bucket(f"words_{i}", _COLUMN_BUCKETS)
        if f"weights_{i}" in inputs:
            column = api.weighted_categorical_column(column, f"weights_{i}")
        columns.append(column)
    with tf.variable_scope("columns", partitioner=tf.min_max_variable_partitioner(2)):
        deep = api.input_layer(inputs, [api.embedding_column(c, _CTR_DIMENSION) for c in columns])
        wide = api.linear_model(inputs, columns)
    logits = tf.layers.dense(tf.layers.dense(deep, 64, tf.nn.relu), 1) + wide
    loss = tf.losses.sigmoid_cross_entropy(inputs["labels"], logits)
    return loss, tf.train.AdagradOptimizer(_RATE).minimize(loss)


_CTR = "26 tables of 1M x 16, batches of 1,024 Zipf ids, one hidden layer of 64"
_NO_TFRA = ("static", "tfra_compat")
_TFRA_API = ("tfra", "tfra_compat_explicit")
WORKLOADS = {
    "columns": Workload(
        "26 string columns of 20,000 hash buckets, batches of 1,024 Zipf values, input_layer at "
        "dimension 16 and linear_model, one hidden layer of 64",
        _column_batches,
        _columns,
        _NO_TFRA,
    ),
    "columns-weights": Workload(
        "columns with a weight for each value",
        functools.partial(_column_batches, weighted=True),
        _columns,
        _NO_TFRA,
    ),
    "columns-lists": Workload(
        "columns with 1 to 5 values an example",
        functools.partial(_column_batches, longest=_LONGEST_LIST),
        _columns,
        _NO_TFRA,
    ),
    "columns-ps": Workload(
        "columns on two parameter servers", _column_batches, _columns, _NO_TFRA, servers=2
    ),
    "big": Workload("one table of 10M x 32, batches of 65,536 uniform ids", _big_batches, _big),
    "ctr": Workload(_CTR, _ctr_batches, _ctr),
    "ps": Workload("ctr in two partitions on two parameter servers", _ctr_batches, _ctr, servers=2),
    "wide-deep": Workload(
        "the canned estimator on 26 hashed string columns",
        _word_batches,
        _wide_and_deep,
        _NO_TFRA,
    ),
    "ranker": Workload(
        "26 hashed strings in two tables: 13 fields with offsets, and a masked history",
        _word_batches,
        _ranker,
        ("static", "tfra_compat_buckets", "tfra_compat_keys"),
    ),
    "adam": Workload(
        "ctr with Adam, which TFRA applies lazily",
        _ctr_batches,
        functools.partial(_ctr, adam=True),
        ("static", "tfra", "tfra_compat", "tfra_compat_lazy"),
    ),
    "l2": Workload(
        "ctr with an L2 penalty on all weights, and uniform ids in the 2% of the rows that exist",
        functools.partial(_penalised_batches, stride=50),
        functools.partial(_penalised, stride=50),
        _NO_TFRA,
    ),
    "l2-full": Workload(
        "l2 where all rows exist",
        functools.partial(_penalised_batches, stride=1),
        functools.partial(_penalised, stride=1),
        _NO_TFRA,
    ),
    "small": Workload(
        "ctr with 100 tables of 1,000 x 16",
        functools.partial(_ctr_batches, tables=100, rows=1000),
        functools.partial(_ctr, rows=1000),
        _NO_TFRA,
    ),
    "big-strings": Workload(
        "big with string keys, written for TFRA's API",
        functools.partial(_with_string_ids, _big_batches),
        _big,
        _TFRA_API,
    ),
    "ctr-strings": Workload(
        "ctr with string keys, written for TFRA's API",
        functools.partial(_with_string_ids, _ctr_batches),
        _ctr,
        _TFRA_API,
    ),
}
