import json
import subprocess
import sys

import pytest


@pytest.fixture
def python(pytestconfig, quick_children):
    """Runs Python in the repository's root, and returns what it printed."""

    def python(*arguments, stderr=subprocess.PIPE):
        command, root = [sys.executable, *arguments], pytestconfig.rootpath
        result = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, stderr=stderr, text=True)
        assert result.returncode == 0, result.stderr or result.stdout
        return result.stdout

    return python


@pytest.fixture
def run_swapped(python, tmp_path):
    """Runs a demo under the launcher. Returns its metrics and the report's records."""

    def run_swapped(script, *flags):
        report = tmp_path / "report.json"
        output = python("-m", "tfra_compat", "run", f"--report={report}", script, *flags)
        return json.loads(output.splitlines()[-1]), json.loads(report.read_text())["tables"]

    return run_swapped
