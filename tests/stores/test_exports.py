"""Exports that are written to an object store, and loaded from one."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_decisions, fresh_graph, initialized_session, make_table
from harness.redis_fixtures import server, url  # noqa: F401
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal
from stores.object_store import BUFFER_BYTES, names_in

from tfra_compat import TableOptions, table

VARIABLES = ["variables/variables.data-00000-of-00001", "variables/variables.index"]


def export(folder, tables=1, keys=50, dim=4, export_dtype=None, **options):
    """Returns ids, and what the Session answered for them."""
    ids = np.arange(keys) * 7
    values = np.random.default_rng(0).random((keys, dim), np.float32)
    with fresh_graph({"tables": {"": TableOptions(export_dtype=export_dtype)}, **options}):
        x, names = tf.placeholder(tf.int64, [None]), [f"table_{i}" for i in range(tables)]
        made = [make_table(name, (10**6, dim), initializer=tf.ones_initializer()) for name in names]
        y = tf.concat([tf.nn.embedding_lookup(each, x) for each in made], 1)
        y *= tf.get_variable("scale", initializer=2.0)
        rows = tf.placeholder(tf.float32, [None, dim])
        writes = [table(each).upsert(x, rows + i) for i, each in enumerate(made)]
        assert_decisions(names)
        with initialized_session() as session:
            session.run(writes, {x: ids, rows: values})
            tf.saved_model.simple_save(session, folder, {"x": x}, {"y": y})
            return ids, session.run(y, {x: ids})


def serve(folder, ids):
    with fresh_graph(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], folder).signature_def["serving_default"]
        return session.run(signature.outputs["y"].name, {signature.inputs["x"].name: ids})


def test_an_export_leaves_only_its_own_files(folder):
    ids, expected = export(folder, keys=5000, dim=16, incremental_saves=True)
    assert names_in(folder) == ["saved_model.pb", *VARIABLES]
    assert_array_equal(serve(folder, ids), expected)


def test_an_export_whose_clean_up_fails_is_whole(stores, folder):
    with stores.failing("delete", "variables/variables.data-") as traffic:
        ids, expected = export(folder)
    assert traffic.of("failure")
    assert_array_equal(serve(folder, ids), expected)


def test_a_failed_export_leaves_nothing_in_the_way_of_the_next(stores, folder):
    failing = stores.failing("write", "variables_temp/part-00000.index")
    with failing, pytest.raises(tf.errors.UnknownError, match="failed to write"):
        export(folder)
    assert names_in(folder) == []
    ids, expected = export(folder)
    assert_array_equal(serve(folder, ids), expected)


@pytest.mark.parametrize(
    ("model", "data_files"),
    [({"keys": 40_000, "dim": 256}, 1), ({"tables": 6, "keys": 9000, "export_dtype": "int8"}, 2)],
)
def test_loading_takes_few_buffers_and_fetches_each_byte_about_once(stores, gcs, model, data_files):
    ids, expected = export(gcs, **model)
    data = [f"{gcs}/{name}" for name in names_in(gcs) if ".data-" in name]
    size = sum(tf.io.gfile.stat(path).length for path in data)
    with stores.watching() as traffic:
        served = serve(gcs, ids)
    np.testing.assert_allclose(served, expected, atol=0.1 if "export_dtype" in model else 0, rtol=0)
    assert len(data) == data_files and size > 4 * BUFFER_BYTES
    # One reader for the tables and one for the other variables, each with the index open.
    assert traffic.most_open_files() <= 2 * (1 + data_files)
    assert traffic.bytes("fetch", ".data-") < size + 3 * BUFFER_BYTES


def test_an_export_to_s3_is_told_from_a_checkpoint(s3, url, tmp_path):  # noqa: F811
    """Only an export is refused when Redis holds other rows than the Session restored."""
    with Job(url()) as trainer:
        trainer.initialize().train().save(tmp_path / "model")
    (tmp_path / "other").mkdir()
    with Job("memory") as other, Job(url()) as exporter:
        exporter.restore(other.initialize().save(tmp_path / "other/model"))
        with pytest.raises(tf.errors.FailedPreconditionError, match="an export would serve"):
            exporter.export(s3)
