"""Compiles and links, in parallel, and only what changed.

Commands run in the root of the sources and name files from there, so that they are the same in
every copy of the sources and a compiler cache can answer them.
"""

from __future__ import annotations

import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tfra_compat.building import toolchain
from tfra_compat.building.errors import BuildError
from tfra_compat.building.sources import GPU_EXPORTS, NVCC_OPTIONS, Sources
from tfra_compat.building.stamp import GPU, OPS, REDIS, Stamp
from tfra_compat.building.target import Target, digest

NAMED_BY = {REDIS: "HIREDIS_PREFIX", GPU: "NVCC"}

_MOST_JOBS = 8
_MOST_LINES_SHOWN = 40


def buildable(names: Sequence[str]) -> list[str]:
    """Those of these storages that this machine has the tools for."""
    finders = {REDIS: toolchain.redis_flags, GPU: toolchain.nvcc}
    try:
        toolchain.compiler()
    except BuildError:
        return []
    return [name for name in names if finders[name]()]


def asked_for(storage: str) -> str | None:
    """The `built_with` of a new build, if the user has named its tools and they are here.

    Tools that are merely on the PATH must not undo an earlier choice, such as a CUDA that is old
    enough for the driver.
    """
    if not os.environ.get(NAMED_BY[storage]) or not buildable([storage]):
        return None
    if storage == GPU:
        return _cuda(toolchain.nvcc_version(toolchain.nvcc() or "nvcc"))
    flags = toolchain.redis_flags()
    return flags.found[0] if flags else None


def _cuda(version: str) -> str:
    return f"CUDA {version}"


def build(names: Sequence[str], target: Target, sources: Sources, into: Path) -> dict[str, str]:
    """Puts these libraries in a folder. Returns why any storage failed: the ops work without it."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(min(cpus or 1, _MOST_JOBS))
    failures = {}
    try:
        work = _Build(target, sources, pool)
        # The longest jobs start first.
        starts = {GPU: work.start_gpu, OPS: work.start_ops, REDIS: work.start_redis}
        started = {name: start() for name, start in starts.items() if name in names}
        for name in sorted(started, key=lambda name: name != OPS):
            try:
                work.link(name, started[name], into)
            except BuildError as error:
                if name == OPS:
                    raise
                failures[name] = str(error)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


class _Recipe(NamedTuple):
    objects: list[Future[Path]]
    linker: list[str]
    link_flags: list[str]
    built_with: str = ""
    has_tls: bool = False


class _Build:
    def __init__(self, target: Target, sources: Sources, pool: ThreadPoolExecutor) -> None:
        self._target = target
        self._sources = sources
        self._pool = pool
        self._compiler = toolchain.compiler()
        shared = [flag for flag in target.compile_flags if not flag.startswith("-I")]
        self._command = [*self._compiler, *sources.flags, "-I.", *shared]
        self._folder = Path("build/ops", digest(self._command))
        self._jobs: dict[Path, Future[Path]] = {}

    def start_ops(self) -> _Recipe:
        # An upgrade leaves TensorFlow's flags as they were, and neither `_is_current` nor a
        # compiler cache need look at its headers. So the command names the build.
        flags = [f"-DTFRA_COMPAT_TARGET={digest(self._target.version, self._target.build)}"]
        for flag in self._target.compile_flags:
            flags += ["-isystem", flag[2:]] if flag.startswith("-I") else []
        objects = self._compile("OPS", flags) + self._compile("TABLE") + self._compile("CHECKPOINT")
        # As on Linux, the process that loads the ops has the rest of TensorFlow's symbols.
        late = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        return _Recipe(objects, self._compiler, [*self._target.link_flags, *late, "-ldl"])

    def start_redis(self) -> _Recipe:
        flags = toolchain.redis_flags() or toolchain.Flags([], [], ("no hiredis",))
        mark = self._mark("hiredis", digest(flags.found))
        objects = self._compile("REDIS", flags.compiling, mark) + self._compile("TABLE")
        linking = [*flags.linking, "-ldl"]
        return _Recipe(objects, self._compiler, linking, flags.found[0], flags.has_tls)

    def start_gpu(self) -> _Recipe:
        nvcc = [toolchain.nvcc() or "nvcc"]
        version = toolchain.nvcc_version(nvcc[0])
        # gpu/gpu.mk makes the same objects, and the same mark.
        mark = self._mark("nvcc", version)
        command = [*nvcc, "--options-file", NVCC_OPTIONS]
        objects = [
            self._start(command, file, Path("build", file).with_suffix(".o"), NVCC_OPTIONS, mark)
            for file in self._sources.files("GPU_DEVICE")
        ]
        objects += self._compile("GPU")
        # Its own CUDA runtime is linked in and hidden, so TensorFlow's may be another version.
        hiding = ["-Xlinker", f"--version-script={GPU_EXPORTS}"]
        return _Recipe(objects, nvcc, ["--no-device-link", *hiding], _cuda(version))

    def link(self, name: str, recipe: _Recipe, into: Path) -> None:
        wanted = Stamp.wanted(name, self._target, self._sources)
        stamp = dataclasses.replace(wanted, has_tls=recipe.has_tls, built_with=recipe.built_with)
        jobs = [*recipe.objects, self._compile_text(f"stamp{Path(name).stem}", stamp.as_source())]
        objects, linked = [str(job.result()) for job in jobs], self._folder / name
        self._run([*recipe.linker, "-shared", *objects, *recipe.link_flags, "-o", str(linked)])
        into.mkdir(parents=True, exist_ok=True)
        # A running process keeps the old file.
        shutil.copy(self._sources.root / linked, into / f"partial{name}")
        os.replace(into / f"partial{name}", into / name)

    def _mark(self, tool: str, version: str) -> str:
        """A file that is as old as the last change of this tool, which a compiler does not list."""
        mark = f"build/tools/{tool}/{version}"
        path = self._sources.root / mark
        if not path.exists():
            shutil.rmtree(path.parent, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return mark

    def _compile(self, group: str, flags: Sequence[str] = (), *also: str) -> list[Future[Path]]:
        """The files of a pattern are compiled as one, because most of the time goes to headers."""
        texts = [
            "".join(f'#include "{file}"\n' for file in unit) for unit in self._sources.units(group)
        ]
        return [
            self._compile_text(f"{group.lower()}_{number}", text, flags, *also)
            for number, text in enumerate(texts)
        ]

    def _compile_text(
        self, name: str, text: str, flags: Sequence[str] = (), *also: str
    ) -> Future[Path]:
        source = f"build/ops/{name}.cc"
        path = self._sources.root / source
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        output = self._folder / (digest(flags) if flags else "") / f"{name}.o"
        return self._start([*self._command, *flags], source, output, *also)

    def _start(self, command: list[str], source: str, output: Path, *also: str) -> Future[Path]:
        def compile_if_needed() -> Path:
            path = self._sources.root / output
            if not self._is_current(path, also):
                path.parent.mkdir(parents=True, exist_ok=True)
                # A compiler that is killed must not leave an object that looks finished.
                partial = output.with_suffix(".partial.o")
                rule = ["-MMD", "-MT", str(output), "-MF", str(output.with_suffix(".d"))]
                path.unlink(missing_ok=True)
                self._run([*command, *rule, "-c", source, "-o", str(partial)])
                (self._sources.root / partial).replace(path)
            return output

        if output not in self._jobs:
            self._jobs[output] = self._pool.submit(compile_if_needed)
        return self._jobs[output]

    def _is_current(self, path: Path, also_read: Sequence[str]) -> bool:
        """Whether it is newer than all that the compiler read to make it."""
        try:
            rule = path.with_suffix(".d").read_text().replace("\\\n", " ")
            read = [*rule.partition(":")[2].split(), *also_read]
            newest = max((self._sources.root / name).stat().st_mtime_ns for name in read)
            return newest < path.stat().st_mtime_ns
        except (OSError, ValueError):
            return False

    def _run(self, command: list[str]) -> None:
        try:
            result = subprocess.run(
                command,
                cwd=self._sources.root,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(f"{command[0]} does not start: {error}") from None
        if result.returncode:
            lines = (result.stdout + result.stderr).splitlines()
            first = next((at for at, line in enumerate(lines) if "error" in line), 0)
            shown = "\n".join(lines[max(first - 5, 0) :][:_MOST_LINES_SHOWN])
            raise BuildError(f"{command[0]} failed with status {result.returncode}:\n{shown}")
