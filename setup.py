"""Puts the native libraries and their sources in the package. The rest is in pyproject.toml."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

from tfra_compat.building import builder, releases, toolchain, user_environment
from tfra_compat.building.errors import BuildError
from tfra_compat.building.sources import CARRIED, Sources
from tfra_compat.building.stamp import OPS, REDIS, STORAGES

ROOT = Path.cwd()
OPS_MODULE = "tfra_compat.native._ops"
REDIS_FOR_TESTS = ROOT / ".venv-redis"  # `make test` puts hiredis there.


def packages_under(folder: str, name: str) -> list[str]:
    return [name, *(f"{name}.{child}" for child in find_packages(folder))]


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # TensorFlow loads the library, not Python, so it needs no interpreter tag.
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        folder = Path(self.get_ext_fullpath(OPS_MODULE)).parent
        # Not for a wheel, which would then load hiredis from this checkout.
        if self.inplace and (REDIS_FOR_TESTS / ".has-redis").exists():
            os.environ.setdefault("HIREDIS_PREFIX", str(REDIS_FOR_TESTS))
        try:
            toolchain.compiler()
            target = user_environment.tensorflow()
        except BuildError as error:
            if "build_ext" in self.distribution.commands:
                raise CompileError(str(error)) from None
            return self.warn(f"the ops will be built on first use, because {error}")
        if sentence := releases.refusal(target.version):
            raise CompileError(sentence)
        storages = builder.buildable(STORAGES)
        try:
            failures = builder.build([OPS, *storages], target, Sources(ROOT), folder)
        except BuildError as error:
            raise CompileError(str(error)) from None
        # An old one would not fit the new ops.
        for name in {*STORAGES} - {*storages} | {*failures}:
            (folder / name).unlink(missing_ok=True)
        for name, cause in failures.items():
            if name == REDIS and "build_ext" in self.distribution.commands:
                raise CompileError(cause)
            self.warn(f"there will be no {name}, because {cause}")


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            Sources(ROOT).copy(Path(self.build_lib, "tfra_compat", CARRIED))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]

    def run(self) -> None:
        # What an earlier build left there would go into the wheel.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()


setup(
    packages=[
        *packages_under("tfra_compat", "tfra_compat"),
        *packages_under("patches", "tfra_compat.patches"),
    ],
    package_dir={"tfra_compat": "tfra_compat", "tfra_compat.patches": "patches"},
    package_data={"tfra_compat.tf1.names": ["*.txt.gz"]},
    ext_modules=[Extension(OPS_MODULE, sources=[], optional=True)],
    cmdclass={
        "bdist_wheel": WheelForAnyPython,
        "build_ext": BuildLibraries,
        "build_py": BuildWithSources,
    },
)
