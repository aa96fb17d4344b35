"""How much memory this process may still take, and sizes as people read them."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

# For cgroup v2 and v1: how /proc names it, where it is, its limit, and its use apart from caches.
_CGROUPS = (
    (r"^0::/(.*)", "/sys/fs/cgroup", "memory.max", "anon"),
    (r"^\d+:memory:/(.*)", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def free_memory() -> int:
    """The least that is left of the host's, of a container's limit, and of `ulimit -v`."""
    return max(0, min(_allowances()))


def _allowances() -> Iterator[int]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        yield 1024 * _figure(Path("/proc/meminfo"), "MemAvailable:")
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield limit - 1024 * _figure(Path("/proc/self/status"), "VmSize:")
        listed = Path("/proc/self/cgroup").read_text(encoding="utf-8")
        for pattern, root, limit_file, used in _CGROUPS:
            for own in map(Path, re.findall(pattern, listed, re.MULTILINE)):
                for folder in (Path(root, each) for each in (own, *own.parents)):
                    # A group without a limit has no such file, or the word "max" in it.
                    with contextlib.suppress(OSError, ValueError):
                        limit = int((folder / limit_file).read_bytes())
                        yield limit - _figure(folder / "memory.stat", used)


def _figure(path: Path, name: str) -> int:
    words = path.read_bytes().split()
    return int(words[words.index(name.encode()) + 1])


def shown(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
