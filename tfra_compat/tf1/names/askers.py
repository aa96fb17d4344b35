"""Tells TF1 source from the libraries that were written for TensorFlow 2, by the call stack."""

from __future__ import annotations

import functools
import opcode
import re
import sys
from types import FrameType

# AutoGraph is left out: it calls `getattr(tf, name)` on behalf of the code that it converts.
_WRITTEN_FOR_TF2 = re.compile(
    r"(tensorflow(?!\.python\.autograph)|tensorflow_estimator|keras|tf_keras|tensorboard|tf_slim"
    r"|tfra_compat|tensorflow_io|tensorflow_io_gcs_filesystem|tensorflow_hub|tensorflow_datasets"
    r"|tensorflow_probability|tensorflow_text|tensorflow_addons|horovod)(\.|$)"
)
# These only pass a question on.
_GO_BETWEENS = {
    __name__,
    "tfra_compat.tf1.names.modules",
    "tensorflow.python.util.lazy_loader",
    "tensorflow.python.util.module_wrapper",
}
_IMPORT_MACHINERY = {"importlib", "importlib._bootstrap", "_frozen_importlib"}


@functools.cache
def is_user(module: str) -> bool:
    return not _WRITTEN_FOR_TF2.match(module)


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def asker(*, behind_imports: bool = False) -> FrameType:
    """The code that wants the attribute or the module which is being looked up."""
    skipped = _GO_BETWEENS | _IMPORT_MACHINERY if behind_imports else _GO_BETWEENS
    frame = sys._getframe(1)
    while frame.f_back and module_of(frame) in skipped:
        frame = frame.f_back
    return frame


def is_import_machinery(frame: FrameType) -> bool:
    return module_of(frame) in _IMPORT_MACHINERY


def wants_old_names(frame: FrameType) -> bool:
    """tf-slim means TensorFlow 2 by `tf`, but uses the private names of 1.15."""
    module = module_of(frame)
    is_slim = module.partition(".")[0] == "tf_slim"
    return (is_user(module) or is_slim) and not is_import_machinery(frame)


def is_importing_from(frame: FrameType) -> bool:
    """Whether it is in the middle of `from module import name`."""
    return frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_FROM"]
