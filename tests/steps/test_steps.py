"""What make prints, and the status that it ends with."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest

ROOT = Path(__file__).parents[2]

MAKEFILE = """
include steps/steps.mk
ifndef STARTS_AGAIN
.PHONY: good bad late unlabelled waits warns
good: made
	$(call step,Running a user's tests) COUNT=3 sh -c 'echo chatter; echo "= $$COUNT passed ="'
made:
	$(call step,Making it) sh -c 'echo chatter >&2; touch made'
bad:
	$(call step,Breaking) sh -c 'seq 1000; echo cause >&2; exit 3'
	touch after-the-failure
late:
	$(call step,Going on) sh -c 'until [ -e "$$0"/failed ]; do sleep 0.01; done' "$$STEP_LOGS"
unlabelled:
	echo shown; false
waits:
	$(call step,Waiting) sh -c 'echo $$$$ >pid; echo "... [ 45%]"; while :; do sleep 0.01; done'
warns:
	$(call step,Compiling) echo 'a.cc: warning: unused'
endif
"""

# A suite that runs in the background ignores Ctrl-C, and so would its children.
AS_FROM_A_TERMINAL = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def outside_any_make(monkeypatch):
    for name in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "STEP_LOGS", "V"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "a user's files"
    shutil.copytree(Path(__file__).parent, folder / "steps")
    (folder / "Makefile").write_text(MAKEFILE)
    return folder


def make(folder, *arguments):
    result = subprocess.run(
        ["make", *arguments], cwd=folder, capture_output=True, text=True, timeout=300
    )
    return result.returncode, result.stdout.splitlines()


@pytest.mark.parametrize("flags", [[], ["-j2"], ["V=0"]])
def test_a_line_for_each_step_then_the_counts_and_the_verdict(folder, flags):
    status, (*lines, verdict) = make(folder, *flags, "good")
    assert (status, lines) == (0, ["Making it", "Running a user's tests", "= 3 passed ="])
    assert verdict.startswith("make good: succeeded in")
    assert make(folder, *flags, "good")[1][:-1] == lines[1:]


@pytest.mark.parametrize("arguments", [["bad"], ["-j2", "late", "bad"], ["-k", "bad", "good"]])
def test_a_failure_ends_with_all_its_output_and_the_verdict(folder, arguments):
    status, lines = make(folder, *arguments)
    assert status == 2 and not (folder / "after-the-failure").exists()
    assert lines[-1003:-1] == [*map(str, range(1, 1001)), "cause", ""]
    assert ": FAILED after" in lines[-1] and lines[-1].endswith(", in: Breaking")


@pytest.mark.parametrize("arguments", [["unlabelled"], ["absent"], ["V=1", "bad"]])
def test_any_other_failure_has_a_verdict_too(folder, arguments):
    status, lines = make(folder, *arguments)
    assert status == 2 and lines[-1].startswith(f"make {arguments[-1]}: FAILED after")


def test_commands_are_shown_on_request(folder):
    command = "sh -c 'echo chatter >&2; touch made'"
    assert make(folder, "-n", "made") == (0, [command]) and not (folder / "made").exists()
    status, lines = make(folder, "V=1", "good")
    assert status == 0 and {command, "chatter"} <= set(lines) and "succeeded" in lines[-1]
    assert make(folder, "-s", "good") == (0, ["chatter", "= 3 passed ="])
    assert make(folder, "-s", "bad")[0] == 2


def test_warnings_are_pointed_to(folder):
    log = make(folder, "warns")[1][1].partition("there are warnings in ")[2]
    assert "unused" in (folder / log).read_text()


@pytest.mark.parametrize(("send", "number"), [(os.kill, SIGTERM), (os.killpg, SIGINT)])
def test_a_long_step_shows_signs_of_life_and_ends_with_make(folder, send, number):
    variables = {**os.environ, "STEP_PULSE_SECONDS": "0.05"}
    options = {"cwd": folder, "env": variables, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", AS_FROM_A_TERMINAL, "make", "waits"]
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        pid = folder / "pid"
        sign = next(line for line in process.stdout if "%" in line)
        send(process.pid, number)
        process.communicate(timeout=300)
    assert sign.startswith("  ... Waiting: ") and sign.endswith(" s, 45%\n")
    assert process.returncode != 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_gpu_check_needs_no_python():
    status, commands = make(ROOT, "-n", "--always-make", "gpu-check")
    assert status == 0 and any("backend_cuda.cu" in command for command in commands)
    assert [command for command in commands if "python" in command] == []
