"""Runs a command that sees all the machine's files, and can change none of them.

The command gets a Linux mount namespace in which every file system lies under an overlay. Reads
fall through to the real files. Whatever is written, renamed or deleted, by any library or child
process, changes only a scratch folder. What cannot have an overlay is read-only. A network
namespace hides all servers, and a Unix socket cannot be reached through an overlay.

This guards against what a program does in the ordinary course, not against one that tries to get
out. It is run as a script with only the standard library, since a process with threads cannot
enter a user namespace.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import struct
import sys
from collections.abc import Sequence

# In the folder that the command really writes to. It says why the command was not started.
FAILURE_FILE = "no_sandbox"

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1
_SET_PARENT_DEATH_SIGNAL = 1
# They hold devices and the kernel's state, not files.
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
_SHARED_MEMORY = "/dev/shm"


def around(
    command: Sequence[str], scratch: str, shared: str, network: bool, paths: Sequence[str]
) -> list[str]:
    """The command line that runs `command` in the sandbox.

    Args:
      command: Its first word is a path.
      scratch: An empty folder for all that the command writes.
      shared: The one folder that it really writes to.
      network: Whether it may reach the network.
      paths: Places that it is likely to write to.
    """
    request = json.dumps([scratch, shared, network, list(paths)])
    return [sys.executable, "-I", "-S", __file__, request, *command]


def _call(function: str, *arguments: object) -> None:
    converted = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*converted):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", source, target, kind, ctypes.c_ulong(flags), options)


def _enter_namespaces(network: bool) -> bool:
    """Returns whether that took a user namespace, as it does for all but the machine's root."""
    wanted, user, group = _NEW_MOUNTS | (0 if network else _NEW_NETWORK), os.getuid(), os.getgid()
    try:
        _call("unshare", wanted)
    except PermissionError:
        _call("unshare", wanted | _NEW_USER)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
                file.write(text)
        return True
    return False


def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = [line.split(b" ")[4] for line in file]
    plain = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), e) for e in escaped)
    return set(map(os.fsdecode, plain))


def _is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


class _View:
    """The tree that becomes the command's root. Paths are those of the real tree."""

    def __init__(self, scratch: str, in_user_namespace: bool, paths: Sequence[str]) -> None:
        self.root, self._layers = f"{scratch}/root", f"{scratch}/layers"
        self._scratch, self._paths, self._mounts = scratch, paths, _mount_points()
        # With redirect_dir an old folder can be renamed. Only the machine's root may ask for it.
        self._option = "userxattr" if in_user_namespace else "redirect_dir=on"
        self._count = 0
        os.mkdir(self.root)
        os.mkdir(self._layers)
        try:
            self._try_an_overlay()
        except OSError:
            # Not every file system can hold the changes: a container's own cannot, nor can NFS.
            _mount("tmpfs", self._layers, "tmpfs")
            self._try_an_overlay()

    def _try_an_overlay(self) -> None:
        folder = f"{self._layers}/trial"
        os.mkdir(folder)
        self._overlay(folder, folder)

    def show(self, path: str) -> None:
        """Puts the real `path`, and all below it, in the view. Its place there exists."""
        target = self.root + path
        if path in _KERNEL_FOLDERS:
            return _mount(path, target, flags=_BIND | _RECURSIVE)
        below = {each for each in self._mounts if _is_below(each, path)}
        try:
            self._overlay(path, target)
        except OSError:
            # A user namespace gives no overlay to a folder that has mounts below it.
            return self._show_entries(path) if below else self._show_read_only(path)
        for each in below:
            is_topmost = not any(_is_below(each, other) for other in below)
            if is_topmost and os.path.exists(each):
                self.show(each)

    def _show_entries(self, folder: str) -> None:
        for name in os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
            path = os.path.join(folder, name)
            target = self.root + path
            if os.path.islink(path):
                os.symlink(os.readlink(path), target)
            elif os.path.isdir(path) and path != self._scratch:
                os.makedirs(target, exist_ok=True)
                self.show(path)
            elif os.path.isfile(path):
                open(target, "ab").close()
                self._show_read_only(path)

    def _show_read_only(self, path: str) -> None:
        target = self.root + path
        if os.path.isdir(path) or os.path.isfile(path):
            # A user namespace may not drop these flags, which statvfs and mount number alike.
            kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            _mount(path, target, flags=_BIND)
            _mount("", target, flags=_REMOUNT | _BIND | _READ_ONLY | kept)

    def _overlay(self, path: str, target: str) -> None:
        self._count += 1
        changes, work = (f"{self._layers}/{self._count}.{name}" for name in ("changes", "work"))
        os.mkdir(work)
        os.mkdir(changes)
        os.chmod(changes, os.stat(path).st_mode & 0o7777 | 0o700)
        # A change first copies the folders above it, and a user namespace cannot copy those of
        # other users. Folders that are there already need no copy.
        for each in self._paths:
            if _is_below(each, path):
                os.makedirs(os.path.join(changes, os.path.relpath(each, path)), exist_ok=True)
        with contextlib.ExitStack() as stack:
            options = [self._option]
            # By descriptor, because a comma or a colon in a path would be taken for a separator.
            for role, folder in (("lower", path), ("upper", changes), ("work", work)):
                descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                options.append(f"{role}dir=/proc/self/fd/{descriptor}")
            _mount("overlay", target, "overlay", options=",".join(options))


def _nearest_folder(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _enter(scratch: str, shared: str, network: bool, paths: Sequence[str]) -> None:
    if sys.platform != "linux":
        raise OSError("only Linux has namespaces")
    here = os.getcwd()
    in_user_namespace = _enter_namespaces(network)
    # Otherwise the mounts below would appear in the namespace that this one came from.
    _mount("", "/", flags=_RECURSIVE | _PRIVATE)
    view = _View(scratch, in_user_namespace, [_nearest_folder(each) for each in (here, *paths)])
    view.show("/")
    if os.path.isdir(_SHARED_MEMORY) and not os.path.islink(_SHARED_MEMORY):
        view.show(_SHARED_MEMORY)
    os.makedirs(view.root + shared, exist_ok=True)
    _mount(shared, view.root + shared, flags=_BIND)
    os.chroot(view.root)
    os.chdir(here)
    if not network:
        with socket.socket() as any_socket:
            loopback = struct.pack("16sH22x", b"lo", _INTERFACE_UP)
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, loopback)
    _call("prctl", _SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))


def _main(request: str, *command: str) -> None:
    scratch, shared, network, paths = json.loads(request)
    try:
        _enter(scratch, shared, network, paths)
    except OSError as error:
        with open(os.path.join(shared, FAILURE_FILE), "w", encoding="utf-8") as file:
            file.write(str(error))
        sys.exit(1)
    os.execv(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
