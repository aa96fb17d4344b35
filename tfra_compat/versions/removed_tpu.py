"""Stands for the TPU modules that Estimator imports, and uses only on a TPU."""

from __future__ import annotations

from tfra_compat.versions.removed import gone


def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return gone(name)
