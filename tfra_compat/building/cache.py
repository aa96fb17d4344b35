"""The per-user folder of built libraries: where it is, whether to trust it, and how to share it.

Readers take no lock and write nothing. A file appears whole or not at all, so the lock only saves
work, and a file system without locks is still safe.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfra_compat.building.errors import BuildError, announce

VARIABLE = "TFRA_COMPAT_CACHE"

_SCRATCH = "tfra_compat-build-"


def roots() -> list[Path]:
    """The places for the cache, best first."""
    if named := os.environ.get(VARIABLE):
        return [Path(os.path.abspath(os.path.expanduser(named)))]
    found = []
    home, standard = os.path.expanduser("~"), os.environ.get("XDG_CACHE_HOME", "")
    if os.path.isabs(standard):
        found.append(Path(standard, "tfra_compat"))
    elif os.path.isabs(home) and os.path.isdir(home):
        caches = "Library/Caches" if sys.platform == "darwin" else ".cache"
        found.append(Path(home, caches, "tfra_compat"))
    with contextlib.suppress(OSError):
        found.append(Path(tempfile.gettempdir(), f"tfra_compat-{os.geteuid()}"))
    return found


def readable(name: str) -> list[Path]:
    """The entries of this name that are safe to load code from."""
    entries = []
    for root in roots():
        with contextlib.suppress(OSError):
            _check_entry(root / name)
            entries.append(root / name)
    return entries


def writable(name: str) -> Path:
    """Makes the entry in the first place that will do."""
    refusals = []
    for root in roots():
        entry = root / name
        try:
            root.mkdir(0o755, parents=True, exist_ok=True)
            _check_ownership(root)
            entry.mkdir(0o755, exist_ok=True)
            _check_entry(entry)
            tempfile.TemporaryFile(dir=entry).close()
            if os.statvfs(entry).f_flag & getattr(os, "ST_NOEXEC", 0):
                raise PermissionError("it is mounted noexec")
        except OSError as error:
            refusals.append(f"{root} cannot be the cache: {error.strerror or error}.")
            continue
        for refusal in refusals:
            announce(refusal)
        return entry
    remedy = f"Set {VARIABLE} to a new folder, or to one that only you can write."
    raise BuildError(" ".join([*refusals, remedy]))


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """The system lets go of the lock when its holder dies, however it dies."""
    lock = os.open(entry / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not _try_lock(lock):
            announce(f"waiting for another process, which is building the ops in {entry}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def publish(library: Path, entry: Path) -> None:
    # Never in place: other processes may be reading the old file, or running it.
    descriptor, partial = tempfile.mkstemp(dir=entry, prefix=".partial-")
    try:
        with open(descriptor, "wb") as file:
            file.write(library.read_bytes())
            file.flush()
            os.fchmod(descriptor, 0o755)
            os.fsync(descriptor)
        os.replace(partial, entry / library.name)
    finally:
        Path(partial).unlink(missing_ok=True)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A local folder to compile in. Those that killed builders left are removed first."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError), open(folder / "in-use", "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.geteuid():
                shutil.rmtree(folder, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH))
    try:
        with open(folder / "starting", "wb") as lock:
            _try_lock(lock.fileno())
            (folder / "starting").rename(folder / "in-use")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _try_lock(descriptor: int) -> bool:
    """False if another process has it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # This file system has no locks.
    return True


def _check_entry(entry: Path) -> None:
    for path in (entry.parent, entry, *entry.glob("*.so")):
        _check_ownership(path)


def _check_ownership(path: Path) -> None:
    """Whoever can write here could run code as this user. Root can anyway, and builds images."""
    status = path.stat()
    if not {status.st_uid, path.lstat().st_uid} <= {0, os.geteuid()}:
        raise PermissionError(f"another user owns {path}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write {path}")
