"""`tfra-compat forget` is stopped at every file operation, and run again from each."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints.by_id import FORMS, LARGE, USERS, holders, rows_of_key, running, stored_rows
from checkpoints.jobs import files_in

import tfra_compat
from tfra_compat.checkpoints import model_folder
from tfra_compat.cli import main


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_kill_at_any_file_operation_loses_nothing_and_a_second_run_finishes(tmp_path):
    """What a stopped process has on the disk is what `kill -9` would leave."""
    folder, library = tmp_path / "model", tmp_path / "stop_at_files.so"
    with running(FORMS["hash"], {"incremental_saves": True}, parts=None) as model:
        key = tfra_compat.table(model.table).keys_of(USERS[0])
        model.start().train([*USERS, *map(str, range(2100))]).save(folder)
        model.train(USERS[:2]).save(folder)
        key = int(model.session.run(key))
    assert len(model_folder.base_files(str(folder))) == 1
    secrets = rows_of_key(folder, key, LARGE)
    others = {place: data for place, data in stored_rows(folder).items() if place[-1] != key}
    source = Path(__file__).parents[1] / "checkpoints/stop_at_files.c"
    compiler = ["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
    subprocess.run([*compiler, source, "-o", library, "-ldl"], check=True)
    arguments = ["--table=table", "--keys", f"--id={key}"]
    environment = {**os.environ, "LD_PRELOAD": str(library), "STOP_UNDER": f"{folder}/"}
    program = [sys.executable, "-m", "tfra_compat", "forget", str(folder), *arguments]
    child, states, last = os.posix_spawn(sys.executable, program, environment), [], None
    try:
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            if last != (last := files_in(folder)):
                states.append(shutil.copytree(folder, tmp_path / f"state_{len(states)}"))
            os.kill(child, signal.SIGCONT)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    assert status == 0 and len(states) > 20 and len(secrets) == 4
    for state in states:
        found = stored_rows(state)
        assert others.items() <= found.items()
        assert main(["forget", str(state), *arguments]) == (len(found) == len(others))
        assert stored_rows(state) == others
        assert holders(state, *secrets, np.int64(key).tobytes()) == []
