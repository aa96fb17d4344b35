"""Checkpoints and exports go from one TensorFlow to the other, and back.

`make test-current` runs this, with the Python of the other version in OTHER_PYTHON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELAY = Path(__file__).with_name("relay.py")


@pytest.fixture(scope="module")
def legs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    other = os.environ["OTHER_PYTHON"]
    environment = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    for leg, python in enumerate([other, sys.executable, other]):
        command = [python, RELAY, folder, str(leg)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    legs = [json.loads((folder / f"{leg}.json").read_text()) for leg in range(3)]
    assert legs[0]["version"] == legs[2]["version"] != legs[1]["version"]
    return legs


@pytest.mark.parametrize("route", ["restored", "served"])
@pytest.mark.parametrize("leg", [1, 2], ids=["there", "back"])
def test_the_other_version_predicts_the_same(legs, leg, route):
    before = legs[leg - 1]["trained"]
    # Five buckets could give only five answers.
    assert len(set(before)) > 8
    assert legs[leg][route] == pytest.approx(before, abs=1e-6)
    assert legs[leg]["trained"] != pytest.approx(before, abs=1e-2)


def test_training_ends_where_it_does_on_one_version(legs):
    assert legs[2]["trained"] == pytest.approx(legs[0]["alone"], abs=1e-5)


def test_an_explicit_table_keeps_the_rows_of_both(legs):
    assert legs[2]["explicit"] == {f"leg {leg}": [leg, leg + 0.5] for leg in range(3)}
