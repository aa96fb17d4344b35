"""Estimator, `tf.layers` and this package's layers need Keras 2.

After TensorFlow 2.15 that is the package `tf_keras`, and `tf.keras` is Keras 3 unless a variable of
the environment says otherwise when it is first used.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from types import ModuleType
from typing import Any

import tensorflow

from tfra_compat import versions
from tfra_compat.building import releases

ENVIRONMENT = {"TF_USE_LEGACY_KERAS": "1"}

# What `import tensorflow.keras.layers` and its kin find on TensorFlow 2.15.
MODULES = {
    "tensorflow.keras": "tf_keras.api._v2.keras",
    "tensorflow.compat.v2.keras": "tf_keras.api._v2.keras",
    "tensorflow.compat.v1.keras": "tf_keras.api._v1.keras",
    "tensorflow.compat.v1.layers": "tf_keras.api._v1.keras.__internal__.legacy.layers",
    "tensorflow.compat.v1.nn.rnn_cell": "tf_keras.api._v1.keras.__internal__.legacy.rnn_cell",
}

_LAZY_NAMES = ("keras", "initializers", "layers", "losses", "metrics", "optimizers")
_REMEDY = (
    "Use `tfra-compat run`, or set TF_USE_LEGACY_KERAS=1, or call tfra_compat.install() before "
    "tf.keras is imported or used. In place of `import keras`, write `import tf_keras as keras`"
)


def module() -> Any:
    """Keras 2, whichever `tf.keras` is."""
    if versions.has_estimator():
        return tensorflow.keras
    require_package()
    return importlib.import_module(MODULES["tensorflow.keras"])


def require_package() -> None:
    wanted = releases.keras_2_requirement(versions.running())
    try:
        found = importlib.metadata.version("tf_keras")
    except importlib.metadata.PackageNotFoundError:
        found = None  # A nightly build has another name.
    if not importlib.util.find_spec("tf_keras"):
        problem = "it is not installed"
    elif found and releases.keras_2_requirement(found) != wanted:
        problem = f"{found} is installed"
    else:
        return
    # With its dependencies, pip would put `tensorflow` over a `tensorflow-cpu`.
    raise ImportError(
        f"On TensorFlow {versions.running()}, tfra_compat needs the tf-keras of the same release, "
        f"but {problem}. Run: pip install --no-deps '{wanted}'"
    )


def require_as_tf_keras() -> None:
    """Names that the program took from Keras 3 cannot be changed, and the two do not mix."""
    roots = ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2")
    owners = [sys.modules.get(name) for name in roots] + [tensorflow.compat.v1]
    if not versions.has_estimator() and any(
        _leads_to_keras_3(vars(owner).get(name))
        for owner in filter(None, owners)
        for name in _LAZY_NAMES
    ):
        raise RuntimeError(
            f"tfra_compat needs Keras 2, but this program has used tf.keras as Keras 3. {_REMEDY}"
        )


def refuse_keras_3(what: str, value: Any) -> None:
    if not versions.has_estimator() and any(
        base.__module__.startswith("keras.") for base in type(value).__mro__
    ):
        raise TypeError(f"{what} is of Keras 3, and dynamic tables need Keras 2. {_REMEDY}")


@tensorflow.autograph.experimental.do_not_convert
def refuse_keras_3_caller(inputs: Any) -> None:
    """A model of Keras 3 would call a layer of Keras 2, and then neither train nor save it."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    call = state and state.get_global_attribute("current_call_ctx")
    refuse_keras_3("The model that calls this layer", call)
    for each in tensorflow.nest.flatten(inputs):
        refuse_keras_3("This layer's input", each)


def _leads_to_keras_3(module_or_loader: Any) -> bool:
    # Through `vars`, because asking one of TensorFlow's lazy loaders would make it choose.
    state = vars(module_or_loader) if isinstance(module_or_loader, ModuleType) else {}
    chosen = state.get("_tfll_keras_version")
    return chosen == "keras_3" or "_tf_keras" in (state.get("__file__") or "").split("/")
