"""`rows` and `forget` on what the first release stored, which has no record of its fields."""

import shutil

import numpy as np
import pytest
from released.programs import DATA, PROGRAMS

from tfra_compat.cli import main


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("hashes_over_buckets", []),
        ("ids_beyond_rows", ["--keys"]),
        ("incremental", ["--keys"]),
        ("policy", ["--keys"]),
    ],
)
def test_its_rows_are_found_and_forgotten(name, flags, tmp_path):
    program, folder = PROGRAMS[name], str(shutil.copytree(DATA / name, tmp_path / name))
    ids = sorted({each for batch in program.saved_after + program.next_batches for each in batch})
    expected = np.load(DATA / name / "expected.npy")[0]

    def dump(path):
        given = [f"--id={each}" for each in ids]
        assert main(["rows", folder, "--table=table", *flags, *given, f"--out={path}"]) == 0
        return np.load(path)["rows"][:, :3], np.load(path)["sources"]

    rows, sources = dump(tmp_path / "before.npz")
    np.testing.assert_array_equal(rows, expected)
    assert main(["forget", folder, "--table=table", *flags, "--id=2"]) == 0
    rows, later = dump(tmp_path / "after.npz")
    assert (sources[ids.index(2)], later[ids.index(2)]) == ("own", "initial")
    is_kept = (sources == "own") & (np.array(ids) != 2)
    np.testing.assert_array_equal(rows[is_kept], expected[is_kept])


@pytest.mark.parametrize(
    ("name", "cause"), [("fields_in_buckets", ".meta is missing"), ("string_keys", "holds strings")]
)
def test_keys_that_nothing_shows_are_not_guessed(name, cause, capsys):
    assert main(["rows", str(DATA / name), "--table=table", "--id=1"]) == 1
    assert cause in capsys.readouterr().err
