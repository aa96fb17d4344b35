"""Writes that come from the user's own code: scatters, assignments, hand-written optimizers."""

import pytest
import tensorflow.compat.v1 as tf
from harness import DIM, ROWS, InTurn, assert_matches_stock, distinct_rows, make_table, train

variable_kinds = pytest.mark.parametrize("ref_variables", [False, True], ids=["resource", "ref"])


def assert_write_matches_stock(write, **arguments):
    def model(batch):
        table = make_table(parts=None)
        rows = tf.nn.embedding_lookup(table, batch.ids())
        return InTurn(tf.group(write(table, batch)), rows)

    assert_matches_stock(model, dynamic=["table"], **arguments)


@variable_kinds
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "min", "max"])
def test_scatter_with_repeated_ids(name, ref_variables):
    def write(table, batch):
        # Far from zero where they scale, and among the rows' values where they compete.
        values = batch.floats([2, DIM]) + (2 if name in ("mul", "div") else 0)
        return getattr(tf, f"scatter_{name}")(table, batch.ids(shape=[2]), values)

    assert_write_matches_stock(write, ref_variables=ref_variables)


@variable_kinds
def test_scatter_update(ref_variables):
    assert_write_matches_stock(
        lambda table, batch: tf.scatter_update(table, batch.distinct_ids(), batch.floats([DIM])),
        ref_variables=ref_variables,
    )


def test_scatter_of_a_scalar():
    assert_write_matches_stock(lambda table, batch: tf.scatter_add(table, batch.ids(), 0.25))


@variable_kinds
@pytest.mark.parametrize("name", ["update", "add", "sub"])
def test_scatter_nd_of_rows_and_of_elements(name, ref_variables):
    def write(table, batch):
        scatter = getattr(tf, f"scatter_nd_{name}")
        rows = scatter(table, batch.distinct_ids()[:, None], batch.floats([DIM]))
        with tf.control_dependencies([rows]):
            elements = tf.stack([batch.distinct_ids(), batch.ids(DIM)], axis=1)
            return scatter(table, elements, batch.floats())

    assert_write_matches_stock(write, ref_variables=ref_variables)


@pytest.mark.parametrize("name", ["min", "max"])
def test_scatter_nd_method(name):
    def write(table, batch):
        return getattr(table, f"scatter_nd_{name}")(batch.ids(shape=[1]), batch.floats([DIM]))

    assert_write_matches_stock(write)


@variable_kinds
def test_lookup_in_the_result_of_a_scatter(ref_variables):
    def model(batch):
        ids = batch.ids()
        updated = tf.scatter_add(make_table(parts=None), ids, batch.floats([DIM]))
        return tf.gather(tf.convert_to_tensor(updated), ids)

    assert_matches_stock(model, dynamic=["table"], ref_variables=ref_variables)


def test_assigning_the_weights_leaves_the_slots_alone():
    def model(batch):
        table = make_table()
        step = train(tf.nn.embedding_lookup(table, batch.ids()))
        rows = batch.drawn(lambda rng: rng.normal(size=(ROWS, DIM)), tf.float32, [ROWS, DIM])
        return InTurn(step, tf.group(table.assign(rows)), step)

    assert_matches_stock(model, dynamic=["table"])


class RowWiseAdagrad(tf.train.Optimizer):
    """Gathers and scatters, on one slot of the table's shape and one with a number per row."""

    def __init__(self):
        super().__init__(use_locking=False, name="RowWise")

    def _create_slots(self, variables):
        for variable in variables:
            squares = tf.constant(distinct_rows(variable.shape[0]) + 2)
            self._get_or_make_slot(variable, squares, "squares", "squares")
            self._zeros_slot(variable, "velocity", "velocity")

    def _apply_sparse(self, gradient, variable):
        return self._resource_apply_sparse(gradient.values, variable, gradient.indices)

    def _resource_apply_sparse(self, gradient, variable, ids):
        squares, velocity = self.get_slot(variable, "squares"), self.get_slot(variable, "velocity")
        new_squares = tf.gather(squares, ids) + tf.reduce_mean(tf.square(gradient), axis=1)
        new_velocity = tf.gather(velocity, ids) / 2 + gradient * tf.rsqrt(new_squares)[:, None]
        return tf.group(
            tf.scatter_update(squares, ids, new_squares),
            tf.scatter_update(velocity, ids, new_velocity),
            tf.scatter_sub(variable, ids, new_velocity / 10),
        )


@variable_kinds
def test_hand_written_optimizer(ref_variables):
    def model(batch):
        return train(tf.nn.embedding_lookup(make_table(), batch.ids()), optimizer=RowWiseAdagrad())

    # A slot of another shape is a table of its own.
    squares = [f"table/part_{number}/squares" for number in range(3)]
    assert_matches_stock(model, dynamic=["table", *squares], ref_variables=ref_variables)
