"""Runs one model on stock TensorFlow and swapped, and compares everything that it computes.

A pattern is a function that builds a model and returns the fetches of one step:

    def test_max_norm():
        def model(batch):
            return train(tf.nn.embedding_lookup(make_table(), batch.ids(), max_norm=1.0))

        assert_matches_stock(model, dynamic=["table"])

Importing this package also makes every lowering and every export check its order of execution.
"""

from harness.batches import BATCH_SIZE, ROWS, Batch, weights_for
from harness.checks import assert_close, assert_decisions, assert_ran_on_tables, tracing
from harness.estimators import assert_estimator_matches_stock
from harness.graphs import fresh_graph, initialized_session
from harness.models import DIM, distinct_rows, loss_of, make_table, minimize, table_of, train
from harness.order import verify_all_lowerings
from harness.sessions import InTurn, assert_matches_stock, assert_script_matches_stock

verify_all_lowerings()

__all__ = [
    "BATCH_SIZE",
    "DIM",
    "ROWS",
    "Batch",
    "InTurn",
    "assert_close",
    "assert_decisions",
    "assert_estimator_matches_stock",
    "assert_matches_stock",
    "assert_ran_on_tables",
    "assert_script_matches_stock",
    "distinct_rows",
    "fresh_graph",
    "initialized_session",
    "loss_of",
    "make_table",
    "minimize",
    "table_of",
    "tracing",
    "train",
    "weights_for",
]
