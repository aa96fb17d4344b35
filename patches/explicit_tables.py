"""Shows the tables of TFRA's API to the code that finds variables by a graph's collections.

A table cannot join those, since programs read and differentiate all that is in them. These patches
are apart from `install()`, and wrap other functions than it does, so neither undoes the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import checkpoint_utils, warm_starting_util
from tfra_compat.patches import explicit_saves, ledger
from tfra_compat.patches.ledger import Wrap

Wrapper = Callable[..., Any]


def apply(select: Wrapper, initialize: Wrapper, build_saver: Wrapper) -> None:
    """Each wrapper must leave a graph that has no such table to TensorFlow."""
    patches = [
        Wrap(warm_starting_util, "_get_grouped_variables", ["vars_to_warm_start"], select),
        Wrap(
            checkpoint_utils,
            "_init_from_checkpoint",
            ["ckpt_dir_or_file", "assignment_map"],
            initialize,
        ),
        Wrap(tf.train.Saver, "_build", ["self"], functools.partial(_build, build_saver)),
    ]
    ledger.apply("explicit tables", patches)


def _build(build_saver: Wrapper, original: Wrapper, saver: Any, *args: Any, **kwargs: Any) -> None:
    build_saver(original, saver, *args, **kwargs)
    explicit_saves.guard(saver)
