"""The index finds every key, whatever pattern the keys follow."""

import numpy as np
import pytest

from tfra_compat.serving import perfect_hash

COUNT = 60_000
_COUNTED = np.arange(COUNT)
KEYS = {
    "random": np.random.default_rng(0).integers(-(2**63), 2**63, COUNT),
    "consecutive": _COUNTED - COUNT // 2,
    "high_bits": _COUNTED << 47,
    "field_and_id": (_COUNTED % 300 << 32) + _COUNTED // 300,
    # The first number of buckets that is tried.
    "one_bucket": _COUNTED * 40_009,
    "pairs": np.concatenate([_COUNTED[: COUNT // 2], _COUNTED[: COUNT // 2] + 40_009]),
}


def assert_finds_all(keys):
    index = perfect_hash.build(keys)
    slots = (keys ^ index.pilots[keys % len(index.pilots)]) % len(index.order)
    assert np.array_equal(index.order[slots], np.arange(len(keys)))
    return len(index.order) / len(keys)


@pytest.mark.parametrize("name", KEYS)
def test_patterns(name):
    assert assert_finds_all(KEYS[name]) < (1.01 if name == "random" else 1.4)


def test_every_small_size():
    rng = np.random.default_rng(0)
    for count in range(1, 60):
        assert_finds_all(rng.choice(200, count, replace=False))
    assert_finds_all(np.array([0, -1, -(2**63), 2**63 - 1]))


def test_a_repeated_key_is_an_error(monkeypatch):
    monkeypatch.setattr(perfect_hash, "_ATTEMPTS", 2)
    with pytest.raises(ValueError, match="not distinct"):
        perfect_hash.build(np.array([1, 2, 1]))
