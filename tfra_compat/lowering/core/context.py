"""The state of one lowering, which every pass takes. It gives the handle behind any alias."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tfra_compat.checkpoints.key_fields import KeyField
from tfra_compat.checkpoints.value_fields import ValueField
from tfra_compat.graph import accesses, families, functions
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import INT32, Node, Tensor
from tfra_compat.graph.order import CONTROL
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.outlook import Outlook
from tfra_compat.lowering.core.plans import Choice, Plan, Restore, Stored
from tfra_compat.lowering.datasets.carrying import Carrier
from tfra_compat.lowering.datasets.pipelines import Pipelines
from tfra_compat.lowering.discover.aliases import Aliases, Kind
from tfra_compat.lowering.discover.tables import Obstacle, Table
from tfra_compat.options import Options


class Context:
    """Passes match on `source`, the user's graph, and edit `graph`.

    Attributes:
      decided: By name, the tables whose choice a running Session or a checkpoint has fixed.
      running: The nodes that a Session already runs, which can no longer change.
      regrouped: The tensors that hold whole hashes under their stock names.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        decided: Mapping[str, Choice] | None = None,
        running: Mapping[str, Node] | None = None,
        regrouped: Collection[Tensor] = (),
        outlook: Outlook | None = None,
    ) -> None:
        self.options, self.outlook = options, outlook or Outlook()
        self.decided, self.running, self.regrouped = decided or {}, running or {}, set(regrouped)
        self.start_from(Aliases(graph.fork()))
        # By table name, for all tables and for the swapped ones.
        self.plans: dict[str, Plan] = {}
        self.swapped: dict[str, Table] = {}
        # The swapped tables that get whole hashes. For the others, why not, if they have buckets.
        self.wide: set[str] = set()
        self.why_buckets: dict[str, str] = {}
        self.key_fields: dict[str, frozenset[KeyField]] = {}
        # The swapped tables that the graph updates, and those whose ids it takes from a
        # vocabulary or from boundaries, so that no hash can be behind them.
        self.trained: set[str] = set()
        self.listed_ids: set[str] = set()
        # The ops of `keys_of`, with their tables, and the fields that the graph shows for those.
        self.key_calls: dict[str, str] = {}
        self.value_fields: dict[str, list[ValueField]] = {}
        # Keys, and the stock ids that are negative in just the same places.
        self.same_sign: dict[Tensor, Tensor] = {}
        self.stray_lookups: list[Node] = []
        self.restores: list[Restore] = []
        # By SaveV2 or RestoreV2 op, the swapped tables' parts in it. One pass edits it for all.
        self.stored: dict[str, list[Stored]] = {}
        # Why no Session may run the graph.
        self.errors: list[str] = []
        # By variable, for all tables and for the swapped ones.
        self.looked_up: dict[str, Table] = {}
        self.tables: dict[str, Table] = {}
        self.pools: dict[str, Tensor] = {}
        self._roots: dict[str, Tensor] = {}
        self._handles: dict[Tensor, list[Tensor]] = {}
        # The nodes that take a handle into a branch or a loop, or make it wait.
        self.carriers: set[str] = set()
        # The whole reads that calls are given in place of a value.
        self.arguments: set[Tensor] = set()

    def start_from(self, aliases: Aliases) -> None:
        """Takes their graph for the user's. Nothing may have been edited yet."""
        self.aliases, self.source = aliases, aliases.graph
        self.graph = self.source.fork()
        self.datasets = Carrier(Pipelines(self.graph, self.running))
        self.graph.order.handles_of = self._handles_to_wait_for

    @property
    def all_tables(self) -> list[Table]:
        return [plan.table for plan in self.plans.values()]

    def create(self, table: Table) -> None:
        """Turns the table's variables into columns."""
        self.swapped[table.name] = table
        for name, shard in table.columns.items():
            variable = self.aliases.variables[name]
            node = variable.node
            if node.op != "VarHandleOp":
                node = node._replace(name=derived_name(name, "column"))
            self.tables[name] = table
            self._roots[name] = self.graph.replace(
                node,
                "TfraCompatColumn",
                container=table.weights_of(name).container,
                shared_name=variable.shared_name,
                shard_name=table.weights_of(name).shared_name,
                table_name=table.name,
                dtype=table.dtype,
                row_shape=table.row_shape,
                declared_rows=table.rows,
                shards=len(table.shards),
                shard=shard,
                strategy=table.strategy,
                wide=False,
                negative_ids=table.options.negative_ids,
                storage=str(table.options.storage),
                stored_name=table.stored_name(name),
                admit_after=table.options.admit_after or 1,
                expire_after_steps=table.options.expire_after_steps or 0,
                max_rows=table.options.max_rows or 0,
                evict=table.options.evict if table.options.max_rows else "",
            )

    def take_over(self, op: str, part: Stored) -> None:
        self.stored.setdefault(op, []).append(part)

    def table_of(self, handle: Tensor) -> Table:
        """The table behind any handle of the lowered graph."""
        return self.swapped[accesses.table_of(accesses.column_of(self.graph, handle))]

    def why_static(self, table: Table) -> str:
        return self.plans[table.name].obstacles[0].reason

    def root(self, variable: str) -> Tensor:
        return self._roots[variable]

    def device(self, variable: str) -> str:
        """A slot is where its weights are."""
        table = self.tables.get(variable)
        return (
            table.weights_of(variable) if table else self.aliases.variables[variable]
        ).node.device

    def handle(self, alias: Tensor) -> Tensor:
        [handle] = self.handles(alias)
        return handle

    def handles(self, alias: Tensor) -> list[Tensor]:
        """A handle per part, in the same branch or loop as `alias` and ready no sooner."""
        if self.aliases.of[alias].kind is Kind.HANDLE:
            return [alias]
        if alias not in self._handles:
            self._handles[alias] = self._make_handles(alias)
            table = self.tables[self.aliases.of[alias].parts[0]]
            self.graph.unfeedable[alias] = f"it is the value of the swapped table '{table.name}'"
        return self._handles[alias]

    def _handles_to_wait_for(self, edge: Tensor) -> list[Tensor] | None:
        alias = edge._replace(port=0) if edge.port == CONTROL else edge
        if not self.is_swapped(alias) or self.aliases.of[alias].kind is Kind.HANDLE:
            return None
        is_whole_loop = edge.port == CONTROL and functions.is_loop(self.source[alias])
        return None if is_whole_loop else self.handles(alias)

    def _make_handles(self, alias: Tensor) -> list[Tensor]:
        node, graph = self.source[alias], self.graph
        if node.name in self._roots:
            return [self._roots[node.name]]
        waits: tuple[str, ...]
        if functions.is_loop(node):
            sources, waits = node.inputs[alias.port : alias.port + 1], (node.name,)
        elif node.op == "ConcatV2":
            sources = node.inputs[:-1]
            # The axis is a constant, which may carry the control edges.
            waits = (*node.controls, *self._controls_behind(node.inputs[-1]))
        else:
            sources = node.inputs[:1]
            waits = (self.effect_name(node),) if self._is_ref_effect(node) else node.controls
        given = [handle for source in sources for handle in self.handles(source)]
        if not families.is_entrance(node) and not waits:
            return given
        made = []
        for number, (part, handle) in enumerate(zip(self.aliases.of[alias].parts, given)):
            if families.is_entrance(node):
                name, device = derived_name(node.name, f"handle_{number}"), self.device(part)
                made.append(accesses.carry(graph, node, alias.port, handle, name, device))
            else:
                role = f"handle_{alias.port}_{number}"
                made.append(graph.add(node, role, "Identity", handle, device=self.device(part)))
                graph.wait_for(made[-1].node, waits)
        self.carriers.update(each.node for each in made if graph[each].op != "_Arg")
        return made

    def _controls_behind(self, constant: Tensor) -> list[str]:
        names = walk([constant.node], lambda name: [e.node for e in self.source[name].inputs])
        return [each for name in names for each in self.source[name].controls]

    def _is_ref_effect(self, node: Node) -> bool:
        alias = self.aliases.of.get(Tensor(node.name))
        passes_on = node.op.startswith("Ref") or node.name in self.aliases.variables
        return alias is not None and alias.kind is Kind.REF and not passes_on

    def effect_name(self, node: Node) -> str:
        """The node that does the work of `node`, whose own name may have to give a value."""
        return derived_name(node.name, "effect") if self._is_ref_effect(node) else node.name

    def replace_effect(self, node: Node, op: str, *inputs: Any, **attrs: Any) -> str:
        """Replaces an op that changes a variable."""
        renamed = node._replace(name=self.effect_name(node))
        return self.graph.replace(renamed, op, *inputs, **attrs).node

    def update(
        self, node: Node, rule: str, columns: Iterable[Tensor], *inputs: Any, **attrs: Any
    ) -> str:
        """Replaces it by a rule of kernels/table/rules.h. `inputs`: ids, operands and scalars."""
        handles = list(map(self.handle, columns))
        return self.replace_effect(node, "TfraCompatUpdate", handles, *inputs, rule=rule, **attrs)

    def refuse(self, node: Node, message: str) -> None:
        if self._is_ref_effect(node):
            node = node._replace(name=self.effect_name(node))
        # It must not wait for a whole table to be read, which may fail for another reason.
        inputs = [self.handles(each)[0] if self.is_swapped(each) else each for each in node.inputs]
        self.graph.refuse(node._replace(inputs=tuple(inputs)), message)

    def refuse_late_uses(self, refusals: Iterable[tuple[Table, Obstacle]]) -> None:
        """For the obstacles of tables that are decided, and so cannot stay static."""
        for table, (reason, node) in refusals:
            if node and node not in self.running:
                message = (
                    f"the table '{table.name}' was swapped before this op was added to the graph: "
                    f"{reason}. Build the whole graph before the first run, or keep the table "
                    f"static with exclude={re.escape(table.name)!r}"
                )
                self.refuse(self.graph[node], message)

    def is_swapped(self, tensor: Tensor) -> bool:
        alias = self.aliases.of.get(tensor)
        return alias is not None and all(part in self.tables for part in alias.parts)

    def read(self, near: Node, role: str, op: str, variable: str, *inputs: Any) -> Tensor:
        """Adds an op that gives rows of `variable`, beside that variable."""
        table = self.tables[variable]
        attrs = {"dtype": table.dtype, "row_shape": table.row_shape}
        return self.graph.add(near, role, op, *inputs, device=self.device(variable), **attrs)

    def written_rows(self, near: Node, role: str, alias: Tensor) -> Tensor:
        handles = self.handles(alias)
        rows = [
            self.read(near, f"{role}_{number}", "TfraCompatReadWrittenRows", part, handle)
            for number, (part, handle) in enumerate(zip(self.aliases.of[alias].parts, handles))
        ]
        return self.join(near, role, rows, handles[0])

    def join(self, near: Node, role: str, tensors: list[Tensor], frame: Tensor) -> Tensor:
        """Concatenates along the first axis."""
        if len(tensors) == 1:
            return tensors[0]
        axis = self.graph.add_constant(near, f"{role}/axis", 0, INT32, frame)
        return self.graph.add(near, role, "ConcatV2", tensors, axis)

    def values(self) -> list[Tensor]:
        """The aliases of swapped tables that are not handles."""
        return [
            tensor
            for tensor, alias in self.aliases.of.items()
            if alias.kind is not Kind.HANDLE and self.is_swapped(tensor)
        ]
