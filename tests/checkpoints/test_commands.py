"""`tfra-compat inspect` and `tfra-compat convert`."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    BEYOND,
    DATA,
    DECLARED,
    WORDS,
    assert_same_future,
    buckets_of,
    files_in,
    stock,
    swapped,
    trained_checkpoint,
)
from harness import DIM, ROWS, make_table

from tfra_compat import TableOptions


@pytest.fixture(scope="module")
def parted(tmp_path_factory):
    """A static model whose hashes then part. Gives its folder, and the rows before and after."""
    folder = tmp_path_factory.mktemp("parted")
    prefix, before = trained_checkpoint(folder / "static", stock(hashed=True), WORDS)
    with swapped(hashed=True) as job:
        job.restore(prefix).train(WORDS[:40]).save(folder / "model")
        return folder / "model", before["rows"], job.read(WORDS)


def resharding_from(strategy):
    """These checkpoints have no `.meta` file."""
    return {"tables": {"": TableOptions(reshard=strategy)}}


def test_inspect_describes_each_table(command, parted):
    report = json.loads(command("inspect", parted[0], "--json").out)
    (table,) = report["tables"]
    assert table.pop("bytes") >= (40 + ROWS) * (8 + 2 * DIM * 4)
    assert table == {
        "name": "table",
        "dtype": "float32",
        "shape": [ROWS, DIM],
        "key_mode": "hashes",
        "shards": 3,
        "strategy": "mod",
        "rows": 40,
        "bucket_rows": ROWS,
        "slots": ["table/Adagrad"],
        "bases": [],
        "form": "keyed",
    }
    assert report["static"] == ["global_step", "scale", "scale/Adagrad"]


def test_inspect_runs_as_a_program_on_any_file_of_the_checkpoint(parted):
    arguments = [sys.executable, "-m", "tfra_compat", "inspect", parted[0] / "model.ckpt-4.index"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "all checksums match" in result.stdout
    assert "hashes  3 mod   40 + 23 buckets" in result.stdout
    assert result.stderr.splitlines()[0] == "[1/3] table"


def test_inspect_verifies_a_static_checkpoint_too(command):
    assert "tables: 0, static variables: 7" in command("inspect", DATA / "tf115/mod_adagrad").out


@pytest.mark.parametrize(
    "model",
    [
        {"strategy": "mod"},
        {"strategy": "div", "shape": (30_000, 3), "optimizer": tf.train.AdamOptimizer},
        {"parts": None, "shape": (ROWS,)},
    ],
)
def test_stock_tensorflow_resumes_from_a_converted_model(tmp_path, command, model):
    _, expected = trained_checkpoint(tmp_path / "model", swapped(**model), DECLARED)
    before = files_in(tmp_path / "model")
    assert "[1/" in command("convert", tmp_path / "model", tmp_path / "out", "--to", "static").err
    assert files_in(tmp_path / "model") == before
    prefix = tf.train.latest_checkpoint((tmp_path / "out").rename(tmp_path / "moved"))
    with stock(**model) as job:
        assert_same_future(job.restore(prefix).future(DECLARED), expected, exact=False)
        assert job.session.run(job.global_step) == 4
    # The partitions are kept, so the way back in can still reshard.
    with swapped(resharding_from(model.get("strategy", "mod")), **{**model, "parts": 4}) as job:
        np.testing.assert_array_equal(job.restore(prefix).read(DECLARED), expected["rows"])


def test_static_variables_keep_their_values_and_partitions(tmp_path, command):
    with swapped() as job:
        other = make_table("other", parts=4)
        tf.get_variable("words", initializer=["a\0", "b"]), tf.get_variable("word", initializer="c")
        job.initialize().save(tmp_path / "model")
        expected = job.session.run(list(other))
    command("convert", tmp_path / "model", tmp_path / "out", "--to", "static")
    assert tf.train.load_variable(tmp_path / "out", "words").tolist() == [b"a\0", b"b"]
    assert tf.train.load_variable(tmp_path / "out", "word") == b"c"
    with swapped(resharding_from("mod"), name="other", parts=2) as job:
        tf.train.init_from_checkpoint(tmp_path / "out", {"other": "other"})
        rows = job.initialize().read(DECLARED)
    np.testing.assert_array_equal(rows, [expected[key % 4][key // 4] for key in DECLARED])


def test_an_input_pipeline_keeps_its_position(tmp_path, command):
    def numbers():
        iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(10))
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
        return iterator.get_next()

    with swapped() as job:
        number = numbers()
        assert [job.initialize().session.run(number) for _ in range(2)] == [0, 1]
        job.save(tmp_path / "model")
    command("inspect", tmp_path / "model")
    command("convert", tmp_path / "model", tmp_path / "out", "--to", "static")
    with stock() as job:
        number = numbers()
        assert job.restore(tf.train.latest_checkpoint(tmp_path / "out")).session.run(number) == 2


def test_hashes_that_have_not_met_convert_without_a_rule(tmp_path, command):
    _, alone = np.unique(buckets_of(WORDS), return_index=True)
    _, expected = trained_checkpoint(tmp_path / "model", swapped(hashed=True), alone)
    command("convert", tmp_path / "model", tmp_path / "out", "--to", "static")
    with stock(hashed=True) as job:
        job.restore(tf.train.latest_checkpoint(tmp_path / "out"))
        assert_same_future(job.future(alone), expected, exact=False)


def test_parted_hashes_need_a_rule(tmp_path, command, parted):
    error = command("convert", parted[0], tmp_path, "--to", "static", code=1).err
    assert "table 'table'" in error and f"convert {parted[0]}/model.ckpt-4 NEW_DIR" in error
    counts = np.bincount(buckets_of(WORDS[:40]))
    shared = counts[counts > 1]
    assert (
        f"{shared.sum()} keys that have rows of their own would have to share {len(shared)}."
        in error
    )
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("rule", ["mean", "drop"])
def test_a_rule_merges_the_keys_of_each_bucket(tmp_path, command, parted, rule):
    folder, before, after = parted
    output = command("convert", folder, tmp_path, "--to", "static", "--merge", rule).out
    buckets, expected, merged = buckets_of(WORDS), [], 0
    for word in WORDS:
        trained = after[:40][buckets[:40] == buckets[word]]
        merged += word < 40 and len(trained) > 1
        keeps = len(trained) == 0 or (len(trained) > 1 and rule == "drop")
        expected.append(before[word] if keeps else trained.mean(0, np.float64).astype(np.float32))
    assert f"table: {merged} keys no longer" in output
    with stock(hashed=True) as job:
        job.restore(tf.train.latest_checkpoint(tmp_path))
        np.testing.assert_array_equal(job.read(WORDS), expected)


def test_ids_beyond_the_declared_rows_need_a_rule(tmp_path, command):
    with swapped() as job:
        job.initialize().train([1, *BEYOND]).save(tmp_path / "model")
        expected = job.read(DECLARED)
    arguments = "convert", tmp_path / "model", tmp_path / "out", "--to", "static"
    assert "outside its 23 declared rows" in command(*arguments, code=1).err
    assert "table: 4 keys no longer" in command(*arguments, "--merge", "drop").out
    with stock() as job:
        job.restore(tf.train.latest_checkpoint(tmp_path / "out"))
        np.testing.assert_array_equal(job.read(DECLARED), expected)


def test_npz_holds_hashes_and_their_buckets_apart(tmp_path, command, parted):
    folder, before, after = parted
    command("convert", folder, tmp_path / "new/rows.npz", "--to", "npz")
    arrays = np.load(tmp_path / "new/rows.npz")
    assert sorted(arrays["table/rows"].tolist()) == sorted(after[:40].tolist())
    assert sorted(arrays["table/keys"] % ROWS) == sorted(buckets_of(WORDS[:40]))
    np.testing.assert_array_equal(arrays["table/Adagrad/keys"], arrays["table/keys"])
    by_bucket = arrays["table/bucket_rows"][np.argsort(arrays["table/bucket_keys"])]
    np.testing.assert_array_equal(by_bucket[buckets_of(WORDS)], before)


def test_both_commands_work_on_other_file_systems(command):
    with swapped() as job:
        prefix = job.initialize().train([3, 7]).save("ram://commands/model")
        expected = job.read([3, 7])
    assert "all checksums match" in command("inspect", prefix).out
    command("convert", prefix, "ram://commands/rows.npz", "--to", "npz")
    arrays = np.load(io.BytesIO(tf.io.gfile.GFile("ram://commands/rows.npz", "rb").read()))
    assert arrays["table/keys"].tolist() == [3, 7]
    np.testing.assert_array_equal(arrays["table/rows"], expected)
    command("convert", "ram://commands/model", "ram://commands/static", "--to", "static")
    with stock() as job:
        job.restore(tf.train.latest_checkpoint("ram://commands/static"))
        np.testing.assert_array_equal(job.read([3, 7]), expected)


def test_an_export_is_not_taken_for_a_model_directory(tmp_path, command):
    (tmp_path / "saved_model.pb").touch()
    assert "is an export" in command("inspect", tmp_path, code=2).err


def test_bad_requests_change_nothing(tmp_path, command, parted):
    folder = parted[0]
    before = files_in(folder.parent)
    for message, *arguments in [
        ("exists", folder, folder, "--to", "static", "--merge", "mean"),
        ("exists", folder, folder / "checkpoint", "--to", "static", "--merge", "mean"),
        ("exists", folder, folder / "model.ckpt-4.index", "--to", "npz"),
        ("--merge goes with", folder, tmp_path / "out", "--to", "npz", "--merge", "mean"),
        ("no checkpoint at", tmp_path / "absent", tmp_path / "out", "--to", "npz"),
        ("no 'checkpoint' file", tmp_path, tmp_path / "out", "--to", "npz"),
        ("static already", folder.parent / "static", tmp_path / "out", "--to", "static"),
        ("V1 format", DATA / "tf115/mod_adagrad_v1_format", tmp_path / "out", "--to", "static"),
    ]:
        assert message in command("convert", *arguments, code=2).err
    assert files_in(folder.parent) == before and files_in(tmp_path) == {}
