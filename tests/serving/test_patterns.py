"""Each way to look rows up, exported from a training graph and compared with stock TensorFlow."""

import pytest
import tensorflow.compat.v1 as tf
from harness import DIM, ROWS, loss_of, make_table, minimize, weights_for
from harness.exports import assert_export_matches_stock

lookup = tf.nn.embedding_lookup


def trained(pattern):
    def model(batch):
        output = pattern(batch)
        return output, minimize(loss_of(output))

    return model


def weighted(batch):
    ids = batch.sparse_ids(empty_rows=True, lowest=-1)
    return tf.nn.safe_embedding_lookup_sparse(make_table(), ids, weights_for(ids), "sqrtn")


PATTERNS = {
    "int32_matrix": lambda b: lookup(make_table(), b.ids(shape=[2], dtype=tf.int32), "div"),
    "max_norm_mod": lambda b: lookup(make_table(), b.ids(), max_norm=0.5),
    "max_norm_div": lambda b: lookup(make_table(), b.ids(), "div", max_norm=0.5),
    "scalar_id": lambda b: tf.gather(make_table(shape=[ROWS], parts=None), b.ids()[0]),
    "concatenation": lambda b: tf.gather(make_table(shape=[ROWS, 2, 3]), b.ids(shape=[2])),
    "one_part_sparse": lambda b: tf.nn.embedding_lookup_sparse(
        make_table(parts=None), b.sparse_ids(), None
    ),
    "weighted": weighted,
}


@pytest.mark.parametrize("name", PATTERNS)
def test_lookup(name, consumer, tmp_path):
    routes = [consumer.v1_loader, consumer.frozen]
    assert_export_matches_stock(trained(PATTERNS[name]), tmp_path, routes)


def test_gather_nd(consumer, tmp_path):
    def model(batch):
        table, ids = make_table(parts=None), batch.ids(shape=[2])
        elements = tf.gather_nd(table, tf.stack([ids, batch.ids(DIM, shape=[2])], -1))
        rows = tf.gather_nd(table, ids[..., None])
        return rows + elements[..., None], minimize(loss_of(lookup(table, ids)))

    assert_export_matches_stock(model, tmp_path, [consumer.v1_loader])


def test_ref_variables(consumer, tmp_path):
    model = trained(lambda batch: tf.layers.dense(weighted(batch), 2))
    routes = [consumer.v1_loader, consumer.v2_loader, consumer.frozen]
    assert_export_matches_stock(model, tmp_path, routes, ref_variables=True)


def test_two_tables_in_one_lookup(consumer, tmp_path):
    def both(batch):
        tables = [make_table(name, parts=None) for name in "ab"]
        return tf.gather(tf.concat(tables, 0), batch.ids(2 * ROWS))

    assert_export_matches_stock(trained(both), tmp_path, [consumer.v1_loader], dynamic="ab")


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_scoring_all_rows(strategy, consumer, tmp_path):
    def model(batch):
        table = make_table()
        rows = lookup(table, batch.ids(), strategy)
        return tf.matmul(rows, table, transpose_b=True), minimize(loss_of(rows))

    assert_export_matches_stock(model, tmp_path, [consumer.v1_loader, consumer.frozen])


def in_cond(table, ids):
    return tf.cond(ids[0] % 2 > 0, lambda: lookup(table, ids), lambda: lookup(table, ids[::-1]) * 2)


def in_cond_in_loop(table, ids):
    def row_if_odd(one):
        return tf.cond(one % 2 > 0, lambda: lookup(table, one), lambda: tf.zeros(DIM))

    return tf.map_fn(row_if_odd, ids, tf.float32)


def with_ids_from_outside_the_loop(table, ids):
    def body(turn, total):
        return turn + 1, total / 2 + lookup(table, ids)

    return tf.while_loop(lambda turn, _: turn < 3, body, (0, tf.zeros([tf.size(ids), DIM])))[1]


KINDS = {
    "v2": {},
    "v1": {"control_flow_v2": False},
    "v1_ref": {"control_flow_v2": False, "ref_variables": True},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parts", [None, 2])
def test_control_flow(kind, parts, consumer, tmp_path):
    def model(batch):
        table, ids = make_table(parts=parts), batch.ids()
        rows = in_cond(table, ids)
        looped = in_cond_in_loop(table, ids) + with_ids_from_outside_the_loop(table, ids)
        return rows + looped, minimize(loss_of(rows))

    routes = [consumer.v1_loader, consumer.v2_loader if kind == "v2" else consumer.frozen]
    assert_export_matches_stock(model, tmp_path, routes, **KINDS[kind])


def test_nested_functions(consumer, tmp_path):
    def nested(batch):
        table = make_table(parts=2)
        inner = tf.function(lambda ids: lookup(table, ids), autograph=False)
        return tf.function(lambda ids: inner(ids) + inner(ids[::-1]), autograph=False)(batch.ids())

    assert_export_matches_stock(trained(nested), tmp_path, [consumer.v1_loader, consumer.v2_loader])


@pytest.mark.parametrize("parts", [None, 3])
def test_nearest_neighbours_in_a_normalised_copy(parts, consumer, tmp_path):
    def model(batch):
        table = make_table(parts=parts)
        normalised = tf.nn.l2_normalize(table, 1)
        scores = tf.matmul(lookup(normalised, batch.ids()), normalised, transpose_b=True)
        return scores, minimize(loss_of(lookup(table, batch.ids())))

    assert_export_matches_stock(model, tmp_path, [consumer.v1_loader])
