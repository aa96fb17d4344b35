"""A package with tiny sources, which the real compiler builds in a moment."""

import ctypes
import dataclasses
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tfra_compat.building import builder, toolchain
from tfra_compat.building.libraries import Libraries
from tfra_compat.building.sources import Sources
from tfra_compat.building.target import Target

ROOT = Path(__file__).parents[2]

FILES = {
    "kernels/ops/answer.cc": """
        #include "kernels/table/part.h"
        #include "version.h"
        extern "C" int Answer() { return kVersion + Part(); }
    """,
    "kernels/table/part.h": "int Part();",
    "kernels/table/rules.cc": "int Part() { return 1; }",
    "kernels/redis/library.cc": """
        #include <hiredis/hiredis.h>
        extern "C" int Answer() { return Hiredis(); }
    """,
    "gpu/backend_cuda.cu": 'extern "C" int Answer() { return RELEASE; }',
    "gpu/nvcc_options.txt": "",
    "gpu/exports.map": "{ global: Answer; };",
}

# It logs, waits while there is a gate, and sees only the hiredis and OpenSSL that a test installs.
COMPILER = """#!/bin/sh
echo "$*" >> "$0.log"
case "$*" in
  *-lhiredis* | *-lssl*) exit 1 ;;
  *openssl/ssl.h*) [ -e "$HIREDIS_PREFIX/include/openssl" ] || exit 1 ;;
  *ops_0.cc*) while [ -e "$0.gate" ]; do sleep 0.02; done ;;
esac
exec {} "$@"
"""

# It logs, and has the C++ compiler do its work.
NVCC = """#!/bin/sh
echo "$*" >> "$0.log"
case "$1" in
  --version) echo "Cuda compilation tools, release {release}.0, V{release}.0.1" ;;
  --options-file) shift 2; exec {compiler} -fPIC -DRELEASE={release} -x c++ "$@" ;;
  *) for each; do shift; [ "$each" = --no-device-link ] || set -- "$@" "$each"; done
     exec {compiler} "$@" ;;
esac
"""

WORKER = """
import ctypes, json, sys
from pathlib import Path
from tfra_compat.building.libraries import Libraries, Sources, Target
target, root, packaged = sys.argv[1:]
library = Libraries(Target(**json.loads(target)), Sources(Path(root)), Path(packaged)).provide()
print(ctypes.CDLL(library).Answer())
"""


class Package:
    """`answer` is TensorFlow's minor version, as its header had it, plus one."""

    def __init__(self, folder):
        self.folder = folder
        self.root, self.packaged, self.cache = (
            folder / name for name in ("src", "native", "cache")
        )
        self.compiler = folder / "c++"
        self.gate = folder / "c++.gate"
        self.prefix = folder / "hi, redis"
        self.nvcc = folder / "cuda/nvcc"
        self.workers = []
        self._real_compiler = toolchain.compiler()
        self.compiler.write_text(COMPILER.format(shlex.join(self._real_compiler)))
        self.compiler.chmod(0o755)
        self.write("kernels/sources.bzl", (ROOT / "kernels/sources.bzl").read_text())
        for name, text in FILES.items():
            self.write(name, text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text + "\n")

    def tensorflow(self, minor, build="cuda", place="site packages"):
        """Installs one. Like a wheel's, its header may be older than anything built before."""
        header = self.folder / place / "version.h"
        header.parent.mkdir(exist_ok=True)
        header.write_text(f"const int kVersion = {minor};\n")
        os.utime(header, (0, 0))
        return Target(f"2.{minor}.0", build, [f"-I{header.parent}"], [])

    def install_hiredis(self, major=7):
        """The library's `answer` is the version of the header that it was compiled with."""
        header = f"#define HIREDIS_MAJOR {major}\nint Same(int);\n#define Hiredis() Same({major})\n"
        self._install("hiredis/hiredis.h", header, hiredis="int Same(int n) { return n; }")
        os.environ["HIREDIS_PREFIX"] = str(self.prefix)

    def install_nvcc(self, release):
        """Over any other. The library's `answer` is the release that compiled it."""
        self.nvcc.parent.mkdir(exist_ok=True)
        self.nvcc.write_text(NVCC.format(release=release, compiler=shlex.join(self._real_compiler)))
        self.nvcc.chmod(0o755)
        os.environ["NVCC"] = str(self.nvcc)

    def install_openssl(self):
        self._install("openssl/ssl.h", "", ssl="", crypto="")

    def _install(self, header, declarations, **libraries):
        (self.prefix / "include" / header).parent.mkdir(parents=True, exist_ok=True)
        (self.prefix / "include" / header).write_text(declarations)
        (self.prefix / "lib").mkdir(exist_ok=True)
        for name, source in libraries.items():
            path = self.prefix / f"lib/lib{name}.{'dylib' if sys.platform == 'darwin' else 'so'}"
            command = [*self._real_compiler, "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)

    def build_in_place(self, target, *storages):
        assert (
            builder.build(["_ops.so", *storages], target, Sources(self.root), self.packaged) == {}
        )

    def libraries(self, target):
        return Libraries(target, Sources(self.root), self.packaged)

    def answer(self, library):
        # From a copy, because the loader answers for a path that it has seen.
        copy = self.folder / f"loaded-{time.monotonic_ns()}.so"
        copy.write_bytes(library.read_bytes())
        return ctypes.CDLL(str(copy)).Answer()

    def compilations(self, unit="ops_0.cc"):
        log = self.folder / "c++.log"
        return log.read_text().count(unit) if log.exists() else 0

    def start_worker(self, target, prelude=""):
        arguments = [json.dumps(dataclasses.asdict(target)), self.root, self.packaged]
        worker = subprocess.Popen(
            [sys.executable, "-c", prelude + WORKER, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.workers.append(worker)
        return worker

    def wait_for_compilations(self, count):
        deadline = time.monotonic() + 120
        while self.compilations() < count:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "a user's $files é"
    (folder / "tmp").mkdir(parents=True)
    made = Package(folder)
    variables = {"CXX": made.compiler, "TFRA_COMPAT_CACHE": made.cache, "TMPDIR": folder / "tmp"}
    for name, value in {
        **variables,
        "NVCC": "none",
        "HIREDIS_PREFIX": "",
        "CONDA_PREFIX": "",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("tempfile.tempdir", None)
    yield made
    made.gate.unlink(missing_ok=True)
    for worker in made.workers:
        worker.kill()
        worker.wait()
