"""The compiled ops. Importing this module loads them into TensorFlow."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

_LIBRARY = Path(__file__).with_name("_ops.so")


def _load() -> Any:
    try:
        return tf.load_op_library(str(_LIBRARY))
    except tf.errors.NotFoundError as error:
        raise ImportError(
            f"tfra_compat's ops do not load into TensorFlow {tf.__version__}: {error.message}\n"
            "Build them for this TensorFlow: pip install --no-build-isolation --force-reinstall "
            "--no-deps <the tfra_compat source>"
        ) from None


ops = _load()
