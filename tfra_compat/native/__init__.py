"""The compiled ops. Importing this module loads them into TensorFlow, and may first build them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.building import target
from tfra_compat.building.errors import BuildError
from tfra_compat.building.libraries import PACKAGED, Libraries


def _load() -> tuple[Path, Any]:
    libraries = Libraries(target.describe(tf))
    path = libraries.provide()
    while True:
        try:
            return path, tf.load_op_library(str(path))
        except tf.errors.NotFoundError as error:
            if path.parent != PACKAGED:
                raise BuildError(
                    f"the ops do not load: {error.message}\nCheck that CXX suits this TensorFlow, "
                    f"and remove {path.parent} to have them built again."
                ) from None
            # A wheel from a newer system wants a newer C library.
            path = libraries.build(f"the package's ops do not load ({error.message})")


try:
    LIBRARY, ops = _load()
except BuildError as error:
    raise ImportError(f"tfra_compat: {error}") from None
