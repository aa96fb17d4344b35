"""Takes one meta graph from the user's ops to the export's.

The checkpoint decides: the looked-up variables that it holds as tables are lowered, with the keys
that they were saved with. Whatever else touches a table is then pruned, or refused if a signature
needs it. A variable that this graph never reads by row stays static, and gets the declared rows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Geometry, SavedTable
from tfra_compat.graph.accesses import UPDATE_OPS, column_of, table_of
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node
from tfra_compat.lowering import pipeline
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import Discovery, Table
from tfra_compat.lowering.restate import restating
from tfra_compat.lowering.uses import resharding, routing
from tfra_compat.options import Options
from tfra_compat.serving import meta_graph, pruning, stock_ops, sums
from tfra_compat.serving.errors import ExportError
from tfra_compat.serving.layout import Array, Layout
from tfra_compat.serving.saver import Saver

_TRAIN_OP_KEYS = ("saved_model_train_op", "__saved_model_train_op")
_READS = ("TfraCompatFind", "TfraCompatReadDeclaredRows")
# The ops of tables that the program holds directly begin so.
_STORED_OPS = ("TfraCompatShard", "TfraCompatAnchor")


class ServingGraph:
    """Raises ExportError for all that can be known before any row is written.

    Attributes:
      looked_up: By name in the checkpoint, the `export_dtype` of each table that it reads by row.
      live: Those of them whose rows stay in Redis.
      read_whole: The tables of the checkpoint whose declared rows it also needs all at once.
      static: The tensors that it restores as stock TensorFlow does.
      left_out: The tensors that it no longer restores.
    """

    def __init__(
        self, meta: tf.MetaGraphDef, saved: Mapping[str, SavedTable], options: Options
    ) -> None:
        self._meta, self._saved = meta, saved
        self._title = f"the meta graph tagged {list(meta.meta_info_def.tags)}"
        if any(key in meta.collection_def or key in meta.signature_def for key in _TRAIN_OP_KEYS):
            self._refuse_training()
        self._graph = meta_graph.read(meta)
        needed = pruning.ancestors(self._graph, self._roots())
        self._saver = Saver(self._graph, meta.saver_def)
        aliases = _restated(Aliases(self._graph.fork()), options)
        self._saved_as = {
            variable: entry.name
            for entry in self._saver.entries
            if (variable := aliases.variable_of(entry.tensor))
        }
        self._tables = {
            table.name: table
            for table in Discovery(aliases, options).tables
            if self._saved_as.get(table.shards[0].name) in saved
            and needed.isdisjoint(pruning.outermost(each.node or "") for each in table.near_misses)
        }
        for table in self._tables.values():
            self._check_addressing(aliases, table)
        columns = {name for table in self._tables.values() for name in table.columns}
        slots = _static_slots(aliases) - columns - needed
        self.left_out = {self._saved_as[each] for each in columns | slots if each in self._saved_as}
        obsolete = self._saver.leave_out(self._graph, self.left_out)
        self.static = {entry.name for entry in self._saver.entries}
        self._remove(obsolete)

        self._source, self._graph = self._graph, self._lower(options)
        self._prune(slots)
        found, whole = (self._read_by(op) for op in _READS)
        self.looked_up = {name: table.options.export_dtype for name, table in found.items()}
        # Calls and loops may still pass its handle.
        for table in set(self._tables.values()) - {*found.values(), *whole.values()}:
            self.looked_up[self._saved_name(table)] = table.options.export_dtype
        self.live = {
            self._saved_name(table)
            for table in self._tables.values()
            if table.options.storage.is_redis
        }
        self.read_whole = set(whole)

    def finish(
        self, layouts: Mapping[str, Layout], partitions: Mapping[str, Sequence[Array]]
    ) -> tf.MetaGraphDef:
        """Takes what was written for `looked_up` and for `read_whole`."""
        graph = self._graph.fork()
        columns = graph.of_type("TfraCompatColumn")
        names = {column.name: self._name_of(column) for column in columns}
        inputs = [info for s in self._meta.signature_def.values() for info in s.inputs.values()]
        arrays = stock_ops.replace_all(
            graph,
            {name: layouts[saved] for name, saved in names.items() if saved in layouts},
            {name: partitions[saved] for name, saved in names.items() if saved in partitions},
            fed=set(meta_graph.tensors_in(inputs)),
        )
        self._saver.add(graph, arrays)
        # Fetched by name, these would give other values than stock's. Fed, they would be ignored.
        hidden = {tensor.node for tensor in (*self._graph.unfetchable, *self._graph.unfeedable)}
        hidden -= {*self._roots(), *self._saver.roots}
        return meta_graph.write(self._meta, graph, arrays, hidden)

    def _saved_name(self, table: Table) -> str:
        return self._saved_as[table.shards[0].name]

    def _name_of(self, column: Node) -> str:
        """In the checkpoint. Empty if the Saver leaves it out."""
        return self._saved_as.get(column.name.partition("/TfraCompat/")[0], "")

    def _read_by(self, op: str) -> dict[str, Table]:
        """By the name of the weights or the slot in the checkpoint."""
        columns = (column_of(self._graph, node.inputs[0]) for node in self._graph.of_type(op))
        return {self._name_of(column): self._tables[table_of(column)] for column in columns}

    # What must stay

    def _signature_nodes(self) -> set[str]:
        signatures = self._meta.signature_def.values()
        infos = [info for s in signatures for info in (*s.inputs.values(), *s.outputs.values())]
        return {tensor.node for tensor in meta_graph.tensors_in(infos)}

    def _roots(self) -> set[str]:
        meta = self._meta
        others = (*meta_graph.start_up_ops(meta), *meta_graph.asset_nodes(meta))
        return {*self._signature_nodes(), *others}

    # Lowering

    def _check_addressing(self, aliases: Aliases, table: Table) -> None:
        """An export goes by id. A further meta graph may be one that stock restores by position."""
        table = routing.with_strategies(aliases, table)
        saved = self._saved[self._saved_name(table)].geometry
        reshard = resharding.default_for(table, is_swapped=True)
        is_alike = reshard == resharding.IF_ALIKE and table.strategy == saved.strategy
        own = Geometry(table.rows, len(table.shards), table.strategy)
        if own.stride != saved.stride and not is_alike and reshard not in ("mod", "div"):
            raise ExportError(
                f"{self._title} does not look '{table.name}' up as it was saved, from "
                f"{saved.shards} '{saved.strategy}' partitions. Export it from a Session of its "
                f"own, or set TableOptions(reshard='{saved.strategy}') to give each id its own row"
            )

    def _lower(self, options: Options) -> Graph:
        choices = {}
        for name, table in self._tables.items():
            saved = self._saved[self._saved_name(table)]
            declared = (tf.as_dtype(table.dtype).name, table.rows, *table.row_shape)
            if declared != (saved.dtype.name, *saved.shape):
                raise ExportError(
                    f"{self._title} declares '{name}' as {declared}, but it was saved as "
                    f"{(saved.dtype.name, *saved.shape)}"
                )
            # With other shards, the lookups say how to route. The export goes by key anyway.
            alike = len(table.shards) == saved.geometry.shards > 1
            strategy = saved.geometry.strategy if alike else ""
            columns = frozenset(table.columns)
            choices[name] = Choice(strategy, saved.wide, columns, fields=saved.key_fields)
        graph = pipeline.lower_for_export(self._graph, options, choices)
        pruning.forget_dead_bodies(graph)
        return graph

    # Pruning

    def _prune(self, slots: Collection[str]) -> None:
        graph = self._graph
        self._check_signatures()
        self._fold_sums()
        needed = pruning.ancestors(graph, self._roots())
        if tf.saved_model.TRAINING in self._meta.meta_info_def.tags and graph.of_type(*UPDATE_OPS):
            self._refuse_training()
        unwanted = list(slots)
        for node in graph.nodes.values():
            is_needed = pruning.outermost(node.name) in needed
            if reason := self._why_unservable(node):
                if is_needed:
                    where = self._source.describe(pruning.outermost(node.name))
                    raise ExportError(f"{self._title} needs {where}, {reason}")
                unwanted.append(node.name)
            elif not is_needed and self._adds_rows(node):
                unwanted.append(node.name)
        self._remove(unwanted)

    def _adds_rows(self, node: Node) -> bool:
        """Whether the export would grow for it: it reads a table whole, or a slot."""
        if node.op != "TfraCompatFind":
            return node.op == "TfraCompatReadDeclaredRows"
        return _is_slot(column_of(self._graph, node.inputs[0]))

    def _fold_sums(self) -> None:
        graph = self._graph
        found = graph.of_type("TfraCompatSum")
        needed = pruning.ancestors(graph, self._roots()) if found else ()
        for node in (each for each in found if pruning.outermost(each.name) in needed):
            columns = [column_of(graph, each) for each in node.inputs[: node.attr("N").i]]
            saved = [self._saved.get(self._name_of(column)) for column in columns]
            if all(saved):
                table = self._tables[table_of(columns[0])]
                sums.fold(
                    graph, node, table, dict(zip((e.name for e in columns), filter(None, saved)))
                )

    def _remove(self, names: Collection[str]) -> None:
        graph = self._graph
        keep = {*self._roots(), *self._saver.roots}
        doomed = pruning.dependents(graph, names)
        if lost := sorted(doomed & keep):
            raise ExportError(f"{graph.describe(lost[0])} depends on how a table was saved")
        pruning.remove(graph, doomed, keep)

    def _why_unservable(self, node: Node) -> str | None:
        if node.op in _READS:
            return self._why_unreadable(node)
        is_lowered = node.op.startswith("TfraCompat") and not node.op.startswith(_STORED_OPS)
        if not is_lowered or stock_ops.can_replace(node):
            return None
        if node.op == "TfraCompatRefuse":
            return f"which the saved table cannot serve: {node.attr('message').s.decode()}"
        return (
            "which writes to a table or lists its rows. An exported table can only be looked up. "
            "Leave that op out of the signatures and of the main op"
        )

    def _why_unreadable(self, node: Node) -> str | None:
        column = column_of(self._graph, node.inputs[0])
        table = self._tables[table_of(column)]
        shard = table.shards[column.attr("shard").i]
        if _is_slot(column):
            # Such as a moving average. It becomes a table of its own in the export.
            name = self._name_of(column)
            is_whole = list(self._saved_as.values()).count(name) == len(table.shards)
            if name not in self._saved or not is_whole or table.options.storage.is_redis:
                return f"which reads a slot of '{table.name}' that is not saved as one table"
        if self._saved_as.get(shard.name) != self._saved_name(table):
            return f"which reads '{shard.name}', and the Saver leaves that partition out"
        if node.op == "TfraCompatReadDeclaredRows" and table.options.storage.is_redis:
            return f"which reads all of '{table.name}'. That is in Redis, so look rows up by id"
        own, saved = stock_ops.geometry_of(column), self._saved[self._saved_name(table)].geometry
        alike = own == saved or own.shards == saved.shards == 1
        if node.op == "TfraCompatReadDeclaredRows" and not alike:
            return f"which reads all of '{table.name}' in other partitions than it was saved with"
        return None

    def _check_signatures(self) -> None:
        graph = self._graph
        for key, signature in self._meta.signature_def.items():
            for verb, infos, reasons in (
                ("feeds", signature.inputs, graph.unfeedable),
                ("fetches", signature.outputs, graph.unfetchable),
            ):
                for tensor in filter(reasons.get, meta_graph.tensors_in(infos.values())):
                    raise ExportError(f"the signature '{key}' {verb} {tensor}: {reasons[tensor]}")

    def _refuse_training(self) -> None:
        raise ExportError(
            f"{self._title} is a training graph, and an exported table is read-only. Export the "
            "graph that predicts or evaluates, and resume training from a checkpoint"
        )


def _is_slot(column: Node) -> bool:
    return bool(column.attr("shared_name") != column.attr("shard_name"))


def _restated(stock: Aliases, options: Options) -> Aliases:
    """A transform of all partitions goes by position, so lowering reads a "mod" table whole."""

    def by_mod(aliases: Aliases) -> set[str]:
        tables = (routing.with_strategies(aliases, e) for e in Discovery(aliases, options).tables)
        found = (each for each in tables if len(each.shards) > 1 and each.lookup_strategy == "mod")
        return {name for table in found for name in table.columns}

    restated = restating.restate(stock)
    mixed = by_mod(stock) - by_mod(restated.aliases) if restated.variables else ()
    return (restating.restate(stock, left_alone=mixed) if mixed else restated).aliases


def _static_slots(aliases: Aliases) -> set[str]:
    """The variables that an optimizer's op takes beside the weights."""
    return {
        variable.name
        for variable in aliases.variables.values()
        for use in variable.uses
        if use.direct and use.position > 0 and is_training_op(aliases.graph[use.node])
    }
