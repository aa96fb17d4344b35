"""Bounds that are too narrow would drop a check that an export needs."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.keys.id_bounds import IdBounds
from tfra_compat.serving import meta_graph

LEAST, MOST = -(2**63), 2**63 - 1
VALUES = [LEAST, LEAST + 5, -(2**32) + 99, *range(-30, 30), 2**32 + 99, MOST]


def bounds_of(ids, fed=()):
    graph = meta_graph.read(tf.train.export_meta_graph())
    return IdBounds(graph, {Tensor.parse(each.name) for each in fed}).of(Tensor.parse(ids.name))


def identity_column(ids):
    column = tf.feature_column.categorical_column_with_identity("x", 9, default_value=2)
    return column._transform_input_tensor(tf.SparseTensor(ids[:, None], ids, [1])).values


def vocabulary(ids):
    words = tf.lookup.KeyValueTensorInitializer(np.int64([4, 5, 6]), np.int64([0, 1, 2]))
    return tf.lookup.StaticHashTable(words, -1).lookup(ids)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda ids: ids % 7 * 3 + 1, (1, 19)),
        (lambda ids: 3 - ids % 7, (-3, 3)),
        (lambda ids: tf.clip_by_value(ids, 2, 9), (2, 9)),
        (lambda ids: tf.pad(ids % 7 + 2, [[0, 1]]) - 1, (-1, 7)),
        (lambda ids: tf.where(ids <= 4, ids, ids % 3), (LEAST, 4)),
        (lambda ids: tf.where((ids > 0) & (ids < 5), ids, ids % 3), (0, 4)),
        (lambda ids: tf.where((ids > 0) | (ids < 5), ids, ids % 3), (LEAST, MOST)),
        (identity_column, (0, 8)),
        (vocabulary, (-1, 2)),
        (lambda ids: tf.minimum(ids, 9) - 9, (LEAST, MOST)),
        (lambda ids: tf.cast(tf.minimum(ids, 9), tf.int32), (-(2**31), 2**31 - 1)),
    ],
)
def test_they_hold_every_id(make, expected):
    given = tf.placeholder(tf.int64, [None])
    ids = make(given)
    assert bounds_of(ids) == expected
    with tf.Session() as session:
        session.run(tf.tables_initializer())
        values = session.run(ids, {given: VALUES})
    assert expected[0] <= values.min() <= values.max() <= expected[1]


def test_a_request_may_feed_anything():
    buckets = tf.placeholder(tf.int64, [None]) % 7
    assert bounds_of(tf.identity(buckets), fed=[buckets]) == (LEAST, MOST)
