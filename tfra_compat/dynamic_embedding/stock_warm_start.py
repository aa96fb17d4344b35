"""Has `tf.train.warm_start`, and so Estimator, and `tf.train.init_from_checkpoint` load tables.

A table counts as a variable of its name, and each slot as one that is global but not trainable.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding import registry
from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.dynamic_embedding.first_rows import FirstRows, holds, prefix_of
from tfra_compat.dynamic_embedding.trainable import TrainableWrapper, trainable_wrapper_filter

_SOURCES = ("tfra_compat", "warm start sources")


class _Column(internals.SaveableObject):
    """A table's weights or one of its slots, in a form that `warm_start` passes on as a variable.

    One that is not `required` is loaded only if the checkpoint has it.
    """

    _should_act_as_resource_variable = True

    def __init__(self, table: BaseVariable, slot: str | None = None, required: bool = True) -> None:
        super().__init__(None, [], table.name if slot is None else f"{table.name}/{slot}")
        self.table, self.slot, self.required = table, slot, required

    def get_shape(self) -> NoReturn:
        # Only a warm start with a vocabulary asks.
        raise ValueError(
            f"var_name_to_vocab_info: the dynamic table '{self.table.name}' is keyed by its ids, "
            "and has no vocabulary to remap. Use the words themselves as its keys"
        )


def select(original: Callable[..., Any], vars_to_warm_start: Any) -> dict[str, list[Any]]:
    """Stands in for `_get_grouped_variables`."""
    wanted, is_list = vars_to_warm_start, isinstance(vars_to_warm_start, list)
    if not _graph_has_tables() or not (is_list or isinstance(wanted, (str, type(None)))):
        return original(wanted)
    variables, columns = [], []
    if is_list and not all(isinstance(each, str) for each in wanted):
        variables = [each for each in wanted if _table_of(each) is None]
        columns = [_Column(table) for table in map(_table_of, wanted) if table]
    else:
        collection = tf.GraphKeys.GLOBAL_VARIABLES if is_list else tf.GraphKeys.TRAINABLE_VARIABLES
        for regex in wanted if is_list else [wanted or ""]:
            ordinary, wrappers = trainable_wrapper_filter(tf.get_collection(collection, regex))
            variables += ordinary
            columns += [each for each in _columns(is_list) if _matches(regex, each.name)]
            _check_wrappers(regex, wrappers, columns)
    return {**original(variables), **{column.name: [column] for column in columns}}


def initialize(original: Callable[..., Any], ckpt_dir_or_file: Any, assignment_map: Any) -> None:
    """Stands in for `_init_from_checkpoint`."""
    if not _graph_has_tables():
        return original(ckpt_dir_or_file, assignment_map)
    by_name = {column.name: column for column in _columns(with_slots=True)}
    is_mapping = isinstance(assignment_map, Mapping)
    others, sources = [], []
    for saved_name, target in assignment_map.items() if is_mapping else assignment_map:
        named = by_name.get(target) if isinstance(target, str) else None
        if isinstance(target, _Column):
            sources.append((target, saved_name))
        elif named:
            sources.append((_Column(named.table, named.slot), saved_name))
        elif table := _table_of(target):
            sources.append((_Column(table), saved_name))
        else:
            others.append((saved_name, target))
            if isinstance(target, str) and saved_name.endswith("/"):
                sources += _in_scope(target, saved_name)
    if others:
        original(ckpt_dir_or_file, others)
    _load_at_first(prefix_of(ckpt_dir_or_file), sources)
    return None


def _load_at_first(prefix: str, sources: list[tuple[_Column, str]]) -> None:
    # One warm start may come in several calls, and a row's weights and slots are loaded together.
    if not (kept := tf.get_collection_ref(_SOURCES)):
        kept.append({})
    changed = {}
    for column, saved_name in sorted(sources, key=lambda pair: pair[0].slot is not None):
        table, slot = column.table, column.slot
        names = kept[0].setdefault((table, prefix), {})
        if slot is not None and None not in names:
            if column.required:
                raise ValueError(f"'{column.name}' is a slot: warm-start it with its table")
            continue
        if slot is not None and saved_name == column.name:
            saved_name = f"{names[None]}/{slot}"
        if column.required or holds(prefix, saved_name):
            names[slot], changed[table] = saved_name, names
    first_rows = FirstRows.of_graph()
    for table, names in changed.items():
        slots = {slot: name for slot, name in names.items() if slot is not None}
        first_rows.set(table, prefix, names[None], slots)
    first_rows.attach()


def _columns(with_slots: bool) -> Iterator[_Column]:
    for table in registry.tables():
        # TensorFlow's default leaves out frozen variables, which have initial values to fall back
        # on. A frozen table would be empty.
        is_saved = table.checkpoint or any(map(_is_saveable, table._wrappers.values()))
        yield _Column(table, required=bool(table.trainable and is_saved))
        if status := table._status:
            yield _Column(status, required=False)
        if with_slots:
            yield from (_Column(table, slot, is_saved) for slot in table._table.slots)


def _in_scope(scope: str, saved_scope: str) -> Iterator[tuple[_Column, str]]:
    """The tables of `{"saved_scope/": "scope/"}`, where "/" is the root."""
    scope, saved_scope = (each[: each.rfind("/") + 1].lstrip("/") for each in (scope, saved_scope))
    for column in _columns(with_slots=True):
        if column.table.name.startswith(scope):
            yield column, saved_scope + column.name[len(scope) :]


def _matches(regex: str, name: str) -> bool:
    """Regexes are written for the names of variables, which end in ":0", and a table's does not."""
    found = [re.match(regex, each) for each in (name, f"{name}:0")]
    # One that matches the empty name takes all that it does not exclude.
    return all(found) if re.match(regex, "") else any(found)


def _check_wrappers(regex: str, wrappers: Any, columns: list[_Column]) -> None:
    selected = {column.table for column in columns}
    for wrapper in wrappers:
        if wrapper.params not in selected and not re.match(regex, ""):
            raise ValueError(
                f"vars_to_warm_start: {regex!r} matches the lookup '{wrapper.name}', but not its "
                f"dynamic table '{wrapper.params.name}'. Match the table to load it, or neither"
            )


def _table_of(variable: Any) -> BaseVariable | None:
    if isinstance(variable, TrainableWrapper):
        return variable.params
    return next((each.table for each in _columns(False) if each.table is variable), None)


def _is_saveable(wrapper: TrainableWrapper) -> bool:
    """A Saver reaches the table of an EmbeddingVariable through it."""
    return isinstance(wrapper, internals.SaveableObject)


def _graph_has_tables() -> bool:
    return not tf.executing_eagerly_outside_functions() and bool(registry.tables())
