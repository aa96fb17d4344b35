"""Builds an index that stock ops probe in constant time, with no loop.

A key is in the slot `(key ^ pilots[key mod buckets]) mod slots`. Each bucket's pilot is drawn until
its keys land in free slots. The largest buckets go first, while most slots are free. A bucket of
one key needs no search, so these fill the table to the brim.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_KEYS_PER_BUCKET = 1.5
# How full the table may get while pilots are still being searched for.
_SEARCH_LOAD = 0.8
_ATTEMPTS = 48
_DRAWS = 1000
# Bounds the temporary arrays.
_BLOCK = 1 << 16
_FREE = -1


class PerfectHash(NamedTuple):
    """`order` says for each slot which of the given keys it holds.

    A spare slot repeats the first key, which is never looked for there.
    """

    pilots: np.ndarray
    order: np.ndarray


def build(keys: np.ndarray) -> PerfectHash:
    """Takes one or more distinct int64 keys. The same keys always give the same index."""
    rng = np.random.default_rng(0)
    for attempt in range(_ATTEMPTS):
        # Regular ids can crowd into few buckets under one modulus, but not under many.
        stretch = 1 + rng.random() * attempt / 8
        buckets = prime_from(int(len(keys) / _KEYS_PER_BUCKET * stretch) + attempt)
        if placed := _place(keys, buckets, stretch, rng):
            pilots, order = placed
            return PerfectHash(pilots, np.maximum(order, 0))
    raise ValueError("its keys cannot be indexed, because they are not distinct")


def prime_from(least: int) -> int:
    """The first odd prime that is no smaller."""
    number = max(least, 3) | 1
    while any(number % factor == 0 for factor in range(3, math.isqrt(number) + 1, 2)):
        number += 2
    return number


def _place(
    keys: np.ndarray, buckets: int, stretch: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    bucket_of = keys % buckets
    sizes = np.bincount(bucket_of, minlength=buckets)
    census = np.bincount(sizes)
    # Random keys give 2.5 times their number.
    if census @ np.arange(len(census)) ** 2 > 4 * len(keys) + 16:
        return None
    by_bucket, ends = np.argsort(bucket_of), np.cumsum(sizes)

    searched = len(keys) - census[1]
    slots = prime_from(int(max(len(keys), searched / _SEARCH_LOAD) * stretch))
    pilots = np.zeros(buckets, np.int64)
    order = np.full(slots, _FREE)
    for size in range(len(census) - 1, 1, -1):
        alike = np.flatnonzero(sizes == size)
        for start in range(0, len(alike), _BLOCK):
            block = alike[start : start + _BLOCK]
            members = by_bucket[ends[block, None] - 1 - np.arange(size)]
            found = _search(keys[members], members, order, rng)
            if found is None:
                return None
            pilots[block] = found

    alone = np.flatnonzero(sizes == 1)
    members = by_bucket[ends[alone] - 1]
    free = np.flatnonzero(order == _FREE)[: len(alone)]
    order[free], pilots[alone] = members, keys[members] ^ free
    return pilots, order


def _search(
    keys: np.ndarray, members: np.ndarray, order: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Finds a pilot for each row of `keys`, and enters their `members` in `order`."""
    pilots = np.zeros(len(keys), np.int64)
    pending = np.arange(len(keys))
    for _ in range(_DRAWS):
        pilots[pending] = rng.integers(-(2**63), 2**63, len(pending), np.int64)
        slots = (keys[pending] ^ pilots[pending, None]) % len(order)
        fits = np.flatnonzero((order[slots] == _FREE).all(axis=1))
        slots, claims = slots[fits], members[pending[fits]]
        # Of several claims to one slot, one stays. A bucket that lost any gives up the rest.
        order[slots] = claims
        held = order[slots] == claims
        won = held.all(axis=1)
        order[slots[held & ~won[:, None]]] = _FREE
        pending = np.delete(pending, fits[won])
        if not len(pending):
            return pilots
    return None
