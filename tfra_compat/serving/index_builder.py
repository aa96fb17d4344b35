"""Indexes any number of keys in bounded memory.

Keys are split by their remainder into parts of about a million, which wait in temporary files.
Each part gets a perfect hash of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfra_compat.serving import perfect_hash
from tfra_compat.serving.layout import NO_ROW

_KEYS_PER_PART = 1 << 20


class IndexBuilder:
    """An entry is a key and the position of its row."""

    def __init__(self, folder: str, count: int) -> None:
        """Takes an empty folder, and how many keys will be added."""
        self._folder = Path(folder)
        parts = count // _KEYS_PER_PART
        self._parts = perfect_hash.prime_from(parts) if parts > 1 else 1
        self._pending: list[np.ndarray] = []
        self._pending_count = 0

    def add(self, keys: np.ndarray, first_position: int) -> None:
        self._pending.append(np.stack([keys, first_position + np.arange(len(keys))], axis=1))
        self._pending_count += len(keys)
        if self._pending_count >= _KEYS_PER_PART:
            self._spill()

    def build(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns by part the number of pilots, and the number of entries."""
        self._spill()
        buckets, slots = zip(*map(self._build_part, range(self._parts)))
        return buckets, slots

    def pilots(self) -> Iterator[np.ndarray]:
        return (np.fromfile(self._path("pilots", part), np.int64) for part in range(self._parts))

    def entries(self) -> Iterator[np.ndarray]:
        return map(self._entries_of, range(self._parts))

    def _path(self, kind: str, part: int) -> Path:
        return self._folder / f"{kind}_{part}"

    def _entries_of(self, part: int) -> np.ndarray:
        return np.fromfile(self._path("entries", part), np.int64).reshape(-1, 2)

    def _spill(self) -> None:
        entries = np.concatenate([np.empty((0, 2), np.int64), *self._pending])
        self._pending, self._pending_count = [], 0
        parts = entries[:, 0] % self._parts
        ends = np.cumsum(np.bincount(parts, minlength=self._parts))
        for part, members in enumerate(np.split(np.argsort(parts, kind="stable"), ends[:-1])):
            with self._path("entries", part).open("ab") as file:
                file.write(entries[members].data)

    def _build_part(self, part: int) -> tuple[int, int]:
        entries = self._entries_of(part)
        if not len(entries):
            # A key of the next part is never looked for in this one.
            entries = np.array([[part + 1, NO_ROW]], np.int64)
        pilots, order = perfect_hash.build(entries[:, 0])
        self._path("pilots", part).write_bytes(pilots.data)
        self._path("entries", part).write_bytes(entries[order].data)
        return len(pilots), len(order)
