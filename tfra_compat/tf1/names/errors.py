"""What a program is told about a name that we lack."""

from __future__ import annotations

import sys
from types import FrameType

from tfra_compat import versions
from tfra_compat.tf1.names import askers


def message(module: str, name: str) -> str:
    if not is_contrib(module):
        return (
            f"{module}.{name} is a name of TensorFlow 1.15 that TensorFlow {versions.running()} "
            "has lost, and tfra_compat does not provide it"
        )
    path = module.replace("tensorflow", "tf", 1)
    return (
        f"{path}.{name} is not among the tf.contrib names that tfra_compat provides; "
        f"dir({path}) lists those that are"
    )


def for_attribute(module: str, name: str, asker: FrameType) -> Exception:
    # `from module import name` drops the text of an AttributeError. It also needs one in order to
    # go on to `sys.modules`.
    if askers.is_importing_from(asker) and f"{module}.{name}" not in sys.modules:
        return ImportError(message(module, name), name=module)
    return AttributeError(message(module, name))


def is_contrib(module: str) -> bool:
    return f"{module}.".startswith("tensorflow.contrib.")
