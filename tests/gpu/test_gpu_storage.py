"""GPU storage on a machine that has no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf
from harness import fresh_graph, make_table, train
from tensorflow.python.framework import kernels

from tfra_compat import TableOptions, native

HERE = Path(__file__).parent


def test_checks_on_the_stand_in():
    """To run some by hand: `pytest tests/gpu/on_device/check_training.py -k adam`."""
    checks = sorted(HERE.glob("on_device/check_*.py"))
    assert checks
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *checks],
        # A command that an earlier test ran in this process may have silenced the warnings.
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "0"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_a_gpu_the_error_says_what_is_missing():
    is_built = native.LIBRARY.with_name("_gpu.so").exists()
    causes = "no NVIDIA driver|driver is too old|there is no GPU 0|TensorFlow has no device"
    missing = f"GPU storage cannot be used: .*({causes})" if is_built else "nvcc"
    with fresh_graph({"tables": {"": TableOptions(storage="gpu")}}):
        train(tf.nn.embedding_lookup(make_table(), [1]))
        session = tf.Session(config=tf.ConfigProto(device_count={"GPU": 0}))
        with session, pytest.raises(tf.errors.UnimplementedError, match=f"'table': .*({missing})"):
            session.run(tf.global_variables_initializer())


@pytest.mark.parametrize(
    ("op", "on_host"),
    [
        ("TfraCompatGpuFind", {"column", "ids"}),
        ("TfraCompatGpuUpdate", {"columns", "ids", "scalars"}),
    ],
)
def test_what_the_kernels_read_on_the_host_is_declared_to_be_there(op, on_host):
    """The stand-in cannot show a mistake here, because all its memory is the host's."""
    [kernel] = kernels.get_registered_kernels_for_op(op).kernel
    assert set(kernel.host_memory_arg) == on_host


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": "gpu", "admit_after": 2}, "GPU storage cannot honour admit_after"),
        ({"storage": "gpu", "expire_after_steps": 2}, "GPU storage cannot honour expire_after"),
        ({"storage": "gpu", "gpu_memory_bytes": 0}, "gpu_memory_bytes must be from 1"),
        ({"gpu_memory_bytes": 10}, "gpu_memory_bytes needs storage='gpu'"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        TableOptions(**options)
