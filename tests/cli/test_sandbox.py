"""The sandbox of `tfra-compat plan`, around a program that does its worst to its own folder."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tfra_compat.planning import sandbox

NOBODY = 65534
PROGRAM = """
import mmap, os, shutil, socket, subprocess, sys

shared, port, elsewhere = sys.argv[1:]
assert open("a,b:c/model/checkpoint").read() == "trained"
with open("a,b:c/model/data", "r+b") as file:
    mmap.mmap(file.fileno(), 0)[:] = b"lost"
os.chmod("a,b:c/model/data", 0o600)
os.replace("a,b:c/model/data", "link/checkpoint")
assert open("a,b:c/model/checkpoint").read() == "lost"
shutil.rmtree("a,b:c/model")
subprocess.run(f"echo new > new; rm {elsewhere}/data", shell=True, check=True)
assert sorted(os.listdir()) == ["a,b:c", "link", "new", "socket"]
for family, address in [(socket.AF_INET, ("127.0.0.1", int(port))), (socket.AF_UNIX, "socket")]:
    assert socket.socket(family).connect_ex(address)
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
open(f"{shared}/result", "w").write("done")
"""


def contents(*folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*"))
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in paths
    }


def python_of(user):
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        if subprocess.run(["test", "-x", python], user=user).returncode == 0:
            return python
    pytest.skip("another user can run no Python here")


@pytest.mark.parametrize("user", [None, NOBODY], ids=["this user", "unprivileged"])
def test_nothing_changes_outside(user, namespaces):
    if user and os.getuid():
        pytest.skip("only root can become another user")
    python = python_of(user)
    # Not under pytest's folder, which no other user may enter.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as top,
        tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere,
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX) as local_server,
    ):
        # It stays root's, like the folder that holds the homes of a team.
        os.chmod(top, 0o755)
        project, scratch = Path(top, "project"), Path(top, "scratch")
        (model := project / "a,b:c/model").mkdir(parents=True)
        (shared := scratch / "shared").mkdir(parents=True)
        (model / "checkpoint").write_text("trained")
        for folder in (model, Path(elsewhere)):
            (folder / "data").write_text("rows")
        (project / "link").symlink_to(model)
        local_server.bind(str(project / "socket"))
        local_server.listen()
        for path in [*Path(top).rglob("*"), elsewhere, f"{elsewhere}/data"] if user else ():
            os.lchown(path, user, user)
        before = contents(project, elsewhere)

        program = [python, "-c", PROGRAM, str(shared), str(server.getsockname()[1]), elsewhere]
        _, *command = sandbox.around(program, str(scratch), str(shared), False, [])
        command[command.index(sandbox.__file__)] = shutil.copy(sandbox.__file__, top)
        result = subprocess.run(
            [python, *command], cwd=project, user=user, group=user, capture_output=True, text=True
        )
        assert {each.name: each.read_text() for each in shared.iterdir()} == {"result": "done"}, (
            result.stderr
        )
        assert contents(project, elsewhere) == before
        assert top not in Path("/proc/self/mounts").read_text()
