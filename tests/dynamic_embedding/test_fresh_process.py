import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["fresh_process.py", "coordinator.py"])
def test_the_import_and_strategies_and_parameter_servers(tmp_path, name):
    script = Path(__file__).with_name(name)
    environment = {**os.environ, "PYTHONPATH": str(script.parents[1])}
    run = subprocess.run(
        [sys.executable, script, tmp_path],
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stderr[-3000:]
