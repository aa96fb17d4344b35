"""What the first release stored opens whole, and trains on as it did there."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_close, assert_decisions
from released.programs import DATA, PROGRAMS

import tfra_compat


def assert_resumes(name, saver):
    with tf.Session() as session:
        saver.restore(session, tf.train.latest_checkpoint(str(DATA / name)))
        rows = PROGRAMS[name].rows_while_resuming(session)
    assert_close(rows, np.load(DATA / name / "expected.npy"))
    if name in ("hashes_over_buckets", "fields_in_buckets"):
        assert_decisions(collision_free=["table"])
    elif name != "string_keys":
        assert_decisions(dynamic=["table"])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_checkpoint_resumes(name):
    tfra_compat.install(**PROGRAMS[name].options)
    assert_resumes(name, PROGRAMS[name].build(PROGRAMS[name].shards))


# Each partition has its own share of a policy's limit, so that program would evict other rows.
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "policy"])
def test_a_checkpoint_resumes_on_other_partitions(name):
    tfra_compat.install()
    assert_resumes(name, PROGRAMS[name].build(3))


@pytest.mark.parametrize("name", ["hashes_over_buckets", "table_calls"])
def test_a_stored_graph_resumes_without_its_code(name):
    tfra_compat.install()
    [graph] = (DATA / name).glob("*.meta")
    assert_resumes(name, tf.train.import_meta_graph(str(graph)))


@pytest.mark.parametrize("is_installed", [False, True])
def test_an_export_serves(is_installed):
    if is_installed:
        tfra_compat.install()
    with tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(DATA / "export"))
        rows = session.run("rows:0", {"ids:0": range(10)})
    assert_close(rows, np.load(DATA / "hashes_over_buckets/expected.npy")[0])


def test_an_export_lists_its_table_and_says_why_it_starts_no_model():
    tfra_compat.install()
    prefix = str(DATA / "export/variables/variables")
    assert dict(tf.train.list_variables(prefix)) == {"global_step": [], "table": None}
    PROGRAMS["hashes_over_buckets"].build(2)
    tf.train.warm_start(prefix)
    with (
        tf.Session() as session,
        pytest.raises(tf.errors.FailedPreconditionError, match=r"can only serve.*that again"),
    ):
        session.run(tf.global_variables_initializer())
