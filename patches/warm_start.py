"""Marks the assignments of a warm start with `VocabInfo`, which lowering must see together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph import marks
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.internals import AttrValue, warm_starting_util
from tfra_compat.patches.ledger import Set, Wrap
from tfra_compat.patches.lookups import marking


def patches() -> list[Wrap | Set]:
    return [Wrap(warm_starting_util, "_warm_start_var_with_vocab", ["var"], _mark_assignments)]


def _mark_assignments(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    this_call = str(tf.get_default_graph().version).encode()
    with marking(marks.VOCABULARY, AttrValue(s=this_call), ASSIGNS):
        return original(*args, **kwargs)
