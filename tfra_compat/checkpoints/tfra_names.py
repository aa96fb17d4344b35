"""The names under which TFRA saves variables. kernels/checkpoint/tfra_table.h reads their rows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

import tensorflow.compat.v1 as tf

_SHARD = re.compile(r"(.+)_mht_\d+of\d+(_rank\d+_size\d+)?-keys")
_SLOT = re.compile(r"(.+/(?:Ada\w+?|Ftrl|Momentum|ProximalAdagrad|RMSProp))(_\d)?")


def raw_file_stems(table: str, shards: int, rank: int, ranks: int) -> list[str]:
    """What TFRA calls one rank's raw files, before their `-keys` and `-values`."""
    flat = table.replace("/", "_")
    return [f"{flat}_mht_{i + 1}of{shards}_rank{rank}_size{ranks}" for i in range(shards)]


class TfraNames:
    """TFRA writes `_` for `/`, so its names cannot be listed, only asked for."""

    def __init__(self, tensors_or_files: Iterable[str]) -> None:
        self._scoped = {match[1] for match in map(_SHARD.fullmatch, tensors_or_files) if match}
        self._flat = {name.rpartition("/")[2] for name in self._scoped}

    def __bool__(self) -> bool:
        return bool(self._flat)

    def __contains__(self, name: str) -> bool:
        if name in self._scoped or name.replace("/", "_") in self._flat:
            return True
        slot = _SLOT.fullmatch(name)
        return slot is not None and any(
            flat.startswith(slot[1].replace("/", "_") + "_") for flat in self._flat
        )


def in_checkpoint(prefix: str, tensors: Iterable[str]) -> TfraNames:
    names = list(tensors)
    raw = raw_folder(prefix, names)
    return TfraNames([*names, *(tf.io.gfile.listdir(raw) if raw else ())])


def raw_folder(prefix: str, tensors: Iterable[str]) -> str | None:
    """Looks for raw files where TFRA's Saver would, if the checkpoint is one of its own."""
    if any(name.endswith("-shard_upsert_restore") for name in tensors):
        folder, name = os.path.split(prefix)
        for suffix in ("-" + name.rpartition("-")[2], ""):
            raw = os.path.join(folder, "TFRADynamicEmbedding" + suffix)
            if tf.io.gfile.isdir(raw):
                return raw
    return None


def in_folder(path: str) -> TfraNames:
    """The raw files of `save_to_file_system`."""
    return TfraNames(tf.io.gfile.listdir(path) if tf.io.gfile.isdir(path) else ())
