"""Finds the compilers, and the libraries that Redis storage needs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import shutil
import subprocess
import sys
import tempfile

from tfra_compat.building.errors import BuildError

GET_COMPILER = (
    "Install one for C++17 (`apt-get install g++`, `dnf install gcc-c++`, `conda install "
    "cxx-compiler` or `xcode-select --install`), or name yours with CXX."
)
GET_HIREDIS = (
    "Install hiredis (libhiredis-dev on Debian, libhiredis on conda-forge), or name its folder "
    "with HIREDIS_PREFIX."
)
GET_OPENSSL = "Install OpenSSL's headers (libssl-dev on Debian, openssl on conda-forge)."
GET_NVCC = "Install the CUDA toolkit, and put nvcc on the PATH or name it with NVCC."


@dataclasses.dataclass(frozen=True)
class Flags:
    compiling: list[str]
    linking: list[str]
    has_tls: bool = False


def compiler() -> list[str]:
    """The command, which works from any folder."""
    if not (named := os.environ.get("CXX", "").strip()):
        if found := _program("c++") or _program("g++") or _program("clang++"):
            return [found]
        raise BuildError(f"there is no C++ compiler. {GET_COMPILER}")
    # A path with spaces, or else a command with arguments.
    if found := _program(named):
        return [found]
    with contextlib.suppress(ValueError):
        program, *arguments = shlex.split(named)
        if found := _program(program):
            return [found, *arguments]
    raise BuildError(f"CXX is {named!r}, and there is no such C++ compiler. {GET_COMPILER}")


def nvcc() -> str | None:
    return _program(os.environ.get("NVCC") or "nvcc")


def redis_flags() -> Flags | None:
    """For hiredis, and for OpenSSL if that is there too."""
    if not (hiredis := _dependency("hiredis/hiredis.h", "hiredis")):
        return None
    if not (tls := _dependency("openssl/ssl.h", "ssl", "crypto")):
        return hiredis
    return Flags(
        [*hiredis.compiling, *tls.compiling, "-DTFRA_COMPAT_HAS_OPENSSL"],
        [*hiredis.linking, *tls.linking],
        has_tls=True,
    )


def can_build_tls() -> bool:
    try:
        flags = redis_flags()
    except BuildError:
        return False
    return flags is not None and flags.has_tls


def _program(name: str) -> str | None:
    found = shutil.which(name)
    return found and os.path.abspath(found)


def _dependency(header: str, *names: str) -> Flags | None:
    prefixes = [os.environ.get("HIREDIS_PREFIX"), os.environ.get("CONDA_PREFIX"), sys.prefix]
    if sys.platform == "darwin":
        prefixes.append("/opt/homebrew")
    candidates = [_under(os.path.abspath(prefix), names) for prefix in prefixes if prefix]
    with tempfile.TemporaryDirectory() as folder:
        for flags in [*candidates, Flags([], [f"-l{name}" for name in names])]:
            source = ["-include", header, "-x", "c++", os.devnull, "-x", "none"]
            probe = [*compiler(), "-shared", *flags.compiling, *source, *flags.linking]
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                subprocess.run([*probe, "-o", f"{folder}/probe"], capture_output=True, check=True)
                return flags
    return None


def _under(prefix: str, names: tuple[str, ...]) -> Flags:
    suffix = "dylib" if sys.platform == "darwin" else "so"
    # By path and not with -L, which would also link the C++ runtime of a conda environment.
    libraries = [f"{prefix}/lib/lib{name}.{suffix}" for name in names]
    rpath = ["-Xlinker", "-rpath", "-Xlinker", f"{prefix}/lib"]
    return Flags(["-isystem", f"{prefix}/include"], [*libraries, *rpath])
