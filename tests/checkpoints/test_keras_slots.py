"""A Keras optimizer saves each partition's slot as a whole variable with a name of its own."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    initialized_session,
    make_table,
    train,
)

from tfra_compat.checkpoints import Checkpoint, to_static

IDS = np.random.default_rng(0).integers(ROWS, size=12)


def steps(restore=None, save=None, parts=3, ids=IDS, rows=ROWS, **install):
    """Two steps from a checkpoint. The second shows the slots."""
    with fresh_graph(install or None):
        table = make_table(shape=[rows, DIM], parts=parts)
        output = tf.nn.embedding_lookup(table, ids) * distinct_rows(len(ids), DIM)
        step = train(output, optimizer=tf.keras.optimizers.legacy.Adam(0.1))
        saver = tf.train.Saver()
        with initialized_session() as session:
            if restore:
                saver.restore(session, str(restore))
            if save:
                session.run(step)
                saver.save(session, str(save))
            if install.get("strict"):
                assert_decisions(dynamic=["table"])
            return [session.run(step) for _ in range(2)]


@pytest.fixture
def saved(tmp_path):
    """A static and a dynamic checkpoint of the same state, and stock's next steps."""
    steps(save=tmp_path / "start")
    expected = steps(tmp_path / "start", tmp_path / "static")
    assert_close(steps(tmp_path / "start", tmp_path / "dynamic", strict=True), expected)
    return tmp_path / "static", tmp_path / "dynamic", expected


@pytest.mark.parametrize("parts", [1, 3, 5])
def test_any_number_of_partitions_resumes(saved, parts):
    _, dynamic, expected = saved
    assert_close(steps(dynamic, parts=parts, strict=True), expected)


def test_the_way_back(saved, tmp_path):
    static, dynamic, expected = saved
    assert_close(steps(dynamic, exclude="table"), expected)
    (tmp_path / "converted").mkdir()
    to_static.convert(Checkpoint(str(dynamic)), str(tmp_path / "converted"), None, lambda *_: None)
    assert_close(steps(tmp_path / "converted" / "dynamic"), expected)
    with fresh_graph({}):
        names = tf.train.list_variables(str(static))
        assert tf.train.list_variables(str(dynamic)) == names
        for name, _ in names:
            assert_close(*(tf.train.load_variable(str(each), name) for each in (dynamic, static)))


def test_a_huge_table_saves_only_its_rows(tmp_path):
    model = {"ids": [1, 10**12], "rows": 2_000_000_000, "strict": True}
    expected = steps(save=tmp_path / "model", **model)
    assert_close(steps(tmp_path / "model", **model), expected)
