"""What the archives hold. clean_install.py installs them for real."""

import email
import os
import re
import shutil
import subprocess
import sys
import sysconfig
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
        ({"tensorflow": "2.12.1"}, []),
        ({"tensorflow": "2.16.2"}, ["tf-keras==2.16.*"]),
        ({"tensorflow": "2.23.0"}, []),
        ({"tensorflow": "2.22.0"}, ["tf-keras==2.22.*"]),
        ({"tensorflow": "2.22.0", "tf_keras": "2.22.0"}, []),
        ({"tensorflow": "", "tensorflow-cpu": "2.19.1"}, []),
    ],
)
def test_pip_is_asked_only_for_what_replaces_nothing(installed, missing):
    assert missing_requirements(installed) == missing


@pytest.fixture(params=["variables", "venv-isolation"])
def prepare_metadata(request, tmp_path):
    """Calls the backend as pip does, from an environment with empty packages of given versions."""
    if request.param == "venv-isolation" and sys.version_info < (3, 11):
        pytest.skip("a virtual environment does not record what made it")
    variables = {**os.environ, "PYTHONPATH": ""}

    def environment(python, name):
        subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / name], check=True)
        return tmp_path / name / "bin/python", next((tmp_path / name).glob("lib/*/site-packages"))

    python, installed = environment(sys.executable, "the user's")
    program = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); "
    if request.param == "variables":
        variables["PYTHONNOUSERSITE"] = "1"
        program += f"sys.path.remove({str(installed)!r}); "
    else:
        python, _ = environment(python, "pip-build-env-1")
    program += "import build_backend; build_backend.prepare_metadata_for_build_wheel(sys.argv[1])"

    def prepare(versions):
        for name, version in versions.items():
            (installed / f"{name.partition('_')[0]}.py").touch()
            (record := installed / f"{name}-{version}.dist-info").mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        command = [python, "-c", program, tmp_path]
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)

    return prepare


def test_pip_learns_what_the_hidden_environment_lacks_and_must_keep(prepare_metadata, tmp_path):
    result = prepare_metadata({"tensorflow": "2.17.1", "numpy": "1.26.4"})
    assert result.returncode == 0, result.stderr
    metadata = email.message_from_bytes(next(tmp_path.glob("*.dist-info/METADATA")).read_bytes())
    required, extras = set(metadata.get_all("Requires-Dist")), metadata.get_all("Provides-Extra")
    assert "tf-keras==2.17.*" in required and {"demo", "plots", "tensorflow"} <= set(extras)
    for kept in ("numpy==1.26.4", "tensorflow==2.17.1"):
        assert kept not in required
        assert {f'{kept}; extra == "{extra}"' for extra in extras} <= required


@pytest.mark.parametrize("name", ["tensorflow", "tensorflow_cpu"])
def test_a_tensorflow_that_is_too_old_is_refused_in_one_sentence(prepare_metadata, name):
    result = prepare_metadata({name: "2.11.1"})
    sentence = "TensorFlow 2.11.1 is too old for tfra_compat, which supports 2.12 to 2.22.\n"
    assert (result.returncode, result.stdout, result.stderr) == (1, "", sentence)
