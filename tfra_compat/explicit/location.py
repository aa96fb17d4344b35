"""Where a table keeps its rows."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from tfra_compat import storage_location
from tfra_compat.explicit.initial import MAX_SHARDS
from tfra_compat.storage_location import StorageLocation


def location_of(storage: str) -> tuple[StorageLocation, bool]:
    """The location to open, and whether resuming from a checkpoint must leave live rows alone.

    These tables have no initializer op that could tell their owner, so all jobs share them.
    """
    location = storage_location.parse(storage)
    if location == "memory":
        return location, False
    mode = location.settings.get("mode", "share")
    if not location.is_redis or mode == "own":
        raise ValueError(
            "A table that a program holds directly is kept in 'memory', or in Redis with the mode "
            "share, read or replace."
        )
    return location.with_setting("mode", "read" if mode == "read" else "share"), mode != "replace"


def devices_of(name: str, devices: Sequence[str] | None) -> tuple[str, ...]:
    """The CPU of each shard."""
    if devices is None:
        return (_variable_device(),)
    if isinstance(devices, str) or not 1 <= len(devices) <= MAX_SHARDS:
        raise ValueError(f"Table '{name}' needs a list of 1 to {MAX_SHARDS} devices.")
    return tuple(map(_on_cpu, devices))


def _on_cpu(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type != "CPU":
        spec = spec.replace(device_type="CPU", device_index=0)
    return spec.to_string()


def _variable_device() -> str:
    """Asks the device scopes, which a replica device setter answers with a parameter server."""
    if tf.executing_eagerly():
        device = tf.identity(0).device
        return _on_cpu("" if "/job:localhost/" in device else device)
    return _on_cpu(tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], name="table_device").device)
