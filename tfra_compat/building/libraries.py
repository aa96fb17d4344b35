"""Finds the libraries that fit a TensorFlow, and builds them into the cache if there are none.

The ops open a storage from their own folder (kernels/table/open_storage.cc). So a process takes
all its libraries from one folder: the cache's entry if there is one, or else the package's.
"""

from __future__ import annotations

import dataclasses
import platform
import subprocess
import sys
from pathlib import Path

from tfra_compat.building import builder, cache, releases, toolchain
from tfra_compat.building.errors import BuildError, announce
from tfra_compat.building.sources import Sources
from tfra_compat.building.stamp import OPS, REDIS, STORAGES, Stamp, built_with, has_tls
from tfra_compat.building.target import Target, digest

PACKAGED = Path(__file__).resolve().parents[1] / "native"

_BUILD_ELSEWHERE = (
    f"Or run `tfra-compat doctor` with {cache.VARIABLE} set on a machine that has one and the same "
    "system and packages, copy that folder here, and set the variable here too."
)
_TRY_LOADING = """
import ctypes, sys
try: ctypes.CDLL(sys.argv[1])
except OSError as error: sys.exit(str(error))
"""


class Libraries:
    """Each public method returns the path of an op library."""

    def __init__(
        self, target: Target, sources: Sources | None = None, packaged: Path = PACKAGED
    ) -> None:
        releases.require_supported(target.version)
        self._target = target
        self._sources = sources or Sources.of_package()
        self._packaged = packaged
        # Hosts with different C libraries may share a home folder. And an entry outranks the
        # package, so environments share one only if their packages came with the same libraries.
        shipped = [Stamp.read(packaged / name) for name in (OPS, *STORAGES)]
        key = digest(dataclasses.astuple(self._wanted(OPS)), platform.libc_ver(), shipped)
        self._entry_name = f"tensorflow-{target.version}-{key}"

    def provide(self) -> Path:
        for folder in (*cache.readable(self._entry_name), self._packaged):
            if self._fits(folder / OPS):
                return folder / OPS
        found = Stamp.read(self._packaged / OPS)
        if found and self._is_only_out_of_date(found):
            # Whoever edits the kernels would not want a whole build after each edit.
            announce(
                f"warning: {self._packaged / OPS} is older than its sources. Run "
                f"`python setup.py build_ext --inplace` in {self._sources.root}"
            )
            return self._packaged / OPS
        return self.build(self._explain(found))

    def build(self, reason: str) -> Path:
        """Compiles the ops, unless another process has by the time that this one may."""
        need = f"{reason}, so they must be built for TensorFlow {self._target.version}"
        try:
            toolchain.compiler()
        except BuildError as error:
            raise BuildError(f"{need}, but {error}\n{_BUILD_ELSEWHERE}") from None
        try:
            entry = cache.writable(self._entry_name)
            with cache.locked(entry):
                if not self._fits(entry / OPS):
                    self._fill(entry, reason)
        except (BuildError, OSError) as error:
            raise BuildError(f"{need}, but {error}") from None
        return entry / OPS

    def add_storages(self, ops: Path) -> Path:
        """Builds the storages that `ops`, which is known to load, lacks and could now have.

        Also those for which the user now names other tools than they were built with.
        """
        if not self._addable(ops.parent):
            return ops
        try:
            entry = cache.writable(self._entry_name)
            with cache.locked(entry):
                self._fill(entry, "this machine's tools for the storages have changed")
        except OSError as error:
            raise BuildError(str(error)) from None
        return entry / OPS

    def _fill(self, entry: Path, reason: str) -> None:
        # The entry will outrank the package, and the tools for its storages may not be here.
        for name in STORAGES:
            if not self._works(entry / name) and self._works(self._packaged / name):
                cache.publish(self._packaged / name, entry)
        names = self._addable(entry)
        # Last, because a reader that finds the ops takes the entry as finished.
        names += [] if self._fits(entry / OPS) else [OPS]
        if not names:
            return
        announce(
            f"{reason}. Building {', '.join(names)} for TensorFlow {self._target.version} in "
            f"{entry}. This happens once, and can take a few minutes."
        )
        with cache.scratch() as scratch:
            sources = self._sources.copy(scratch)
            if sources.digest != self._sources.digest:
                raise BuildError(
                    "the package has changed since this process started. Run it again."
                )
            failures = builder.build(names, self._target, sources, scratch)
            for name in names:
                if name in failures:
                    announce(f"warning: {name} was not built, because {failures[name]}")
                elif name != OPS or not self._fits(entry / OPS):
                    cache.publish(scratch / name, entry)

    def _addable(self, folder: Path) -> list[str]:
        lacking = [name for name in STORAGES if not self._works(folder / name)]
        names = builder.buildable(lacking)
        names += [name for name in STORAGES if name not in lacking and other_tools(folder / name)]
        if (
            REDIS not in lacking + names
            and not has_tls(folder / REDIS)
            and toolchain.can_build_tls()
        ):
            names.append(REDIS)
        return names

    def _wanted(self, name: str) -> Stamp:
        return Stamp.wanted(name, self._target, self._sources)

    def _fits(self, library: Path) -> bool:
        return Stamp.read(library) == self._wanted(library.name)

    def _works(self, storage: Path) -> bool:
        return self._fits(storage) and load_error(storage) is None

    def _is_only_out_of_date(self, found: Stamp) -> bool:
        with_these_sources = dataclasses.replace(found, sources=self._sources.digest)
        return self._sources.is_checkout and with_these_sources == self._wanted(OPS)

    def _explain(self, found: Stamp | None) -> str:
        wanted = self._wanted(OPS)
        if found is None:
            return "the package has no compiled ops"
        if found.platform != wanted.platform:
            return f"the package's ops are for {found.platform}"
        if found.version != wanted.version:
            return f"the package's ops are for TensorFlow {found.version}"
        if found.sources != wanted.sources:
            return "the package's ops are not from its sources"
        return f"the package's ops are for another build of TensorFlow {found.version}"


def other_tools(storage: Path) -> str | None:
    """What the user asks this library to be built with, unless it was."""
    asked = builder.asked_for(storage.name)
    return None if asked == built_with(storage) else asked


def load_error(storage: Path) -> str | None:
    """Tried in another process, because a library cannot be unloaded for a better one."""
    command = [sys.executable, "-I", "-S", "-c", _TRY_LOADING, str(storage)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return str(error)
    return (result.stderr.strip() or "it crashes") if result.returncode else None
