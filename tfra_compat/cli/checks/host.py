"""The checks that need no TensorFlow."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tfra_compat.building import toolchain
from tfra_compat.building.errors import BuildError
from tfra_compat.cli import redis_summary
from tfra_compat.cli.checks.finding import NOTE, OK, PROBLEM, Finding
from tfra_compat.cli.errors import CommandError
from tfra_compat.storage_location import StorageLocation

_VECTOR_FEATURES = ("sse4_2", "avx", "avx2", "fma", "avx512f", "asimd", "sve")


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def package_version() -> str:
    return version_of("tfra-compat") or "(not installed)"


def python() -> Finding:
    detail = (
        f"{platform.python_version()} at {sys.executable}, with tfra-compat {package_version()}"
    )
    return Finding("python", OK, detail)


def cpu() -> Finding:
    return judge_cpu(platform.machine(), _cpu_features())


def judge_cpu(machine: str, features: set[str]) -> Finding:
    shown = " ".join(name for name in _VECTOR_FEATURES if name in features)
    detail = f"{machine}, {shown}" if shown else machine
    if machine != "x86_64" or not features:
        return Finding("cpu", OK, detail)
    if "avx2" in features:
        return Finding("cpu", OK, f"{detail}. Tables use AVX2")
    remedy = "In a virtual machine, pass the host's CPU features through."
    if "avx" in features:
        return Finding("cpu", NOTE, f"{detail}. Without AVX2, tables are slower", remedy)
    return Finding("cpu", NOTE, f"{detail}. TensorFlow's own wheels crash without AVX", remedy)


def compiler() -> Finding:
    when = "One is needed only to build the ops for another TensorFlow, or to add a storage."
    try:
        command = toolchain.compiler()
        version = _output(*command, "--version").partition("\n")[0]
    except (BuildError, OSError, subprocess.CalledProcessError) as error:
        return Finding("compiler", NOTE, str(error), when)
    return Finding("compiler", OK, f"{shlex.join(command)}: {version}")


def redis_server(location: StorageLocation) -> Finding:
    try:
        redis_summary.ping(location)
    except CommandError as error:
        remedy = (
            "Check the URL's address, password and certificates." if version_of("redis") else ""
        )
        return Finding("redis-server", PROBLEM, str(error), remedy)
    return Finding("redis-server", OK, f"{location} answers")


def _cpu_features() -> set[str]:
    try:
        if sys.platform == "darwin":
            names = _output("sysctl", "-n", "machdep.cpu.features", "machdep.cpu.leaf7_features")
            return set(names.lower().replace("avx1.0", "avx").replace(".", "_").split())
        line = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
        return set(line[1].split()) if line else set()
    except (OSError, subprocess.CalledProcessError):
        return set()


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
