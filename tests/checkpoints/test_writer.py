"""The writer behind exports and conversions, against what SaveV2 writes."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import files_in

from tfra_compat.checkpoints.partitions import Partition, Stream, Writer, write

GRID = np.arange(24).reshape(6, 4)
TYPES = [tf.bool, tf.uint8, tf.int64, tf.float16, tf.bfloat16, tf.float64, tf.complex64]


def whole(name, dtype=tf.int64):
    return Partition(name, "", dtype)


def test_its_files_are_those_of_stock_tensorflow(tmp_path):
    values = {whole(each.name, each): GRID.astype(each.as_numpy_dtype) for each in TYPES}
    values[whole("scalar")] = np.array(7)
    values[whole("empty")] = GRID[:0]
    values[whole("transposed")] = GRID.T
    values[Partition("one_part", "6 4 0,6:-", tf.int64)] = GRID
    for start in (2, 0):
        values[Partition("columns", f"6 4 -:{start},2", tf.int64)] = GRID[:, start : start + 2]
    write(f"{tmp_path}/part/model", values)
    with tf.Session() as session:
        merge = tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[f"{tmp_path}/part/model"],
            destination_prefix=f"{tmp_path}/stock/model",
        )
        session.run(merge)
    with Writer(f"{tmp_path}/ours/model") as output:
        for partition, value in values.items():
            output.add(partition, value)
    assert len(files_in(tmp_path / "stock")) == 2
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "stock")


def test_tensors_that_are_streamed_in_turns_take_a_file_each(tmp_path):
    with Writer(f"{tmp_path}/model") as output:
        for names in ("ab", "cd"):
            streams = {name: Stream(output, whole(name), GRID.shape) for name in names}
            for rows in np.split(GRID, [0, 1, 4, 6]):
                for name, stream in streams.items():
                    stream.append(rows + ord(name))
    assert len(files_in(tmp_path)) == 3
    for name in "abcd":
        saved = tf.train.load_variable(f"{tmp_path}/model", name)
        np.testing.assert_array_equal(saved, GRID + ord(name))


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda output: Stream(output, whole("b"), [25]).append(GRID), "fewer values"),
        (lambda output: Stream(output, whole("b"), [23]).append(GRID), "more rows"),
        (lambda output: output.add(whole("a"), GRID), "written twice"),
        (lambda output: output.add(Partition("b", "6 4 0,5:-", tf.int64), GRID), "the shape of"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_and_leaves_nothing(tmp_path, misuse, cause):
    refused = pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=cause)
    with refused, Writer(f"{tmp_path}/model") as output:
        output.add(whole("a"), GRID)
        misuse(output)
    assert not list(tmp_path.iterdir())
