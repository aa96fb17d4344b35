"""Keeps a table that the program asked to train from being silently left out of a step.

Optimizers skip a variable whose gradient is None. That is right if the loss does not use the table.
But a wrapper also gets None if the loss uses the table through another wrapper, or through rows
that were looked up before the tape began. In a v1 graph, the graph still gives that gradient.
Elsewhere it is gone, and the step is refused.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding import registry
from tfra_compat.dynamic_embedding.trainable import (
    ModelMode,
    TrainableWrapper,
    get_model_mode,
    joined,
)
from tfra_compat.dynamic_embedding.variable import Variable

Pairs = list[tuple[Any, Any]]


def guard(optimizer: Any) -> None:
    """Also for an optimizer that wraps another: it may call the loss, or drop the Nones, itself."""
    if vars(optimizer).get("_tables_are_guarded"):
        return
    optimizer._tables_are_guarded = True
    computing = "_compute_gradients"
    if not hasattr(optimizer, computing):
        computing = "compute_gradients"
    is_v1 = isinstance(optimizer, tf.train.Optimizer)
    compute = functools.partial(_compute_gradients, getattr(optimizer, computing), is_v1)
    setattr(optimizer, computing, compute)
    optimizer.apply_gradients = functools.partial(_apply_gradients, optimizer.apply_gradients)


def _compute_gradients(
    compute: Callable[..., Any], is_v1: bool, loss: Any, *args: Any, **kwargs: Any
) -> Any:
    if not callable(loss) and not is_v1:
        # The program has its own tape, and chose what that records.
        return compute(loss, *args, **kwargs)
    watched = _WatchedLoss(loss) if callable(loss) else None
    pairs = list(compute(watched or loss, *args, **kwargs))
    value = watched.value if watched else loss
    if tf.executing_eagerly_outside_functions():
        for table in _without_gradient(pairs):
            if (watched and watched.uses_earlier_rows(table)) or _in_graph(value, table):
                raise _looked_up_elsewhere(table)
        return pairs
    given = inspect.signature(compute).bind(loss, *args, **kwargs).arguments
    differentiate = functools.partial(_gradients, value, grad_ys=given.get("grad_loss"))
    return _completed(pairs, differentiate, is_taped=watched is not None)


# AutoGraph must skip this function but still convert the loss, which do_not_convert would prevent.
_compute_gradients.autograph_info__ = None  # type: ignore[attr-defined]


class _WatchedLoss:
    """A callable loss that keeps its value, and sees which earlier eager rows it uses."""

    def __init__(self, loss: Callable[[], Any]) -> None:
        self._loss = loss
        self._earlier = {table: [*table._untaped_rows.values()] for table in registry.tables()}
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        self.value: Any = None

    def __call__(self) -> Any:
        with self._tape:
            self._tape.watch([*self._earlier.values()])
            self.value = self._loss()
        return self.value

    def uses_earlier_rows(self, table: Variable) -> bool:
        rows = self._earlier.get(table)
        return bool(rows) and _any(self._tape.gradient(self.value, rows))


def _completed(pairs: Pairs, differentiate: Callable[..., list[Any]], is_taped: bool) -> Pairs:
    """Adds what a v1 graph knows of the tables' gradients."""
    if is_taped:
        missed = [
            position
            for position, (gradient, each) in enumerate(pairs)
            if isinstance(each, TrainableWrapper)
            and (gradient is None or (each.ids is not None and not each._awaits_update))
        ]
        for position, gradient in zip(missed, differentiate([pairs[at][1] for at in missed])):
            pairs[position] = gradient, pairs[position][1]
    for table, positions in _without_gradient(pairs).items():
        listed = [pairs[position][1] for position in positions]
        parts = [each for each in differentiate(_others(table, listed)) if each is not None]
        if parts:
            is_sparse = all(isinstance(part, tf.IndexedSlices) for part in parts)
            # A dense gradient has lost its keys, and the optimizer refuses it.
            gradient = joined(parts) if is_sparse else tf.convert_to_tensor(parts[0])
            pairs[positions[0]] = gradient, listed[0]
    return pairs


def _in_graph(loss: Any, table: Variable) -> bool:
    """Whether the loss of a tf.function depends on a lookup in the table."""
    return not tf.executing_eagerly() and _any(_gradients(loss, _others(table, [])))


def _gradients(loss: Any, wrappers: list[TrainableWrapper], grad_ys: Any = None) -> list[Any]:
    return tf.gradients(loss, wrappers, grad_ys) if wrappers else []


@tf.autograph.experimental.do_not_convert
def _apply_gradients(
    apply: Callable[..., Any], grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    pairs = list(grads_and_vars)
    listed = [each for _, each in pairs if isinstance(each, TrainableWrapper)]
    for table, positions in _without_gradient(pairs).items():
        _check_that_unused(table, [pairs[position][1] for position in positions])
    for wrapper in listed:
        wrapper._awaits_update, wrapper._hidden_in = False, None
    for table in registry.tables():
        _check_that_reachable(table)
    return apply(pairs, *args, **kwargs)


def _check_that_unused(table: Variable, listed: list[TrainableWrapper]) -> None:
    given = f"the dynamic table '{table.name}' is among the variables to train, but"
    if not any(each.trainable for each in listed):
        raise ValueError(
            f"{given} it has no gradient: it was made with trainable=False, or its values are no "
            "floats. Make it trainable, or leave it out"
        )
    if get_model_mode() != ModelMode.TRAIN:
        raise ValueError(
            f"{given} lookups have no gradient after enable_inference_mode(). Call "
            "enable_train_mode() before them, or freeze the table with trainable=False"
        )
    if any(each._awaits_update for each in _others(table, listed)):
        raise _looked_up_elsewhere(table)


def _check_that_reachable(table: Variable) -> None:
    """`trainable_variables` of a layer or module leaves out the wrappers of its plain lookups."""
    if table._wrappers_were_listed:
        return
    for wrapper in _others(table, []):
        module = wrapper._awaits_update and wrapper._hidden_in and wrapper._hidden_in()
        if isinstance(module, tf.Module) and getattr(module, "trainable", True):
            # Once for each lookup, so that another model's steps can go on.
            wrapper._awaits_update = False
            raise ValueError(
                f"{type(module).__name__} looks up the dynamic table '{table.name}', but its "
                "trainable_variables leave the table out, so nothing would train it. Use "
                "keras.layers.Embedding of dynamic_embedding, or keep the wrapper that "
                "return_trainable=True gives as an attribute. To freeze the table, make it with "
                "trainable=False"
            )


def _looked_up_elsewhere(table: Variable) -> ValueError:
    return ValueError(
        f"the dynamic table '{table.name}' is among the variables to train and the loss uses it, "
        "but it has no gradient. Look it up inside the loss function or the tape, under the name "
        "of the lookup that gave the wrapper"
    )


def _without_gradient(pairs: Pairs) -> dict[Variable, list[int]]:
    """The tables whose wrappers all got None, with the positions of those."""
    positions: dict[Variable, list[int]] = {}
    for position, (_, variable) in enumerate(pairs):
        if isinstance(variable, TrainableWrapper):
            positions.setdefault(variable.params, []).append(position)
    return {table: own for table, own in positions.items() if not _any(pairs[i][0] for i in own)}


def _others(table: Variable, listed: list[TrainableWrapper]) -> list[TrainableWrapper]:
    ids = set(map(id, listed))
    return [each for each in [*table._wrappers.values()] if id(each) not in ids]


def _any(gradients: Iterable[Any]) -> bool:
    return any(gradient is not None for gradient in gradients)
