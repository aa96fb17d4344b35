"""What is compiled again, and what a library is taken to fit."""

import dataclasses
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tfra_compat.building import builder, target
from tfra_compat.building.errors import BuildError
from tfra_compat.building.sources import Sources
from tfra_compat.building.stamp import Stamp


def test_only_what_changed_is_compiled_again(package):
    tensorflow = package.tensorflow(15)
    package.build_in_place(tensorflow)
    package.write("kernels/table/rules.cc", "int Part() { return 100; }")
    package.build_in_place(tensorflow)
    assert (package.compilations("ops_0.cc"), package.compilations("table_0.cc")) == (1, 2)
    assert package.answer(package.packaged / "_ops.so") == 115
    package.write("kernels/table/part.h", "inline int Part() { return 200; }")
    (package.root / "kernels/table/rules.cc").unlink()
    package.build_in_place(tensorflow)
    assert package.answer(package.packaged / "_ops.so") == 215


def test_tensorflow_upgraded_in_place_is_compiled_against(package):
    for minor in (15, 22):
        package.build_in_place(package.tensorflow(minor))
        assert package.answer(package.packaged / "_ops.so") == minor + 1


def test_a_failure_shows_the_compilers_error_and_keeps_the_old_library(package):
    tensorflow = package.tensorflow(15)
    package.build_in_place(tensorflow)
    package.write("kernels/table/rules.cc", "int Part() { return nonsense; }")
    with pytest.raises(BuildError, match=r"rules\.cc.*error.*nonsense"):
        package.build_in_place(tensorflow)
    assert package.answer(package.packaged / "_ops.so") == 16


def test_a_storage_that_fails_does_not_stop_the_ops(package, monkeypatch):
    monkeypatch.setenv("NVCC", shutil.which("false"))
    names, sources = ["_gpu.so", "_ops.so"], Sources(package.root)
    assert (
        list(builder.build(names, package.tensorflow(15), sources, package.packaged)) == names[:1]
    )
    assert [path.name for path in package.packaged.iterdir()] == ["_ops.so"]


def test_any_text_survives_in_a_stamp(package):
    odd = dataclasses.replace(package.tensorflow(15), version='2.15.0+"é\\]')
    package.build_in_place(odd)
    assert Stamp.read(package.packaged / "_ops.so").version == odd.version


def described(folder, git="v1", compiler="Clang 17", cuda=True, abi=1, size=10):
    folder.mkdir()
    (folder / "libtensorflow_framework.so.2").write_bytes(bytes(size))
    sysconfig = SimpleNamespace(
        get_compile_flags=lambda: [f"-I{folder}/include", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"],
        get_link_flags=lambda: [f"-L{folder}", "-l:libtensorflow_framework.so.2"],
        get_lib=lambda: str(folder),
        get_build_info=lambda: {"is_cuda_build": cuda},
    )
    version = SimpleNamespace(VERSION="2.15.1", GIT_VERSION=git, COMPILER_VERSION=compiler)
    return target.describe(SimpleNamespace(sysconfig=sysconfig, version=version)).build


def test_builds_of_one_version_differ_and_their_paths_do_not(tmp_path):
    changes = [{}, {"git": "v2"}, {"compiler": "GCC"}, {"cuda": False}, {"abi": 0}, {"size": 11}]
    builds = [described(tmp_path / str(at), **change) for at, change in enumerate(changes)]
    assert len(set(builds)) == len(changes)
    assert described(tmp_path / "else where") == builds[0]


def test_the_package_carries_every_file_that_its_sources_include():
    sources = Sources.of_package()
    carried = set(sources.all_files())
    included = {
        name
        for file in carried
        for name in re.findall(
            r'#include "((?:kernels|gpu)/.*)"', (sources.root / file).read_text()
        )
    }
    assert included
    assert included <= carried
    assert not any("tests" in Path(file).parts for file in carried)
