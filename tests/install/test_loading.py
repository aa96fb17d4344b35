"""The real TensorFlow, and an installed package whose own op library is of no use."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
import tensorflow as tf

from tfra_compat import native
from tfra_compat.building import cache, target, toolchain
from tfra_compat.building.libraries import PACKAGED, Libraries
from tfra_compat.building.sources import CARRIED, Sources
from tfra_compat.building.stamp import Stamp

CRASHES = "__attribute__((constructor)) static void Crash() { __builtin_trap(); }"
LACKS_A_SYMBOL = "extern int from_a_newer_system; int* used = &from_a_newer_system;"


@pytest.fixture
def import_ops(tmp_path, monkeypatch):
    package = tmp_path / "tfra_compat"
    shutil.copytree(PACKAGED.parent, package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    Sources.of_package().copy(package / CARRIED)
    monkeypatch.setenv("TFRA_COMPAT_CACHE", str(tmp_path / "cache"))

    def run(source, **changes):
        stamp = Stamp.wanted("_ops.so", target.describe(tf), Sources.of_package())
        source += dataclasses.replace(stamp, **changes).as_source()
        command = [*toolchain.compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o"]
        subprocess.run([*command, package / "native/_ops.so"], input=source, text=True, check=True)
        program = (
            "from tfra_compat import native; native.ops.TfraCompatRedisFind; print(native.LIBRARY)"
        )
        variables = {**os.environ, "CXX": "absent"}
        return subprocess.run(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
        )

    return run


def test_a_library_for_another_tensorflow_is_never_loaded(import_ops):
    result = import_ops(CRASHES, version="2.3.0")
    assert result.returncode == 1
    assert "ImportError: tfra_compat: the package's ops are for TensorFlow 2.3.0" in result.stderr


def test_a_library_that_this_system_cannot_load_gives_way_to_the_cache(import_ops, tmp_path):
    refusal = import_ops(LACKS_A_SYMBOL).stderr
    assert "the package's ops do not load" in refusal and "so they must be built" in refusal
    libraries = Libraries(target.describe(tf), packaged=tmp_path / "tfra_compat/native")
    entry = cache.writable(libraries._entry_name)
    cache.publish(native.LIBRARY, entry)
    result = import_ops(LACKS_A_SYMBOL)
    assert result.stdout == f"{entry / '_ops.so'}\n", result.stderr
