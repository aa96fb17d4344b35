"""Each library says inside itself what it was built for.

That is read from the file's bytes. Loading ops that were built for another TensorFlow can crash.
"""

from __future__ import annotations

import dataclasses
import json
import platform
import re
import sys
from pathlib import Path

from tfra_compat.building.sources import Sources
from tfra_compat.building.target import Target

OPS, REDIS, GPU = "_ops.so", "_redis.so", "_gpu.so"
STORAGES = (REDIS, GPU)

_MARK = "tfra_compat stamp 1: "


@dataclasses.dataclass(frozen=True)
class Stamp:
    """The storages include no header of TensorFlow's, so they have no `version` or `build`.

    `built_with` is a storage's CUDA or hiredis. Like `has_tls`, it has no say in whether a library
    fits: a machine that only runs one has neither, and an import does not look for them.
    """

    platform: str
    sources: str
    cxx_abi: str
    version: str = ""
    build: str = ""
    has_tls: bool = dataclasses.field(default=False, compare=False)
    built_with: str = dataclasses.field(default="", compare=False)

    @classmethod
    def wanted(cls, library: str, target: Target, sources: Sources) -> Stamp:
        abi = " ".join(flag for flag in target.compile_flags if flag.startswith("-D_GLIBCXX"))
        version, build = (target.version, target.build) if library == OPS else ("", "")
        return cls(f"{sys.platform} {platform.machine()}", sources.digest, abi, version, build)

    @classmethod
    def read(cls, library: Path) -> Stamp | None:
        try:
            found = re.search(_MARK.encode() + rb"(\[[^\0]*\])\0", library.read_bytes())
            return cls(*json.loads(found[1])) if found else None
        except (OSError, TypeError, ValueError):
            return None

    def as_source(self) -> str:
        text = json.dumps(_MARK + json.dumps(dataclasses.astuple(self)))
        return f"__attribute__((used)) static const char kStamp[] = {text};\n"


def has_tls(library: Path) -> bool:
    found = Stamp.read(library)
    return found is not None and found.has_tls


def built_with(library: Path) -> str:
    found = Stamp.read(library)
    return found.built_with if found else ""
