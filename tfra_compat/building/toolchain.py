"""Finds the compilers, and the libraries that Redis storage needs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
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
    """`found` has the name, version and place of each library."""

    compiling: list[str]
    linking: list[str]
    found: tuple[str, ...] = ()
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


def nvcc_version(program: str) -> str:
    """Such as 13.0.88. gpu/gpu.mk reads it in the same way."""
    found = re.search(r", V([0-9.]+)", _output([program, "--version"]) or "")
    return found[1] if found else "unknown"


def redis_flags() -> Flags | None:
    """For hiredis, and for OpenSSL if that is there too."""
    if not (hiredis := _dependency("hiredis/hiredis.h", "hiredis")):
        return None
    if not (tls := _dependency("openssl/ssl.h", "ssl", "crypto")):
        return hiredis
    return Flags(
        [*hiredis.compiling, *tls.compiling, "-DTFRA_COMPAT_HAS_OPENSSL"],
        [*hiredis.linking, *tls.linking],
        hiredis.found + tls.found,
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
    places = [os.path.abspath(prefix) for prefix in prefixes if prefix]
    candidates = {place: _under(place, names) for place in places}
    candidates["the system"] = Flags([], [f"-l{name}" for name in names])
    with tempfile.TemporaryDirectory() as folder:
        for place, flags in candidates.items():
            reading = [*compiler(), *flags.compiling, "-include", header, "-x", "c++", os.devnull]
            linking = ["-shared", "-x", "none", *flags.linking, "-o", f"{folder}/probe"]
            if _output([*reading, *linking]) is not None:
                version = _version_in(_output([*reading, "-E", "-dM"]) or "")
                name = header.partition("/")[0]
                return dataclasses.replace(flags, found=(f"{name} {version} from {place}",))
    return None


def _version_in(macros: str) -> str:
    parts = dict(re.findall(r"#define (?:HIREDIS|OPENSSL_VERSION)_([A-Z]+) +(\d+)", macros))
    return ".".join(parts.get(part, "?") for part in ("MAJOR", "MINOR", "PATCH"))


def _output(command: list[str]) -> str | None:
    """None if it fails."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError:
        return None
    return None if result.returncode else result.stdout


def _under(prefix: str, names: tuple[str, ...]) -> Flags:
    suffix = "dylib" if sys.platform == "darwin" else "so"
    # By path and not with -L, which would also link the C++ runtime of a conda environment.
    libraries = [f"{prefix}/lib/lib{name}.{suffix}" for name in names]
    rpath = ["-Xlinker", "-rpath", "-Xlinker", f"{prefix}/lib"]
    return Flags(["-isystem", f"{prefix}/include"], [*libraries, *rpath])
