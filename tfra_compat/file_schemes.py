"""The file systems that TensorFlow had until 2.6, and that now come with tensorflow-io."""

from __future__ import annotations

import importlib

import tensorflow.compat.v1 as tf

# Importing the package registers them.
IN_TENSORFLOW_IO = ("s3", "hdfs", "viewfs", "har")


def load(scheme: str) -> str:
    """Imports tensorflow-io if the scheme needs it. Returns what is still missing, or ""."""
    if scheme not in IN_TENSORFLOW_IO or scheme in tf.io.gfile.get_registered_schemes():
        return ""
    try:
        importlib.import_module("tensorflow_io")
    except Exception as error:
        # One that was built for another TensorFlow fails in many ways.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "tensorflow_io"
        cause = "is not installed" if is_absent else f"fails to import ({error!r})"
    else:
        if scheme in tf.io.gfile.get_registered_schemes():
            return ""
        cause = "is installed, but its file systems did not load"
    return (
        f"{scheme}:// needs the package tensorflow-io, which {cause}. Install its release for "
        f"TensorFlow {tf.__version__}"
    )
