import os
from pathlib import Path

import tensorflow as tf

from tfra_compat import native
from tfra_compat.cli.checks import gpus
from tfra_compat.cli.checks.finding import Finding


def test_the_doctor_runs_the_kernels_on_each_gpu(device_type, monkeypatch):
    path = native.LIBRARY.with_name("_gpu.so")
    if device_type != "GPU":
        path = Path(__file__).parents[3] / "build/gpu/stand_in.so"
        monkeypatch.setenv("LD_LIBRARY_PATH", tf.sysconfig.get_lib(), os.pathsep)
    library = Finding("gpu", "ok", "it loads", path=str(path))
    assert gpus.examine(library, [0], tf.__version__).status == "ok"
    finding = gpus.examine(library, [0, 999], tf.__version__)
    _, good, bad = finding.detail.splitlines()
    assert finding.status == "note" and "GPU 0 gives the right rows" in good
    assert "there is no GPU 999" in bad and "CUDA_VISIBLE_DEVICES" in finding.remedy
