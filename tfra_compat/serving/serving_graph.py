"""Takes one meta graph from the user's ops to the export's.

The checkpoint decides: the looked-up variables that it holds as tables are lowered, with the keys
that they were saved with. Whatever else touches a table is then pruned, or refused if a signature
needs it. A variable stays static, and gets the declared rows, if this graph never reads it by row,
or if the table is complete and the user's own lookups answer as training did.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Geometry, SavedTable
from tfra_compat.graph.accesses import UPDATE_OPS, column_of, table_of
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering import pipeline
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import Discovery, Table, is_lookup, uses_of
from tfra_compat.lowering.keys.id_bounds import IdBounds
from tfra_compat.lowering.restate import restating
from tfra_compat.lowering.uses import resharding, routing
from tfra_compat.options import Options
from tfra_compat.serving import handles, meta_graph, ordinary, pruning, stock_ops, sums
from tfra_compat.serving.errors import ExportError
from tfra_compat.serving.layout import Array, Layout, Variable
from tfra_compat.serving.saver import Saver

_READS = ("TfraCompatFind", "TfraCompatReadDeclaredRows")
# The ops of tables that the program holds directly begin so.
_STORED_OPS = ("TfraCompatShard", "TfraCompatAnchor")


class ServingGraph:
    """Raises ExportError for all that can be known before any row is written.

    Attributes:
      as_arrays: By name in the checkpoint, the `export_dtype` of each table that it reads so.
      live: Those of them whose rows stay in Redis.
      read_whole: Those of them whose declared rows it also needs all at once.
      as_variables: The tables that it holds as ordinary variables, under lookups of our own.
      static: The tensors that it restores as stock TensorFlow does, those tables among them.
      left_out: The tensors that it no longer restores.
    """

    def __init__(
        self,
        meta: tf.MetaGraphDef,
        saved: Mapping[str, SavedTable],
        is_complete: Callable[[str], bool],
        options: Options,
    ) -> None:
        self._meta, self._saved, self._is_complete = meta, saved, is_complete
        self._title = f"the meta graph tagged {list(meta.meta_info_def.tags)}"
        keys = {*meta.collection_def, *meta.signature_def}
        has_train_op = not keys.isdisjoint(meta_graph.TRAIN_OP_KEYS)
        self._trains = has_train_op or list(meta.meta_info_def.tags) == [tf.saved_model.TRAINING]
        self._graph = meta_graph.read(meta)
        needed = pruning.ancestors(self._graph, self._roots())
        self._saver = Saver(self._graph, meta.saver_def)
        aliases, restated = _restated(Aliases(self._graph.fork()), options)
        self._entries = {
            variable: entry
            for entry in self._saver.entries
            if (variable := aliases.variable_of(entry.tensor))
        }
        self._saved_as = {variable: entry.name for variable, entry in self._entries.items()}
        tables = [
            routing.with_strategies(aliases, table)
            for table in Discovery(aliases, options).tables
            if self._saved_as.get(table.shards[0].name) in saved
            and needed.isdisjoint(pruning.outermost(each.node or "") for each in table.near_misses)
        ]
        for table in tables:
            self._check_declaration(table)
            self._check_addressing(table)
        stock = self._left_to_stock(aliases, tables, restated, needed)
        self._tables = {table.name: table for table in tables if table not in stock}
        if has_train_op and self._tables:
            self._refuse_training()
        columns = {name for table in self._tables.values() for name in table.columns}
        slots = _static_slots(aliases, stock) - columns - needed if not self._trains else set()
        self.left_out = {self._saved_as[each] for each in columns | slots if each in self._saved_as}
        obsolete = self._saver.leave_out(self._graph, self.left_out)
        self._remove(obsolete)

        self._source, self._graph = self._graph, self._lower(options)
        self._prune(slots)
        self._choose_forms()
        self.static = {*(entry.name for entry in self._saver.entries), *self.as_variables}

    def finish(
        self,
        with_arrays: Mapping[str, Layout],
        with_variables: Mapping[str, Layout],
        declared: Mapping[str, Sequence[Array]],
    ) -> tf.MetaGraphDef:
        """Takes what was written for `as_arrays`, for `as_variables` and for `read_whole`."""
        graph = self._graph.fork()
        trainable = set(map(self._saved_as.get, meta_graph.trainable_variables(self._meta)))
        layouts = {name: with_variables[name] for name in self.as_variables}
        for name in self.as_arrays:
            layout = with_arrays[name]
            layouts[name] = (
                layout if name in trainable else dataclasses.replace(layout, tripwire=None)
            )
        partitions, columns = self._partitions(), {}
        for column in graph.of_type("TfraCompatColumn"):
            if (name := self._name_of(column)) in layouts:
                whole = declared[name][column.attr("shard").i] if name in self.read_whole else None
                own = partitions.get(_variable_of(column))
                columns[column.name] = stock_ops.Column(layouts[name], own, whole)
        others = [*partitions.values(), *(v for e in layouts.values() for v in e.variables())]
        if self._trains:
            # The other meta graphs go on to restore the checkpoints that this one writes.
            others += [e.pools.samples.variable for e in with_variables.values() if e.pools]
        variables = stock_ops.replace_all(graph, columns, others, self._fed())
        self._saver.add(graph, variables)
        # Fetched by name, these would give other values than stock's. Fed, they would be ignored.
        hidden = {tensor.node for tensor in (*self._graph.unfetchable, *self._graph.unfeedable)}
        hidden -= {*self._roots(), *self._saver.roots}
        hidden -= {name for each in variables for name in (each.name, handles.read_name(each))}
        return meta_graph.write(self._meta, graph, variables, hidden)

    def _saved_name(self, table: Table) -> str:
        return self._saved_as[table.shards[0].name]

    def _name_of(self, column: Node) -> str:
        """In the checkpoint. Empty if the Saver leaves it out."""
        return self._saved_as.get(_variable_of(column), "")

    def _read_by(self, op: str) -> dict[str, Table]:
        """By the name of the weights or the slot in the checkpoint."""
        columns = (column_of(self._graph, node.inputs[0]) for node in self._graph.of_type(op))
        return {self._name_of(column): self._tables[table_of(column)] for column in columns}

    # The form of each table

    def _fits_a_variable(self, table: Table) -> bool:
        """Whether its partitions, restored by position, would hold each id's own row."""
        saved = self._saved[self._saved_name(table)].geometry
        return not table.options.storage.is_redis and _geometry(table).stride == saved.stride

    def _left_to_stock(
        self, aliases: Aliases, tables: list[Table], restated: set[str], needed: set[str]
    ) -> list[Table]:
        bounds = IdBounds(aliases.graph, self._fed())

        def can_stay(table: Table) -> bool:
            name = self._saved_name(table)
            if table.options.export_dtype or not self._fits_a_variable(table):
                return False
            if not self._is_complete(name):
                return False
            # Our lookups would not fit a graph's own gradients. Stock's fail on other ids.
            if self._trains and not table.options.negative_ids:
                return True
            mode = ordinary.out_of_range(table, self._saved[name])
            return ordinary.stock_answers_alike(aliases, table, mode, bounds, needed)

        def is_tied(table: Table) -> bool:
            """Whether it may share a lookup with another table. Those are lowered together."""
            lookups = (use for use in uses_of(aliases, table) if is_lookup(aliases.graph, use))
            return not restated.isdisjoint(table.columns) or not all(map(table.holds, lookups))

        staying, tied = list(filter(can_stay, tables)), set(filter(is_tied, tables))
        return staying if tied.issubset(staying) else [each for each in staying if each not in tied]

    def _choose_forms(self) -> None:
        found, whole = (self._read_by(op) for op in _READS)
        read = {**found, **whole}
        # Calls and loops may still pass its handle.
        read.update(
            (self._saved_name(e), e) for e in self._tables.values() if e not in read.values()
        )
        self.as_variables = {
            name
            for name, table in read.items()
            if self._fits_a_variable(table)
            and not (table.options.export_dtype and (name in found or name not in whole))
            # A whole read needs the declared rows in any case, and is refused if there are others.
            and (name in whole or self._is_complete(name))
        }
        others = {name: table for name, table in read.items() if name not in self.as_variables}
        self.as_arrays = {name: table.options.export_dtype for name, table in others.items()}
        self.live = {name for name, table in others.items() if table.options.storage.is_redis}
        self.read_whole = others.keys() & whole

    def _partitions(self) -> dict[str, Variable]:
        """Of the tables in `as_variables`, by the name that each has in the user's graph."""
        found = {}
        for table in self._tables.values():
            for name, shard in table.columns.items():
                if self._saved_as.get(name) not in self.as_variables:
                    continue
                # A ref variable's name gives its value, which something may need.
                is_taken = name in self._graph.nodes and self._graph[name].op != "TfraCompatColumn"
                found[name] = Variable(
                    derived_name(name, "variable") if is_taken else name,
                    tf.as_dtype(table.dtype),
                    table.shards[shard].shape,
                    self._entries[name].name,
                    self._entries[name].shape_and_slice,
                )
        return found

    # What must stay

    def _fed(self) -> set[Tensor]:
        signatures = self._meta.signature_def.values()
        return set(meta_graph.tensors_in(info for s in signatures for info in s.inputs.values()))

    def _signature_nodes(self) -> set[str]:
        signatures = self._meta.signature_def.values()
        infos = [info for s in signatures for info in (*s.inputs.values(), *s.outputs.values())]
        return {tensor.node for tensor in meta_graph.tensors_in(infos)}

    def _roots(self) -> set[str]:
        meta = self._meta
        others = (*meta_graph.named_ops(meta), *meta_graph.asset_nodes(meta))
        return {*self._signature_nodes(), *others}

    # Lowering

    def _check_declaration(self, table: Table) -> None:
        saved = self._saved[self._saved_name(table)]
        declared = (tf.as_dtype(table.dtype).name, table.rows, *table.row_shape)
        if declared != (saved.dtype.name, *saved.shape):
            raise ExportError(
                f"{self._title} declares '{table.name}' as {declared}, but it was saved as "
                f"{(saved.dtype.name, *saved.shape)}"
            )

    def _check_addressing(self, table: Table) -> None:
        """An export goes by id. A further meta graph may be one that stock restores by position."""
        saved = self._saved[self._saved_name(table)].geometry
        reshard = resharding.default_for(table, is_swapped=True)
        is_alike = reshard == resharding.IF_ALIKE and table.strategy == saved.strategy
        if (
            _geometry(table).stride != saved.stride
            and not is_alike
            and reshard not in ("mod", "div")
        ):
            raise ExportError(
                f"{self._title} does not look '{table.name}' up as it was saved, from "
                f"{saved.shards} '{saved.strategy}' partitions. Export it from a Session of its "
                f"own, or set TableOptions(reshard='{saved.strategy}') to give each id its own row"
            )

    def _lower(self, options: Options) -> Graph:
        choices = {}
        for name, table in self._tables.items():
            saved = self._saved[self._saved_name(table)]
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
            f"{self._title} is a training graph, and an export cannot train the table "
            f"'{next(iter(self._tables))}'. Export the graph that predicts or evaluates, and "
            "resume training from a checkpoint"
        )


def _geometry(table: Table) -> Geometry:
    return Geometry(table.rows, len(table.shards), table.strategy)


def _variable_of(column: Node) -> str:
    return column.name.partition("/TfraCompat/")[0]


def _is_slot(column: Node) -> bool:
    return bool(column.attr("shared_name") != column.attr("shard_name"))


def _restated(stock: Aliases, options: Options) -> tuple[Aliases, set[str]]:
    """The graph as lowering will restate it, and the variables that this bears on.

    A transform of all partitions goes by position, so lowering reads a "mod" table whole.
    """

    def by_mod(aliases: Aliases) -> set[str]:
        tables = (routing.with_strategies(aliases, e) for e in Discovery(aliases, options).tables)
        found = (each for each in tables if len(each.shards) > 1 and each.lookup_strategy == "mod")
        return {name for table in found for name in table.columns}

    restated = restating.restate(stock)
    mixed = by_mod(stock) - by_mod(restated.aliases) if restated.variables else ()
    if mixed:
        restated = restating.restate(stock, left_alone=mixed)
    return restated.aliases, restated.variables


def _static_slots(aliases: Aliases, tables: Collection[Table]) -> set[str]:
    """Those of the tables, and the variables that an optimizer's op takes beside the weights."""
    columns = {name for table in tables for name in table.columns}
    return columns.difference(shard.name for table in tables for shard in table.shards) | {
        variable.name
        for variable in aliases.variables.values()
        for use in variable.uses
        if use.direct and use.position > 0 and is_training_op(aliases.graph[use.node])
    }
