import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from manual.pages import ROOT


class Terminal:
    """Runs the manual's commands in bash, in a folder of their own."""

    def __init__(self, folder, programs):
        self.folder = folder
        folders = [programs, ROOT / ".venv-redis/bin", os.environ["PATH"]]
        self.environment = {**os.environ, "PATH": os.pathsep.join(map(str, folders))}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def bash(self, script, typed=""):
        """Returns standard output and error, as they came."""
        result = subprocess.run(
            [
                "bash",
                "-e",
                "-o",
                "pipefail",
                "-c",
                f"trap 'jobs -p | xargs -r kill || :' EXIT\n{script}",
            ],
            cwd=self.folder,
            env=self.environment,
            input=typed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    def run(self, block, typed=""):
        """What a `console` block shows must be among the lines of the output, in order."""
        if block.language == "sh":
            return self.bash(block.text, typed)
        assert block.language == "console"
        lines = block.text.splitlines()
        output = self.bash("\n".join(line[2:] for line in lines if line.startswith("$ ")), typed)
        remaining = iter(output.splitlines())
        for line in lines:
            assert line.startswith("$ ") or line in remaining, f"{line!r} is not in:\n{output}"
        return output


def _write_programs(folder, *python):
    for name, command in [("python", python), ("tfra-compat", [*python, "-m", "tfra_compat"])]:
        (path := Path(folder, name)).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        path.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def forking_programs():
    # Not under pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        script, path = str(Path(__file__).with_name("forking_python.py")), f"{folder}/socket"
        command = [sys.executable, "-u", script, "serve", path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline()
                yield _write_programs(folder, sys.executable, "-S", script, "ask", path)
            finally:
                server.kill()


@pytest.fixture
def terminal(tmp_path, forking_programs):
    return Terminal(tmp_path, forking_programs)


@pytest.fixture
def plain_terminal(tmp_path, tmp_path_factory):
    """The same folder with the real interpreter, for scripts that import no TensorFlow."""
    return Terminal(tmp_path, _write_programs(tmp_path_factory.mktemp("bin"), sys.executable))
