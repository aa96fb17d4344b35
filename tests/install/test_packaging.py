"""What the archives hold. clean_install.py installs them for real."""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tfra_compat.building.sources import Sources
from tfra_compat.building.user_environment import missing_requirements

ROOT = Path(__file__).parents[2]


def call_backend(folder, hook, output, **variables):
    program = f"import build_backend, sys; print(build_backend.{hook}(sys.argv[1]))"
    result = subprocess.run(
        [sys.executable, "-c", program, output],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return output / result.stdout.splitlines()[-1]


def test_with_no_compiler_an_sdist_makes_a_wheel_that_carries_the_sources(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__")
    checkout = shutil.copytree(ROOT, tmp_path / "check out", symlinks=True, ignore=unwanted)
    with tarfile.open(call_backend(checkout, "build_sdist", tmp_path)) as sdist:
        assert not any(name.endswith(".so") for name in sdist.getnames())
        sdist.extractall(tmp_path / "sdist")
    (unpacked,) = (tmp_path / "sdist").iterdir()
    path = call_backend(unpacked, "build_wheel", tmp_path, CXX="absent")
    assert "-py3-none-" in path.name
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(installed := tmp_path / "installed")
    assert Sources(installed / "tfra_compat/native/sources").digest == Sources(ROOT).digest
    assert (installed / "tfra_compat/patches/ledger.py").exists()
    assert list(installed.rglob("*.so")) == []
    (metadata,) = installed.glob("*.dist-info/METADATA")
    required = email.message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist")
    always = {re.match(r"[\w-]+", each)[0] for each in required if "extra ==" not in each}
    assert "tensorflow-estimator" in always
    assert always.isdisjoint({"tensorflow", "tf-keras", "keras", "numpy"})


@pytest.mark.parametrize(
    ("installed", "missing"),
    [
        ({}, ["tfra-compat[tensorflow]"]),
        ({"tensorflow": "2.15.1"}, []),
        ({"tensorflow": "2.19.0"}, []),
        ({"tensorflow": "2.22.0"}, ["tf-keras==2.22.*"]),
        ({"tensorflow": "2.22.0", "tf_keras": "2.22.0"}, []),
        ({"tensorflow": ""}, []),
    ],
)
def test_pip_is_asked_only_for_what_replaces_nothing(installed, missing):
    assert missing_requirements(installed) == missing
