"""Builds the op library. Everything else about the package is in pyproject.toml."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# Without contraction, every CPU gets the same bits. Without errno, sqrt vectorises.
FLAGS = ["-O3", "-DNDEBUG", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-I."]
ASK_TENSORFLOW = (
    "import shlex, tensorflow as tf;"
    "print(shlex.join(tf.sysconfig.get_compile_flags()));"
    "print(shlex.join(tf.sysconfig.get_link_flags()))"
)


def kernel_files(pattern: str) -> list[str]:
    return sorted(
        str(path)
        for part in ("checkpoint", "ops", "table")
        for path in Path("kernels", part).glob(pattern)
    )


def packages_under(folder: str, name: str) -> list[str]:
    return [name, *(f"{name}.{child}" for child in find_packages(folder))]


class BuildOps(build_ext):
    """Compiles in parallel, and only what changed: one file of ops takes many seconds."""

    def get_ext_filename(self, fullname: str) -> str:
        # TensorFlow loads the library, not Python, so it needs no interpreter tag.
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        answer = subprocess.check_output([sys.executable, "-c", ASK_TENSORFLOW], text=True)
        compile_flags, link_flags = map(shlex.split, answer.splitlines()[-2:])
        compile_flags = [
            flag.replace("-I", "-isystem", flag.startswith("-I")) for flag in compile_flags
        ]
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        command = [*compiler, *FLAGS, *compile_flags]
        # Not build_temp, which `pip install -e` discards. Each command keeps its own objects.
        folder = Path("build", "ops", hashlib.sha256(repr(command).encode()).hexdigest()[:12])
        newest_header = max(map(os.path.getmtime, [*ext.depends, __file__]))

        def compile_one(source: str) -> str:
            target = (folder / source).with_suffix(".o")
            changed = max(newest_header, os.path.getmtime(source))
            if self.force or not target.exists() or target.stat().st_mtime < changed:
                target.parent.mkdir(parents=True, exist_ok=True)
                subprocess.check_call([*command, "-c", source, "-o", target])
            return str(target)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.check_call([*compiler, "-shared", *objects, *link_flags, "-o", library])


setup(
    packages=[
        *packages_under("tfra_compat", "tfra_compat"),
        *packages_under("patches", "tfra_compat.patches"),
    ],
    package_dir={"tfra_compat": "tfra_compat", "tfra_compat.patches": "patches"},
    ext_modules=[
        Extension("tfra_compat.native._ops", kernel_files("*.cc"), depends=kernel_files("*.h"))
    ],
    cmdclass={"build_ext": BuildOps},
)
