"""A storage follows a change of its CUDA or hiredis, and goes on working where there is neither."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tfra_compat.building import libraries, stamp

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["_gpu.so", "_redis.so"])
def storage(request):
    return request.param


@pytest.fixture
def install(package, storage):
    return package.install_nvcc if storage == "_gpu.so" else package.install_hiredis


def test_the_packages_own_build_follows_an_upgrade_in_place_and_back(package, storage, install):
    tensorflow = package.tensorflow(15)
    for version in (12, 13, 12):
        install(version)
        package.build_in_place(tensorflow, storage)
        assert package.answer(package.packaged / storage) == version
        assert f" {version}." in stamp.built_with(package.packaged / storage)


def test_the_doctor_builds_with_the_tools_that_are_named_once(package, storage, install, capsys):
    tensorflow = package.tensorflow(15)
    install(13)
    package.build_in_place(tensorflow, storage)
    found = package.libraries(tensorflow)
    assert found.add_storages(found.provide()).parent == package.packaged
    for version in (12, 11):
        install(version)
        for _ in range(2):
            found.add_storages(found.provide())
        assert package.answer(found.provide().with_name(storage)) == version
        assert capsys.readouterr().err.count("Building") == 1


def test_another_hiredis_prefix_is_followed(package):
    package.install_hiredis()
    package.build_in_place(package.tensorflow(15), "_redis.so")
    package.prefix = package.folder / "another"
    package.install_hiredis()
    found = package.libraries(package.tensorflow(15))
    library = found.add_storages(found.provide()).with_name("_redis.so")
    assert stamp.built_with(library).endswith(f" from {package.prefix}")


@pytest.fixture
def built_with_cuda_12(package):
    package.install_nvcc(12)
    package.build_in_place(package.tensorflow(15), "_gpu.so")
    package.install_nvcc(13)
    return package


def test_the_build_on_first_use_follows_nvcc_and_a_later_import_runs_none(built_with_cuda_12):
    package, log = built_with_cuda_12, built_with_cuda_12.nvcc.with_suffix(".log")
    built = package.libraries(package.tensorflow(22)).provide()
    assert package.answer(built.with_name("_gpu.so")) == 13
    log.unlink()
    assert package.libraries(package.tensorflow(22)).provide() == built
    assert package.libraries(package.tensorflow(15)).provide().parent == package.packaged
    assert not log.exists()


def test_only_a_named_nvcc_with_a_compiler_undoes_a_choice(built_with_cuda_12, monkeypatch):
    package = built_with_cuda_12
    library = package.packaged / "_gpu.so"
    assert libraries.other_tools(library) == "CUDA 13.0.1"
    monkeypatch.setenv("PATH", str(package.nvcc.parent), os.pathsep)
    for name, value in (("NVCC", ""), ("NVCC", "none"), ("CXX", "absent")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            found = package.libraries(package.tensorflow(15))
            assert found.add_storages(found.provide()).parent == package.packaged


@pytest.mark.parametrize("nvcc", ["none", shutil.which("false")])
def test_a_storage_that_cannot_be_built_again_is_not_lost(built_with_cuda_12, monkeypatch, nvcc):
    package = built_with_cuda_12
    monkeypatch.setenv("NVCC", nvcc)
    package.install_hiredis()
    found = package.libraries(package.tensorflow(15))
    found.add_storages(found.provide())
    answers = [package.answer(found.provide().with_name(name)) for name in stamp.STORAGES]
    assert answers == [7, 12]


def test_make_follows_nvcc_and_shares_its_object_with_the_builder(package, tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, package.root)
    for path in [
        path for top in ("gpu", "kernels", "tests") for path in (ROOT / top).rglob("*.mk")
    ]:
        package.write(path.relative_to(ROOT), path.read_text())
    (tmp_path / "nvcc").symlink_to(package.nvcc)

    def make(*flags, nvcc=tmp_path / "nvcc"):
        command = ["make", *flags, f"NVCC={nvcc}", "build/gpu/backend_cuda.o"]
        variables = {**os.environ, "MAKEFLAGS": ""}
        return subprocess.run(command, cwd=package.root, env=variables).returncode

    package.install_nvcc(12)
    package.build_in_place(package.tensorflow(15), "_gpu.so")
    assert make("-q") == make("-q", nvcc="none") == 0
    for version in (13, 12):
        package.install_nvcc(version)
        assert [make(flag) for flag in ("-q", "-s", "-q")] == [1, 0, 0]
