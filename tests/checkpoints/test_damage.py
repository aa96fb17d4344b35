"""Files that are missing, cut, flipped or made up: refused by name, with the table as it was."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import (
    DECLARED,
    in_form,
    keyed_tensors,
    running,
    swapped,
    trained_checkpoint,
    write_tensors,
)
from harness import DIM, ROWS

from tfra_compat.checkpoints import Checkpoint, static_form
from tfra_compat.cli import main

SHARD = "table/.TFRA_COMPAT/00001/"


class Live:
    """A table in training, which a refused restore must leave alone."""

    def __init__(self, job):
        self._job = job.initialize().train([2, 3, 5])
        self._rows = job.read(DECLARED)

    def error_from(self, prefix):
        """The message if restoring fails. Otherwise None, and the table has new rows."""
        try:
            self._job.restore(prefix)
        except (tf.errors.OpError, ValueError) as error:
            np.testing.assert_array_equal(self.rows(), self._rows)
            return str(error)
        self._rows = self.rows()
        return None

    def rows(self):
        return self._job.session.run(self._job.rows, {self._job.ids: DECLARED})


@pytest.fixture
def live():
    with swapped(parts=2) as job:
        yield Live(job)


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    prefix, _ = trained_checkpoint(tmp_path_factory.mktemp("good"), swapped(), DECLARED)
    return keyed_tensors(prefix)


@pytest.fixture(params=["static", "stock", "keyed"])
def good(request, tmp_path):
    job = running(None if request.param == "static" else {})
    prefix, future = trained_checkpoint(tmp_path, job, DECLARED)
    return prefix if request.param == "static" else in_form(request.param, prefix), future


def largest_data_file(prefix):
    return max(Path(prefix).parent.glob("*.data-*"), key=os.path.getsize)


def assert_names(error, prefix, *words):
    assert error is not None
    assert all(word in error for word in [f"checkpoint '{prefix}'", "table 'table", *words]), error


def test_a_truncated_or_missing_data_file(good, live):
    prefix, data = good[0], largest_data_file(good[0])
    data.write_bytes(data.read_bytes()[:-100])
    assert_names(live.error_from(prefix), prefix, f"{data} is truncated")
    data.unlink()
    assert data.name in live.error_from(prefix)


def test_a_missing_checkpoint(tmp_path, live):
    assert "not a valid checkpoint" in live.error_from(tmp_path / "absent")


def test_a_flipped_bit_in_a_row(good, live):
    prefix, expected = good
    data = largest_data_file(prefix)
    content = bytearray(data.read_bytes())
    content[content.index(expected["rows"][22].tobytes())] ^= 1
    data.write_bytes(content)
    assert_names(live.error_from(prefix), prefix, "checksum", str(data))


@pytest.mark.parametrize("options", [None, {}])
@pytest.mark.parametrize(
    "other", [{"shape": (ROWS, DIM + 1)}, {"shape": (ROWS + 1, DIM)}, {"dtype": tf.float64}]
)
def test_another_shape_or_type(tmp_path, options, other):
    prefix, _ = trained_checkpoint(tmp_path, running(options, **other), DECLARED)
    with swapped() as job:
        assert_names(Live(job).error_from(prefix), prefix, "but the variable is float [23, 4]")


def test_a_checkpoint_with_only_the_dense_variables(tmp_path, tensors, live):
    dense = {name: value for name, value in tensors.items() if not name.startswith("table")}
    prefix = write_tensors(tmp_path / "model", dense)
    assert_names(live.error_from(prefix), prefix, "not found")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (0, 2, "Upgrade tfra_compat"),
        (10, 2**32 - 1, "should have 4294967295 rows"),
        (10, 2**60, "range"),
    ],
)
def test_a_newer_or_absurd_header(tmp_path, tensors, live, capsys, field, value, message):
    edited = dict(tensors)
    for name in (SHARD + "header", SHARD.replace("table", "table/Adagrad") + "header"):
        edited[name] = np.where(np.arange(len(tensors[name])) == field, value, tensors[name])
    prefix = write_tensors(tmp_path / "model", edited)
    assert_names(live.error_from(prefix), prefix, message)
    assert main(["inspect", prefix]) == 1
    assert_names(capsys.readouterr().err, prefix, message)


@pytest.mark.parametrize("form", ["stock", "keyed"])
def test_no_damaged_byte_gives_other_rows(tmp_path, capsys, form):
    prefix, expected = trained_checkpoint(tmp_path, swapped(), DECLARED)
    in_form(form, prefix)
    random = np.random.default_rng(0)
    files, refused = sorted(tmp_path.glob("model.*")), 0
    with swapped(parts=2) as job:
        live = Live(job)
        for trial in range(120):
            path = files[trial % len(files)]
            content = path.read_bytes()
            at = random.integers(len(content))
            flipped = bytes([content[at] ^ 1 << random.integers(8)])
            path.write_bytes(content[:at] + (flipped + content[at + 1 :] if trial % 5 else b""))
            if live.error_from(prefix):
                refused += 1
                assert main(["inspect", prefix]) == 1
                assert len(capsys.readouterr().err.split("error: ", 1)[1].splitlines()) == 1
            else:
                np.testing.assert_array_equal(live.rows(), expected["rows"])
            path.write_bytes(content)
    assert refused > 100


def made_up(tensors, random):
    """Changes one tensor of the weights in a way that no checksum can notice."""
    edited = dict(tensors)
    name = random.choice(sorted(name for name in tensors if name.startswith("table/.")))
    value, kind = tensors[name].copy(), random.integers(8)
    if kind == 0:
        del edited[name]
        return edited
    if kind < 4:
        value = [value[:-1], value[None], value.astype(np.int32)][kind - 1]
    else:
        numbers = [-1, 0, 1, 2, 24, 2**20, 2**40, 2**63 - 1, -(2**63)]
        value.flat[random.integers(value.size)] = np.array(random.choice(numbers)).astype(
            value.dtype
        )
    return {**edited, name: value}


def test_a_restore_and_a_whole_read_refuse_made_up_files_or_agree_on_them(tmp_path, tensors, live):
    random, refused = np.random.default_rng(0), 0
    in_id_order = np.argsort(np.argsort(np.arange(ROWS) % 3, kind="stable"))
    for _ in range(150):
        prefix = write_tensors(tmp_path / "model", made_up(tensors, random))
        error = live.error_from(prefix)
        if error:
            assert_names(error, prefix)
            refused += 1
        try:
            whole = static_form.read_whole(Checkpoint(prefix).table("table"))
        except tf.errors.OpError as python_error:
            assert_names(python_error.message, prefix)
            # Only a tensor has no place for an id beyond the declared rows.
            assert error or "outside its 23 declared" in python_error.message
        else:
            assert not error
            np.testing.assert_array_equal(whole[in_id_order], live.rows())
    assert refused > 80
