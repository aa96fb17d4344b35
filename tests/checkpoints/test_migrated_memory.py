"""A migrated table stores no slot that holds its constant, and says what no policy bounds."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import DECLARED, assert_same_future, stock, swapped, trained_checkpoint
from harness import ROWS

import tfra_compat
from tfra_compat import TableOptions

SHAPE = (60_000, 16)
FEW = list(range(0, SHAPE[0], 1000))
STOCK_BYTES = 3 * 4 * SHAPE[0] * SHAPE[1]
ADAM = {"shape": SHAPE, "optimizer": tf.train.AdamOptimizer}


def share_of_stock(job):
    return job.session.run(tfra_compat.table(job.table).stats()["bytes"]) / STOCK_BYTES


@pytest.mark.parametrize("hashed", [False, True])
def test_slots_of_untrained_rows_take_no_memory(tmp_path, hashed):
    prefix, expected = trained_checkpoint(tmp_path / "static", stock(hashed=hashed, **ADAM), FEW)
    with swapped(hashed=hashed, **ADAM) as job:
        assert_same_future(job.restore(prefix).future(FEW), expected, exact=False)
        assert share_of_stock(job) < 0.45
        prefix = job.save(tmp_path / "model")
        expected = job.future(FEW)
    with swapped(hashed=hashed, parts=2, **ADAM) as job:
        assert_same_future(job.restore(prefix).future(FEW), expected, exact=False)
        assert share_of_stock(job) < 0.45


def test_a_table_whose_rows_were_all_trained_is_no_larger_than_stock(tmp_path):
    with stock(**ADAM) as job:
        prefix = job.initialize().train(np.arange(SHAPE[0])).save(tmp_path)
    with swapped(**ADAM) as job:
        assert 1 <= share_of_stock(job.restore(prefix)) < 1.05


def test_the_log_names_rows_that_a_limit_does_not_count(tmp_path, log):
    def warnings(prefix, hashed=False, **policy):
        log.clear()
        with swapped({"tables": {"": TableOptions(**policy)}}, hashed=hashed) as job:
            (job.restore(prefix) if prefix else job.initialize()).train(DECLARED)
            saved = job.save(tmp_path / str(len(list(tmp_path.iterdir()))))
        return saved, [each for each in log.messages if "--drop-untouched" in each]

    static, _ = trained_checkpoint(tmp_path / "static", stock(), DECLARED)
    migrated, (first,) = warnings(static, max_rows=5)
    assert f"'table' holds {ROWS} rows" in first
    assert "max_rows=5 will neither count nor remove them" in first
    assert warnings(migrated, max_rows=5)[1] == [first]
    assert not warnings(static)[1]
    assert not warnings(static, hashed=True, max_rows=5)[1]
    from_scratch, _ = warnings(None)
    assert not warnings(from_scratch, max_rows=5)[1]
