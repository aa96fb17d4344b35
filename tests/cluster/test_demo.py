"""The one test whose tasks start under `tfra-compat run`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cluster.tasks import wait_until


@pytest.fixture
def start_demo(pytestconfig, tmp_path, quick_children):
    started = []

    def start_demo(*flags):
        demo = subprocess.Popen(
            [sys.executable, "-m", "estimator_demos.cluster_demo", "--workers=0", *flags],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(demo)
        lines = [demo.stdout.readline() for _ in range(5)]
        pids = re.findall(r"process (\d+)", "".join(lines))
        assert len(pids) == 4, lines
        return demo, [int(pid) for pid in pids]

    yield start_demo
    for demo in started:
        demo.kill()
        demo.communicate()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_demo_learns_what_its_buckets_cannot(start_demo):
    demo, pids = start_demo("--steps=400")
    output = demo.stdout.read()
    assert demo.wait() == 0, output
    assert float(re.search(r"AUC after 400 steps: (\S+)", output)[1]) > 0.8
    assert re.search(r"item_embedding.*\b2,?000\b", output, re.DOTALL), output
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopped_demo_leaves_no_process(start_demo, number):
    demo, pids = start_demo()
    demo.send_signal(number)
    wait_until(lambda: not any(map(is_running, pids)))


def test_failed_task_stops_the_others(start_demo):
    demo, pids = start_demo()
    os.kill(pids[0], signal.SIGKILL)
    assert "error: ps-0 ended with code -9" in demo.stdout.read()
    assert demo.wait() == 1
    assert not any(map(is_running, pids))
