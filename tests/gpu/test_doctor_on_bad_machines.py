"""Drivers that are missing, old, crash or hang. gpu/tests/host_obstacles_test.cc has the rest."""

import os
import subprocess

import pytest

from tfra_compat import native
from tfra_compat.building import toolchain
from tfra_compat.cli.checks import examiner, gpus, with_tensorflow
from tfra_compat.cli.checks.finding import Finding

REAL_LIBRARY = native.LIBRARY.with_name("_gpu.so")
needs_the_real_library = pytest.mark.skipif(not REAL_LIBRARY.exists(), reason="there is no nvcc")

MOODY_LIBRARY = """
#include <signal.h>
#include <unistd.h>
extern "C" const char* TfraCompatTryGpu(int device) {
  if (device == 1) raise(SIGKILL);
  while (device == 2) pause();
  return "";
}
"""

OLD_DRIVER = """
extern "C" int cuInit(unsigned) { return 0; }
extern "C" int cuDriverGetVersion(int* version) { return *version = 10020, 0; }
"""


def compiled(source, path):
    command = [*toolchain.compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def examine(library, seen):
    return gpus.examine(Finding("gpu", "ok", "it loads", path=str(library)), seen, "2.15.1")


@pytest.fixture(scope="module")
def moody_library(tmp_path_factory):
    return compiled(MOODY_LIBRARY, tmp_path_factory.mktemp("moody") / "_gpu.so")


def test_a_crash_on_one_gpu_is_a_finding_and_the_others_are_tried(moody_library):
    finding = examine(moody_library, [1, 3])
    _, crashed, good = finding.detail.splitlines()
    assert finding.status == "note" and "nvidia-smi" in finding.remedy
    assert crashed.startswith("on GPU 1, the process was killed by signal 9")
    assert good == "a small table on GPU 3 gives the right rows"


def test_a_hang_is_a_finding(moody_library, monkeypatch):
    monkeypatch.setattr(gpus, "PATIENCE", 0.2)
    finding = examine(moody_library, [2])
    assert finding.status == "note" and "on GPU 2, the process hung for 0.2" in finding.detail


def test_so_is_a_hang_in_tensorflow(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("import signal; signal.pause()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(with_tensorflow.PATIENCE, "tensorflow", 0.2)
    [finding] = examiner.findings()
    assert finding.status == "problem" and "hung for 0.2 seconds" in finding.detail


def test_a_good_gpu_that_tensorflow_does_not_see_does_not_pass(moody_library):
    finding = examine(moody_library, [])
    assert finding.status == "note" and "'tensorflow[and-cuda]==2.15.1'" in finding.remedy


@needs_the_real_library
def test_the_real_library_fails_where_cuda_has_no_gpu_whatever_tensorflow_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finding = examine(REAL_LIBRARY, [0])
    assert finding.status == "note"
    assert "driver" in finding.detail or "there is no GPU 0" in finding.detail


@needs_the_real_library
def test_the_real_library_knows_an_old_driver(tmp_path, monkeypatch):
    compiled(OLD_DRIVER, tmp_path / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), os.pathsep)
    finding = examine(REAL_LIBRARY, [0, 1])
    _, cause = finding.detail.splitlines()
    assert finding.status == "note" and "set NVCC" in finding.remedy
    assert cause.startswith("the driver is too old: the NVIDIA driver supports CUDA 10.2, and")
