"""Table handles that pass through Switch and Enter, or that If and While capture."""

import pytest
import tensorflow.compat.v1 as tf
from harness import BATCH_SIZE, DIM, InTurn, assert_matches_stock, make_table, train

LENGTH = 3


@pytest.fixture(
    params=[{}, {"control_flow_v2": False}, {"control_flow_v2": False, "ref_variables": True}],
    ids=["v2", "v1", "v1_ref"],
)
def kind(request):
    return request.param


def in_cond(table, ids, batch):
    return tf.cond(
        batch.flag(),
        lambda: tf.nn.embedding_lookup(table, ids[:, 0]),
        lambda: tf.nn.embedding_lookup(table, ids[:, 1]) * 2,
    )


def in_while_loop(table, ids, batch):
    def body(position, total):
        return position + 1, total / 2 + tf.nn.embedding_lookup(table, ids[:, position])

    start = (0, tf.zeros([tf.shape(ids)[0], DIM]))
    return tf.while_loop(lambda position, _: position < LENGTH, body, start)[1]


def in_map_fn(table, ids, batch):
    return tf.map_fn(lambda each: tf.nn.embedding_lookup(table, each), ids, tf.float32)


def in_dynamic_rnn(table, ids, batch):
    class LookupCell(tf.nn.rnn_cell.RNNCell):
        state_size = output_size = DIM

        def call(self, inputs, state):
            state = tf.tanh(state + tf.nn.embedding_lookup(table, inputs[:, 0]))
            return state, state

    start = tf.zeros([BATCH_SIZE, DIM])
    return tf.nn.dynamic_rnn(LookupCell(), ids[:, :, None], initial_state=start)[0]


LOOPS = [in_while_loop, in_map_fn, in_dynamic_rnn]


def trained_through(lookup):
    return lambda batch: train(lookup(make_table(parts=2), batch.ids(shape=[LENGTH]), batch))


def test_training_through_a_cond(kind):
    assert_matches_stock(trained_through(in_cond), dynamic=["table"], **kind)


@pytest.mark.parametrize("ref_variables", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_training_through_a_v1_loop(loop, ref_variables):
    assert_matches_stock(
        trained_through(loop), dynamic=["table"], control_flow_v2=False, ref_variables=ref_variables
    )


@pytest.mark.parametrize("loop", LOOPS)
def test_training_through_a_v2_loop_has_a_dense_gradient(loop):
    reason = [r"\.py:\d+", "disable_control_flow_v2"]
    assert_matches_stock(trained_through(loop), static={"table": reason})


@pytest.mark.parametrize("loop", LOOPS)
def test_reading_in_a_v2_loop(loop):
    def model(batch):
        table, ids = make_table(parts=2), batch.ids(shape=[LENGTH])
        return InTurn(train(tf.nn.embedding_lookup(table, ids)), loop(table, ids, batch))

    assert_matches_stock(model, dynamic=["table"])


def test_lookup_in_one_branch_of_a_cond_in_a_loop(kind):
    def model(batch):
        table, ids = make_table(parts=2), batch.ids()

        def row_if_odd(one_id):
            return tf.cond(
                one_id % 2 > 0, lambda: tf.nn.embedding_lookup(table, one_id), lambda: tf.zeros(DIM)
            )

        rows = tf.map_fn(row_if_odd, ids, tf.float32)
        return InTurn(train(tf.nn.embedding_lookup(table, ids)), rows)

    assert_matches_stock(model, dynamic=["table"], **kind)


def test_update_in_a_cond(kind):
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=2), batch.ids())
        optimizer = tf.train.AdamOptimizer(0.05)
        pairs = optimizer.compute_gradients(tf.nn.l2_loss(rows))
        update = tf.cond(batch.flag(), lambda: optimizer.apply_gradients(pairs), tf.no_op)
        return rows, tf.group(update)

    assert_matches_stock(model, dynamic=["table"], steps=8, **kind)


def test_lookup_in_a_tf_function():
    def model(batch):
        table = make_table(parts=2)
        lookup = tf.function(lambda ids: tf.nn.embedding_lookup(table, ids), autograph=False)
        return train(lookup(batch.ids()))

    assert_matches_stock(model, dynamic=["table"])
