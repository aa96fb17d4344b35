"""Ids outside the declared rows, checked alike on every storage."""

import contextlib
import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from harness.batches import ROWS
from harness.checks import assert_close, assert_decisions
from harness.exports import as_arrays, simple_save
from harness.graphs import fresh_graph, initialized_session
from harness.models import DIM, distinct_rows, loss_of, make_table, minimize, table_of
from tfra_compat import TableOptions

DECLARED = list(range(ROWS))
BEYOND = [ROWS, ROWS + 1, 2 * ROWS + 1, 2**40 + 1, 2**63 - 1]


@contextlib.contextmanager
def job(parts=3, strategy="mod", pretrained=False, config=None, device="", stock=False, **options):
    """An initialised model with one table, which Adagrad trains."""
    with fresh_graph(None if stock else {"tables": {"table": TableOptions(**options)}}):
        with tf.device(device):
            rows = distinct_rows(ROWS, DIM)
            table = table_of(rows, parts=parts) if pretrained else make_table(parts=parts)
        ids = tf.placeholder(tf.int64, [None])
        found = tf.nn.embedding_lookup(table, ids, strategy)
        step, saver = minimize(loss_of(found)), tf.train.Saver()
        with initialized_session(config=config) as session:
            if not stock:
                assert_decisions(dynamic=["table"])
            yield types.SimpleNamespace(
                read=lambda keys: session.run(found, {ids: keys}),
                train=lambda keys: session.run(step, {ids: keys}),
                save=lambda path: saver.save(session, str(path), write_meta_graph=False),
                restore=lambda path: saver.restore(session, str(path)),
                export=lambda path: simple_save(session, path, {"ids": ids}, {"rows": found}),
            )


def served(folder, ids):
    with fresh_graph(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], str(folder)).signature_def
        [signature] = signature.values()
        return session.run(signature.outputs["rows"].name, {signature.inputs["ids"].name: ids})


def assert_ids_beyond_start_fresh(folder, **options):
    """Also after a stock checkpoint, on other partitions, and in an export."""
    with job(stock=True) as stock:
        stock.train(DECLARED)
        stock.save(folder / "stock")
    with job(out_of_range="key", **options) as model:
        model.restore(folder / "stock")
        fresh = model.read(BEYOND)
        model.train(DECLARED)
        np.testing.assert_array_equal(model.read(BEYOND), fresh)
        assert len(np.unique(model.read(DECLARED + BEYOND), axis=0)) == ROWS + len(BEYOND)

        # Adagrad's first step, from an accumulator of 0.1.
        model.train(BEYOND[:1])
        gradient = (fresh[0] - np.sin(np.arange(1, DIM + 1, dtype=np.float32))) / 2
        trained = fresh[0] - 0.1 * gradient / np.sqrt(0.1 + gradient**2)
        assert_close(model.read(BEYOND), np.stack([trained, *fresh[1:]]))

        expected = model.read(DECLARED + BEYOND)
        model.save(folder / "swapped")
        model.export(folder / "export")
        np.testing.assert_array_equal(served(folder / "export", DECLARED + BEYOND), expected)
    with job(parts=2, out_of_range="key", **options) as model:
        model.restore(folder / "swapped")
        np.testing.assert_array_equal(model.read(DECLARED + BEYOND), expected)


def assert_reads_zeros(model, folder):
    """`model` is a pretrained "div" job. The oracle is stock, where padding is masked."""
    batches = [[3, -1, ROWS, 5, 3], [ROWS + 5, -ROWS], [0, 2**63 - 1, -(2**63), ROWS - 1]]
    with model as swapped:
        for batch in batches:
            swapped.train(batch)
        actual = swapped.read([-1, *DECLARED, *BEYOND])
        swapped.save(folder / "zeros")
        swapped.export(folder / "export")
        with as_arrays():
            swapped.export(folder / "arrays")
        for form in ("export", "arrays"):
            np.testing.assert_array_equal(served(folder / form, [-1, *DECLARED, *BEYOND]), actual)
    with fresh_graph():
        ids = tf.placeholder(tf.int64, [None])
        fits = (ids >= 0) & (ids < ROWS)
        rows = tf.gather(
            table_of(distinct_rows(ROWS, DIM), parts=None), tf.where(fits, ids, 0 * ids)
        )
        rows *= tf.cast(fits, tf.float32)[:, None]
        step = minimize(loss_of(rows))
        with initialized_session() as session:
            for batch in batches:
                session.run(step, {ids: batch})
            assert_close(actual, session.run(rows, {ids: [-1, *DECLARED, *BEYOND]}))
    # It holds no row that stock TensorFlow lacks a place for.
    with fresh_graph({}):
        assert_close(tf.train.load_variable(str(folder / "zeros"), "table"), actual[1 : ROWS + 1])


def assert_refuses(folder, **options):
    with job(out_of_range="error", **options) as model:
        model.train([1, 2])
        before = model.read(DECLARED)
        for bad in (ROWS, -1, 2**40):
            message = rf"table 'table': id {bad} is not in \[0, {ROWS}\)"
            for call in (model.read, model.train):
                with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                    call([0, 1, 2, bad, ROWS - 1])
        np.testing.assert_array_equal(model.read(DECLARED), before)
        model.export(folder / "export")
        with as_arrays():
            model.export(folder / "arrays")
        for form, message in (("export", "is not in"), ("arrays", "an id is not in")):
            np.testing.assert_array_equal(served(folder / form, DECLARED), before)
            for bad in (ROWS, -1):
                with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                    served(folder / form, [0, bad])
