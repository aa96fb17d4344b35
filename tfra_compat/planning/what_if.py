"""How one of the program's graphs would be lowered under other options. Nothing is run."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.outlook import Outlook
from tfra_compat.options import Options
from tfra_compat.patches import look_ahead
from tfra_compat.patches.user_graph import UserGraph


def for_all_tables(options: Options, **changes: Any) -> Options:
    """`changes` are options that both a run and a table have."""
    tables = tuple((key, dataclasses.replace(own, **changes)) for key, own in options.tables)
    return dataclasses.replace(options, tables=tables, **changes)


def decide(graph: tf.Graph, options: Options) -> Context:
    """As the graph would decide by itself, with no checkpoint and no other mode."""
    user = UserGraph(graph, options)
    user.read_new_ops()
    return user.lowering.decide(Outlook(inputs=look_ahead.outlook_of(graph, options).inputs))
