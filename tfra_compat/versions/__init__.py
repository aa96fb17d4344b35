"""All that differs between versions of TensorFlow. See docs/tensorflow-versions.md.

Nothing here changes TensorFlow: `patches/removed.py` does that.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import re
from collections.abc import Iterator

from tfra_compat.building import releases
from tfra_compat.building.releases import release_of


class UnsupportedTensorFlow(RuntimeError):
    """TensorFlow's internals are not the ones that this package was written for."""


def is_tested(version: str) -> bool:
    return releases.OLDEST <= release_of(version) <= releases.NEWEST


def running() -> str:
    """TensorFlow's version. This imports it."""
    return importlib.import_module("tensorflow").__version__


def has_estimator() -> bool:
    """Whether Estimator and Keras 2 come with this TensorFlow."""
    return release_of(running()) <= releases.LAST_WITH_ESTIMATOR


def counts_constant_ids() -> bool:
    """Whether a partitioned lookup of constants has each shard's number of ids in its shapes."""
    return release_of(running()) > (2, 15)


def has_sparse_lookup_impl() -> bool:
    """Whether sparse lookups share one private function. Without it, each starts with a Unique."""
    return release_of(running()) >= (2, 13)


def check_release() -> None:
    """Refuses one that is too old, and warns of one that is too new."""
    if sentence := releases.refusal(running()):
        raise UnsupportedTensorFlow(sentence)
    if not is_tested(running()):
        logging.getLogger("tfra_compat").warning(
            "tfra_compat: TensorFlow %s is untested; %s are tested. Before you rely on it, "
            "compare a run under --keep-buckets with one on static tables",
            running(),
            releases.IN_WORDS,
        )


def unsupported(cause: object) -> UnsupportedTensorFlow:
    return UnsupportedTensorFlow(
        f"tfra_compat does not fit TensorFlow {running()}, and has changed nothing in it: "
        f"{cause}. TensorFlow {releases.IN_WORDS} are tested; install one of them"
    )


@contextlib.contextmanager
def relying_on_internals() -> Iterator[None]:
    """Turns a name that TensorFlow no longer has into a refusal."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not re.search(r"\btensorflow\.\w", str(error)):
            raise
        raise unsupported(error) from error
