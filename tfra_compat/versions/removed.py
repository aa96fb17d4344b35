"""What TensorFlow removed after 2.15 that Estimator or its users need, and what stands in."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tensorflow
from google.protobuf import text_format

from tfra_compat import internals, versions
from tfra_compat.versions import keras_2

_ESTIMATOR = "tensorflow_estimator.python.estimator"
_V1_API, _V2_API = f"{_ESTIMATOR}.api._v1.estimator", f"{_ESTIMATOR}.api._v2.estimator"
_TPU = "tensorflow.python.tpu"
TPU_ESTIMATOR = f"{_ESTIMATOR}.tpu.tpu_estimator"

# A module, with those below it, and the one to import in its place.
MODULES = {
    **keras_2.MODULES,
    "tensorflow.estimator": _V2_API,
    "tensorflow.compat.v2.estimator": _V2_API,
    "tensorflow.compat.v1.estimator": _V1_API,
    "tensorflow.python.estimator": _ESTIMATOR,
    "tensorflow.python.estimator.keras": f"{_ESTIMATOR}.keras_lib",
    "tensorflow.python.distribute.estimator_training": "tfra_compat.versions.estimator_training",
    "tensorflow.python.training.training_ops": "tensorflow.python.ops.gen_training_ops",
    **{
        f"{_TPU}.{name}": f"{_ESTIMATOR}.tpu.{name}"
        for name in ("error_handling", "tpu_config", "tpu_context", "tpu_estimator", "util")
    },
    **{
        f"{_TPU}.{name}": "tfra_compat.versions.removed_tpu"
        for name in ("session_support", "tpu_embedding", "tpu_embedding_gradient")
    },
}

# TensorFlow runs the file of such a package once for each name that it is imported under.
_ROOT = r"tensorflow(\._api\.v2)?(\.compat\.v[12])*"
_IMPORTED_BY_USERS = ("tensorflow.compat.v1", "tensorflow.compat.v2")
_TPU_OPTIMIZERS = ("Adagrad", "Adam", "Ftrl", "StochasticGradientDescent")


def require_packages() -> None:
    keras_2.require_package()
    if not importlib.util.find_spec("tensorflow_estimator"):
        raise ImportError(
            f"TensorFlow {versions.running()} has no Estimator, so tfra_compat needs it as a "
            "package. Run: pip install tensorflow-estimator==2.15.0"
        )
    keras_2.require_as_tf_keras()


def attributes() -> Iterator[tuple[Any, str, Any]]:
    """The owner, name and value of each."""
    yield internals.tf_export, "ESTIMATOR_API_NAME", "estimator"
    for name in _IMPORTED_BY_USERS:
        importlib.import_module(name)
    roots = {name: root for name, root in list(sys.modules.items()) if re.fullmatch(_ROOT, name)}
    for name, root in roots.items():
        api = _V1_API if name.endswith("v1") else _V2_API
        yield root, "estimator", internals.LazyLoader("estimator", {}, api)
    hook = "CheckpointInputPipelineHook"
    for owner in {root.data.experimental for root in roots.values()}:
        yield owner, hook, gone(hook)
    for name in _TPU_OPTIMIZERS:
        yield tensorflow.compat.v1.tpu.experimental, f"{name}Parameters", gone(f"{name}Parameters")
    if _cannot_write_graphs():
        writer = types.SimpleNamespace(
            MessageToString=lambda graph, float_format: text_format.MessageToString(graph)
        )
        yield internals.graph_io, "text_format", writer


def entries() -> Iterator[tuple[Any, str, Any]]:
    """The mapping, key and value of each."""
    export = internals.tf_export
    for table, end in ((export.API_ATTRS, ""), (export.API_ATTRS_V1, "_v1")):
        names = f"_estimator_api_names{end}", f"_estimator_api_constants{end}"
        yield table, "estimator", export._Attributes(*names)


@functools.cache
def gone(name: str) -> type:
    """A class that can be imported and compared with, as Estimator does, but not used."""
    return type(name, (), {"__new__": lambda *_, **__: _refuse(name)})


def only_off_the_tpu(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Wraps `TPUEstimator.__init__`."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if call.arguments.get("use_tpu", True):
        _refuse("the code that runs TPUEstimator on a TPU", "Pass use_tpu=False, or use")
    original(*args, **kwargs)


def _cannot_write_graphs() -> bool:
    """Every Estimator writes its graph as text, 2.20 with an argument that protobuf 7 dropped."""
    accepted = inspect.signature(text_format.MessageToString).parameters
    return versions.release_of(versions.running()) == (2, 20) and "float_format" not in accepted


def _refuse(what: str, remedy: str = "For that, use") -> NoReturn:
    raise NotImplementedError(
        f"tfra_compat: TensorFlow {versions.running()} no longer has {what}. "
        f"{remedy} TensorFlow 2.15"
    )
