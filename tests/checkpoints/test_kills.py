"""A trainer is stopped at every file operation of its saves, and a restart is tried from each.

What a stopped process has on the disk is what `kill -9` would leave. So one process gives every
case, where killing it would take one for each.
"""

import collections
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import files_in
from checkpoints.stopping_trainer import OPTIONS, SCENARIOS, Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
HERE = Path(__file__).parent


def copy_with_links(source, target):
    copies = {}

    def copy(old, new):
        first = copies.setdefault(os.stat(old).st_ino, new)
        shutil.copyfile(old, new) if first == new else os.link(first, new)

    shutil.copytree(source, target, copy_function=copy)
    return target


@pytest.fixture(scope="module")
def stops(tmp_path_factory):
    """For each scenario, a copy of its folder in every state that it went through."""
    root, copies = tmp_path_factory.mktemp("running"), tmp_path_factory.mktemp("stopped")
    library = root / "stop_at_files.so"
    compiler = ["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
    subprocess.run([*compiler, HERE / "stop_at_files.c", "-o", library, "-ldl"], check=True)
    paths = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "LD_PRELOAD": str(library), "PYTHONPATH": paths}
    command = [sys.executable, str(HERE / "stopping_trainer.py"), str(root)]
    child = os.posix_spawn(sys.executable, command, environment)
    found, last = {name: [] for name in SCENARIOS}, None
    try:
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            name = (root / "current").read_text()
            if last != (last := (name, files_in(root / name))):
                copy = copies / f"{name}_{len(found[name])}"
                found[name].append(copy_with_links(root / name, copy))
            os.kill(child, signal.SIGCONT)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    assert status == 0
    return found


@pytest.fixture(scope="module")
def trainers():
    made = {kind: Trainer(kind) for kind in OPTIONS}
    yield made
    for each in made.values():
        each.session.close()


def assert_has_no_stray_file(folder, scenario):
    """A checkpoint is a state file, an index and its data files, under their usual names."""
    counts = collections.Counter(os.path.dirname(name) for name in files_in(folder))
    kept = {"tfra_compat_kept/stock-model-2": 3} if scenario.before == "stock" else {}
    bases = {"tfra_compat_bases": 4} if scenario.after == "incremental" else {}
    data = 2 if scenario.after == "tfra_api" else 1
    assert counts == {"": 2 + data, **kept, **bases}
    assert Path(f"{tf.train.latest_checkpoint(folder)}.data-00000-of-{data:05}").exists()


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_restart_resumes_after_a_kill_at_any_file_operation(stops, trainers, name):
    scenario, steps = SCENARIOS[name], []
    trainer, stock = trainers[scenario.after], files_in(stops[name][0])
    assert_has_no_stray_file(stops[name][-1], scenario)
    for folder in stops[name]:
        # Checks every row and slot against the step that was restored.
        steps.append(trainer.resume(trainer.session, str(folder)) - 1)
        trainer.restore(str(folder), scenario)
        saved = trainer.save(folder, scenario)
        assert tf.train.latest_checkpoint(folder) == saved
        assert trainer.resume(trainer.session, str(folder)) - 1 == steps[-1]
        if scenario.before == "stock":
            assert files_in(folder / "tfra_compat_kept/stock-model-2") == stock
    assert len(steps) > 10 and steps == sorted(steps) and steps[0] == 2 < steps[-1]
