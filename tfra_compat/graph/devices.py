"""The parts of a device's name."""

from __future__ import annotations

import tensorflow.compat.v1 as tf


def host_of(device: str) -> str:
    """The CPU device that holds the resources of an op placed on `device`."""
    spec = tf.DeviceSpec.from_string(device)
    index = spec.device_index if spec.device_type == "CPU" else None
    return str(spec.replace(device_type="CPU", device_index=index or 0).to_string())


def is_accelerator(device: str) -> bool:
    return bool(device) and tf.DeviceSpec.from_string(device).device_type not in (None, "CPU")


def task_of(device: str) -> tuple[str | None, int | None, int | None]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.job, spec.replica, spec.task
