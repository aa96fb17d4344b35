import subprocess
import sys
import textwrap

import pytest

# Enough for the launcher, and far quicker to import than the real one.
FAKE_TENSORFLOW = """
    import sys, types
    import tfra_compat
    from tfra_compat.options import Options
    from tfra_compat.patches import report
    from tfra_compat.records import TableRecord

    calls = []
    tfra_compat.install = lambda **options: calls.append(options)
    tfra_compat.tf1 = sys.modules["tfra_compat.tf1"] = types.ModuleType("tfra_compat.tf1")
    tfra_compat.tf1.install = lambda: calls.append("tf1")

    def train(name):
        report.announce([TableRecord(name, True, False, "a reason")], Options.create())
"""


class Project:
    """A folder of scripts, and the two ways to run them."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    def python(self, *arguments, **options):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            capture_output=True,
            encoding="utf-8",
            timeout=300,
            **options,
        )

    def run(self, *arguments, **options):
        return self.python("-m", "tfra_compat", "run", *arguments, **options)

    def output(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def fake_tensorflow(project):
    project.write("tensorflow/__init__.py", FAKE_TENSORFLOW)
