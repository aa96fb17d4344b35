"""Counts the original values that the recorded batches looked up, and those that share a row.

A key without buckets stands for one original value, and modulo the declared rows it is that value's
row today. So the ops that lead to the lookups are cut out of the graph, and lowered with all
buckets removed. With nothing else in that graph, this also works for a table that stays static or
has to keep its buckets.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.key_fields import MODULO
from tfra_compat.graph import accesses, families, gradients, marks
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.outlook import Outlook
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.options import Options, TableOptions
from tfra_compat.patches.private_graph import PrivateGraph
from tfra_compat.patches.user_graph import UserGraph
from tfra_compat.planning import runs
from tfra_compat.planning.recording import Feeds, Recording

_TO_A_SHARD = ("DynamicPartition", "TfraCompatSortedUnique")
# By table and by the tensor of its keys, the user's lookups that they go to.
_Wanted = dict[str, dict[str, set[str]]]


class Count(NamedTuple):
    distinct_ids: int
    # None for ids that arrive as integers, which may be the buckets of a hash elsewhere.
    colliding_share: float | None


def count(recording: Recording, context: Context) -> dict[str, Count]:
    """For the tables where that can be done. `context` has the decisions of the recorded graph."""
    whole = recording.graph.as_graph_def(add_shapes=True)
    lookups, uncounted = _lookups(recording, whole, context)
    if not lookups:
        return {}
    user = _cut_out(whole, [*lookups, *recording.set_up], context.options)
    lowered = user.lowering.lower(Outlook())
    private, news = PrivateGraph(), user.lowering.news(lowered)
    news.versions.CopyFrom(user.graph.graph_def_versions)
    private.extend(news)
    private.graph._add_new_tf_operations(compute_devices=False)

    wanted: _Wanted = collections.defaultdict(lambda: collections.defaultdict(set))
    for node in lowered.graph.of_type("TfraCompatFind"):
        column = accesses.column_of(lowered.graph, node.inputs[0])
        if keys := _keys_of(lowered.graph, node, column):
            served = lowered.graph.descendants([node.name], stop=lambda e: e.name in lookups)
            wanted[accesses.table_of(column)][str(keys)] |= served.intersection(lookups)
        else:
            uncounted.add(accesses.table_of(column))
    # With any buckets left, a key is not an original value.
    uncounted.update(name for name, choice in lowered.tables.items() if choice.why_buckets)
    wanted = {name: wanted[name] for name in wanted.keys() & context.plans.keys() - uncounted}
    with tf.Session(graph=private.graph, config=recording.config) as session:
        found = _look_up(session, lowered.graph, recording, wanted)
    return {
        name: _count(keys, context, name, lowered.tables[name], name in lowered.listed_ids)
        for name, keys in found.items()
    }


def _lookups(
    recording: Recording, whole: tf.GraphDef, context: Context
) -> tuple[list[str], set[str]]:
    """The lookups of the forward pass, and the tables that have others which cannot be fetched."""
    graph = context.source
    executed = {name for step in set(recording.steps) for name in step.executed}
    backward = graph.descendants(name for name in graph.nodes if gradients.is_gradient(graph, name))
    # Only the user's own graph still shows a lookup that comes after a transform.
    lookups = {e.name for e in whole.node if marks.LOOKUP in e.attr and e.op in families.LOOKUP_OPS}
    uncounted: set[str] = set()
    for node in graph.of_type(*families.LOOKUP_OPS):
        name, alias = node.name.partition("/TfraCompat/")[0], context.aliases.of.get(node.inputs[0])
        tables = {context.looked_up.get(part) for part in (alias.parts if alias else ())}
        if any(tables) and name.partition("|")[0] in executed and node.name not in backward:
            if runs.is_nested(recording.graph, name):
                uncounted.update(table.name for table in tables if table)
            elif name == node.name:
                lookups.add(name)
    forward = (lookups & executed) - backward
    return sorted(e for e in forward if not runs.is_nested(recording.graph, e)), uncounted


def _cut_out(whole: tf.GraphDef, ends: list[str], options: Options) -> UserGraph:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.graph_util.extract_sub_graph(whole, ends), name="")
    tables = tuple(
        (pattern, TableOptions(periods=own.periods, negative_ids=own.negative_ids))
        for pattern, own in options.tables
    )
    user = UserGraph(graph, Options(keep_buckets=False, fuse=False, tables=tables))
    user.read_new_ops()
    return user


def _keys_of(graph: Graph, find: Node, column: Node) -> Tensor | None:
    """The ids before they were split over the partitions."""
    ids = find.inputs[1]
    if find.attr("nd").b:
        return None
    if column.attr("shards").i == 1:
        return ids
    while graph[ids].op in _TO_A_SHARD:
        ids = graph[ids].inputs[0]
    route = graph[ids]
    is_this_table = sum(route.attr("part_rows").list.i) == column.attr("declared_rows").i
    return route.inputs[0] if route.op == "TfraCompatRoute" or is_this_table else None


def _look_up(
    session: tf.Session, graph: Graph, recording: Recording, wanted: _Wanted
) -> dict[str, np.ndarray]:
    """The distinct keys of each table."""
    inputs = {name for step in set(recording.steps) for name in step.inputs}
    # A batch that was hashed inside tf.data has lost its values, so that pipeline runs again.
    runs_the_input = any(Tensor.parse(name) in graph.unfeedable for name in inputs)
    left_out = inputs if runs_the_input else set()

    def run(fetches: Any, feeds: Feeds) -> Any:
        names = (name for name in feeds if Tensor.parse(name).node in graph.nodes)
        return session.run(fetches, {name: feeds[name] for name in names if name not in left_out})

    for name, feeds in recording.set_up.items():
        if runs_the_input or graph[name].op != "MakeIterator":
            run(name, feeds)
    parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for step, feeds in recording.batches():
        fetches = {
            table: [keys for keys, lookups in own.items() if lookups & step.executed]
            for table, own in wanted.items()
        }
        try:
            for table, keys in _each_that_can_run(run, fetches, feeds, wanted):
                parts[table] += [np.unique(each).astype(np.int64) for each in keys]
        except tf.errors.OutOfRangeError:
            break
    return {name: np.unique(np.concatenate(parts[name])) for name in wanted if parts[name]}


def _each_that_can_run(
    run: Callable[[Any, Feeds], Any], fetches: dict[str, list[str]], feeds: Feeds, wanted: _Wanted
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Ids that the model itself computes need its variables. Their tables leave `wanted`."""
    try:
        yield from run(fetches, feeds).items()
    except tf.errors.OutOfRangeError:
        raise
    except tf.errors.OpError:
        for table, own in fetches.items():
            try:
                yield table, run(own, feeds)
            except tf.errors.OpError:
                del wanted[table]


def _count(keys: np.ndarray, context: Context, name: str, choice: Choice, is_listed: bool) -> Count:
    if not choice.wide:
        return Count(len(keys), 0.0 if is_listed else None)
    # Padding and the filler of an empty row have the key 0, which no hash gives.
    if not any(e.first == 0 and (e.kind == MODULO or not e.is_hashed) for e in choice.fields):
        keys = keys[keys != 0]
    _, in_row = np.unique(keys % context.plans[name].table.rows, return_counts=True)
    return Count(len(keys), float(in_row[in_row > 1].sum() / max(len(keys), 1)))
