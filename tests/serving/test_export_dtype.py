"""`export_dtype`: smaller rows, each within the rounding of its type."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_decisions, distinct_rows, fresh_graph, initialized_session, table_of
from harness.exports import simple_save

from tfra_compat import TableOptions
from tfra_compat.cli import config

# Rows of very different sizes, which one scale for the whole table would not serve.
VALUES = distinct_rows(500, 64) * np.logspace(-2, 3, 500, dtype=np.float32)[:, None]
VALUES[7] = 0


def export(folder, values, dtype):
    with fresh_graph({"tables": {"table": TableOptions(export_dtype=dtype)}}):
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(table_of(values), ids, "div")
        with initialized_session() as session:
            assert_decisions(["table"])
            simple_save(session, folder, {"ids": ids}, {"rows": rows})
    return sum(each.stat().st_size for each in folder.glob("variables/*.data-*"))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_a_narrow_float_is_the_rounded_row(dtype, consumer, tmp_path):
    assert export(tmp_path, VALUES, dtype.name) < 0.52 * VALUES.nbytes
    expected = VALUES.astype(dtype.as_numpy_dtype).astype(np.float32)
    for route in (consumer.v1_loader, consumer.frozen):
        np.testing.assert_array_equal(route(tmp_path, [{"ids": range(500)}])[0]["rows"], expected)


def test_int8_is_within_half_a_step_of_each_row(consumer, tmp_path):
    assert export(tmp_path, VALUES, "int8") < 0.29 * VALUES.nbytes
    [answer] = consumer.v2_loader(tmp_path, [{"ids": np.arange(500)}])
    step = np.abs(VALUES).max(axis=1, keepdims=True) / 127
    assert answer["rows"].dtype == np.float32
    assert (np.abs(answer["rows"] - VALUES) <= 0.5001 * step).all()


def test_a_whole_read_keeps_the_exact_values(consumer, tmp_path):
    with fresh_graph({"tables": {"table": TableOptions(export_dtype="float16")}}):
        ids, table = tf.placeholder(tf.int64, [None]), table_of(VALUES)
        outputs = {"rows": tf.nn.embedding_lookup(table, ids, "div"), "all": tf.identity(table)}
        with initialized_session() as session:
            assert_decisions(["table"])
            simple_save(session, tmp_path, {"ids": ids}, outputs)
    for route in (consumer.v1_loader, consumer.frozen):
        [answer] = route(tmp_path, [{"ids": range(500)}])
        np.testing.assert_array_equal(answer["all"], VALUES)
        np.testing.assert_array_equal(answer["rows"], np.float16(VALUES))


@pytest.mark.parametrize("row_shape", [(), (5,), (3, 2)])
def test_rows_that_end_within_a_word(row_shape, consumer, tmp_path):
    values = distinct_rows(9, *row_shape)
    export(tmp_path, values, "int8")
    [answer] = consumer.v1_loader(tmp_path, [{"ids": range(9)}])
    np.testing.assert_allclose(answer["rows"], values, rtol=0, atol=0.5001 / 127)


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("int8", np.inf), ("int8", np.nan)])
def test_a_value_that_would_be_lost_is_refused(dtype, value, tmp_path):
    values = VALUES.copy()
    values[400, 3] = value
    with pytest.raises(
        ValueError, match=f"'table': it holds {value}, which export_dtype='{dtype}'"
    ):
        export(tmp_path / "export", values, dtype)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("dtype", ["float8", "", 8, tf.float16, np.float16])
def test_any_other_type_is_refused(dtype):
    with pytest.raises(ValueError, match="export_dtype must be 'float16', 'bfloat16' or 'int8'"):
        TableOptions(export_dtype=dtype)


def test_it_is_a_key_of_the_config():
    arguments = config.install_arguments({"tables": {"item": {"export_dtype": "int8"}}})
    assert arguments["tables"] == {"item": TableOptions(export_dtype="int8")}
