"""An optimizer's `get_slot` and `get_slot_names`, for slots that are columns of tables."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from itertools import islice
from typing import Any

from tfra_compat import internals
from tfra_compat.dynamic_embedding import update_rules
from tfra_compat.dynamic_embedding.trainable import TrainableWrapper

# Each optimizer that wraps another adds a frame.
_MOST_FRAMES_TO_CALLER = 4


def scope_of(optimizer: Any, variable: TrainableWrapper) -> str:
    """What the names of the slots begin with. TFRA's checkpoints are read by those names."""
    if update_rules.kind_of(optimizer) == "v1":
        return optimizer.get_name()
    if variable.ids is not None:
        return variable.op.name
    return getattr(optimizer, "name", None) or optimizer._name


def get_slot_names(optimizer: Any, get: Callable[[], list[str]]) -> list[str]:
    """For a v1 optimizer. A legacy one of Keras learns the names from `add_slot`."""
    return sorted({*get(), *optimizer._table_slot_names})


def add_slot(
    optimizer: Any, add: Callable[..., Any], var: Any, slot_name: str, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(var, TrainableWrapper):
        return add(var, slot_name, *args, **kwargs)
    # The first step adds the column.
    if slot_name not in optimizer._slot_names:
        optimizer._slot_names.append(slot_name)
    return None


def get_slot(optimizer: Any, get: Callable[..., Any], var: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper whose `params` is the slot, and which has the same `ids` as `var`."""
    if isinstance(var, TrainableWrapper) and not _is_asked_by_a_checkpoint():
        (name,) = (*args, *kwargs.values())
        columns = var.params._slots_by_optimizer.get(optimizer, ())
        # All lookups of a table share the slots, which may be named after another of them.
        for column in (f"{scope_of(optimizer, var)}/{name}", *sorted(columns)):
            if column in columns and column.endswith(f"/{name}"):
                return var._for_slot(column)
    return get(var, *args, **kwargs)


def _is_asked_by_a_checkpoint() -> bool:
    """An object checkpoint would save the wrapper as a variable. The table saves the real slot."""
    callers = islice(traceback.walk_stack(sys._getframe(2)), _MOST_FRAMES_TO_CALLER)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in callers)
    return any(module.startswith(internals.CHECKPOINT_PACKAGE) for module in modules)
