"""The checks that import TensorFlow, in the order that they run."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

from tfra_compat import versions
from tfra_compat.building import builder, libraries, releases, stamp, target, toolchain
from tfra_compat.building.errors import BuildError, announce
from tfra_compat.cli.checks import gpus
from tfra_compat.cli.checks.finding import NOTE, OK, PROBLEM, Finding
from tfra_compat.cli.checks.host import version_of

# These install the same files.
_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")
_GET_TENSORFLOW = "pip install 'tfra-compat[tensorflow]' adds a tested one."
_AGAIN = "Then run `tfra-compat doctor` again."


def tensorflow() -> Finding:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return Finding("tensorflow", PROBLEM, "it is not installed", _GET_TENSORFLOW)
    import tensorflow as tf

    installed = {name: version for name in _DISTRIBUTIONS if (version := version_of(name))}
    kind = "CUDA" if tf.test.is_built_with_cuda() else "CPU"
    detail = f"{tf.__version__}, a {kind} build, at {Path(spec.origin).parent}"
    if len(set(installed.values())) > 1:
        both = " and ".join(f"{name} {version}" for name, version in installed.items())
        mend = f"{both} overwrite each other's files. Uninstall all, and install one."
        return Finding("tensorflow", PROBLEM, detail, mend)
    if sentence := releases.refusal(tf.__version__):
        return Finding("tensorflow", PROBLEM, detail, sentence)
    if not versions.is_tested(tf.__version__):
        tested = f"This version is untested. {releases.IN_WORDS} are tested."
        return Finding("tensorflow", NOTE, detail, tested)
    return Finding("tensorflow", OK, detail)


def estimator() -> Finding:
    if versions.has_estimator():
        return Finding("estimator", OK, "it comes with this TensorFlow")
    from tfra_compat.versions import removed

    try:
        removed.require_packages()
    except ImportError as error:
        return Finding("estimator", PROBLEM, str(error))
    found = (f"{name} {version_of(name)}" for name in ("tensorflow-estimator", "tf-keras"))
    return Finding("estimator", OK, " and ".join(found))


def ops() -> Finding:
    try:
        path = _library()
    except ImportError as error:
        return Finding("ops", PROBLEM, str(error).removeprefix("tfra_compat: "))
    origin = "came with the package" if path.parent == libraries.PACKAGED else "is in the cache"
    return Finding("ops", OK, f"{path} fits this TensorFlow, and {origin}", path=str(path))


def redis() -> Finding:
    return _storage("redis", stamp.REDIS, toolchain.GET_HIREDIS)


def redis_tls() -> Finding:
    if stamp.has_tls(_library().with_name(stamp.REDIS)):
        return Finding("redis-tls", OK, "rediss:// URLs are supported")
    mend = f"{toolchain.GET_OPENSSL} {_AGAIN}"
    return Finding("redis-tls", NOTE, "rediss:// URLs are not supported", mend)


def gpu() -> Finding:
    import tensorflow as tf

    library = _storage("gpu", stamp.GPU, toolchain.GET_NVCC)
    # Each name ends in CUDA's number for that GPU.
    seen = [int(each.name.rpartition(":")[2]) for each in tf.config.list_physical_devices("GPU")]
    return gpus.examine(library, seen, tf.__version__)


def self_test() -> Finding:
    from tfra_compat.cli.checks import trial

    try:
        fault = trial.find_fault()
    except (ImportError, versions.UnsupportedTensorFlow) as error:
        return Finding("self-test", PROBLEM, f"install() refuses: {error}")
    if fault:
        return Finding("self-test", PROBLEM, fault, remedy("self-test"))
    return Finding(
        "self-test", OK, "a swapped table trains, saves and restores as a stock one does"
    )


CHECKS: dict[str, Callable[[], Finding]] = {
    "tensorflow": tensorflow,
    "estimator": estimator,
    "ops": ops,
    "redis": redis,
    "redis-tls": redis_tls,
    "gpu": gpu,
    "self-test": self_test,
}
# Seconds for those that call NVIDIA's driver, which can hang. The others may wait for a build.
PATIENCE = {"gpu": gpus.PATIENCE + 60, "self-test": 600}


def remedy(check: str) -> str:
    """For a check that raised or crashed."""
    if check == "tensorflow":
        return (
            "`import tensorflow` fails, without this package too. `pip check` finds packages that "
            "do not fit it, and an illegal instruction means a CPU without AVX."
        )
    if check == "gpu":
        return f"{gpus.CHECK_DRIVER} CUDA_VISIBLE_DEVICES= hides the GPUs."
    return (
        "Do not train here until this passes. Use a tested TensorFlow, check that CXX suits it, "
        "and install tfra_compat again."
    )


@functools.cache
def _library() -> Path:
    """The op library that processes will load from now on."""
    import tensorflow as tf

    from tfra_compat import native

    try:
        return libraries.Libraries(target.describe(tf)).add_storages(native.LIBRARY)
    except BuildError as error:
        announce(f"warning: no storage was added. {error}")
        return native.LIBRARY


def _storage(check: str, name: str, get_tools: str) -> Finding:
    path, mend = _library().with_name(name), f"{get_tools} {_AGAIN}"
    if not path.exists():
        return Finding(check, NOTE, f"{name} is not built", mend)
    if error := libraries.load_error(path):
        return Finding(check, NOTE, f"{name} does not load: {error}", mend)
    detail = f"{name} loads, and was built with {stamp.built_with(path)}"
    if asked := libraries.other_tools(path):
        variable = builder.NAMED_BY[name]
        mend = f"The build with {asked}, which {variable} names, failed. Mend it, or unset that."
        return Finding(check, NOTE, detail, mend, str(path))
    return Finding(check, OK, detail, path=str(path))
