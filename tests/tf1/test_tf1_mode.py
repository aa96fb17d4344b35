"""TF1 mode changes the whole process, so it is only ever turned on in processes of its own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("quick_children")

HERE = Path(__file__).parent
DEMO = HERE.parents[1] / "estimator_demos" / "tf1_slim.py"


def python(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_checks_in_tf1_mode():
    """To run some by hand: `pytest tests/tf1/in_tf1_mode/check_models.py -k lazy_adam`."""
    checks = sorted(HERE.glob("in_tf1_mode/check_*.py"))
    assert checks
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *checks)


def test_first_import_gives_tf1_and_libraries_imported_later_still_work(tmp_path):
    output = python("-m", "tfra_compat", "run", "--tf1", HERE / "late_libraries.py", tmp_path)
    assert json.loads(output.splitlines()[-1]) == {
        "version": "1.15.5",
        "keras": [[2.0]],
        "estimator_steps": 3,
        "tensorboard_has_loss": True,
    }


def test_slim_demo_runs_unmodified_with_its_table_swapped(tmp_path):
    assert "tfra_compat" not in DEMO.read_text()
    report = tmp_path / "report.json"
    output = python("-m", "tfra_compat", "run", "--tf1", "--report", report, DEMO, "--steps=300")

    tables = json.loads(report.read_text())["tables"]
    assert {(each["name"], each["dynamic"], each["collision_free"]) for each in tables} == {
        ("embeddings", True, True)
    }
    assert float(re.search(r"^auc (\S+)$", output, re.MULTILINE)[1]) > 0.9
