"""The releases of TensorFlow that the package supports. `versions/` has how they differ."""

from __future__ import annotations

from tfra_compat.building.errors import BuildError

OLDEST, NEWEST = (2, 12), (2, 22)
LAST_WITH_ESTIMATOR = (2, 15)
IN_WORDS = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def release_of(version: str) -> tuple[int, ...]:
    """(2, 22) for "2.22.0-rc1"."""
    return tuple(map(int, version.split(".")[:2]))


def refusal(version: str) -> str | None:
    """Why the package cannot work with this version. A newer one may, so it is tried."""
    if release_of(version) >= OLDEST:
        return None
    return f"TensorFlow {version} is too old for tfra_compat, which supports {IN_WORDS}."


def require_supported(version: str) -> None:
    if sentence := refusal(version):
        raise BuildError(sentence)


def keras_2_requirement(version: str) -> str:
    """Each release of tf-keras is for one release of TensorFlow."""
    return "tf-keras=={}.{}.*".format(*release_of(version))
