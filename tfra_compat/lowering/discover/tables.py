"""Discovery: which variables are looked up by row, and their partitions and slots."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tfra_compat.graph import constants, families, marks
from tfra_compat.graph.families import ELEMENTWISE, is_training_op
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.discover import followers, mirrors
from tfra_compat.lowering.discover.aliases import Aliases, Use, Variable
from tfra_compat.options import Options, TableOptions

_PART = re.compile(r"(.+)/part_(0|[1-9]\d*)")
_REARRANGING = ELEMENTWISE | set(
    "ConcatV2 Pad Reshape Slice Split SplitV StridedSlice Transpose".split()
)


class Obstacle(NamedTuple):
    """Why a table must stay static, and the node at fault if there is one."""

    reason: str
    node: str | None = None


class StorageObstacle(Obstacle):
    """One that a table in memory would not have."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    name: str
    shards: list[Variable]
    options: TableOptions
    # The shard of each of its variables: the weights, then the slots.
    columns: dict[str, int]
    # For the columns of a distribution strategy's further copies, the weights of that copy.
    mirrors: dict[str, Variable]
    # Ops that amount to a lookup, in a form that no table can serve.
    near_misses: tuple[Obstacle, ...]
    strategy: str = "div"
    # The strategy that all its lookups use. Empty if some lookup may mean a row's position, and
    # not its id. None if only `tfra_compat.table()` addresses it.
    lookup_strategy: str | None = ""

    @property
    def dtype(self) -> int:
        return self.shards[0].dtype

    @property
    def rows(self) -> int:
        return sum(shard.shape[0] for shard in self.shards)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shards[0].shape[1:]

    def weights_of(self, column: str) -> Variable:
        """The weights that the column is stored with."""
        return self.mirrors.get(column, self.shards[self.columns[column]])

    def stored_name(self, column: str) -> str:
        """What other processes know it by, however many partitions they give it."""
        weights = self.weights_of(column)
        name = weights.shared_name
        if self.name != self.shards[0].name and (named := _PART.match(name)):
            name = named[1] + name[named.end() :]
        return f"{weights.container}//{name}" if weights.container else name

    def holds(self, use: Use) -> bool:
        return all(part in self.columns for part in use.parts)


def uses_of(aliases: Aliases, table: Table) -> list[Use]:
    """Of its weights and its slots."""
    variables = (aliases.variables[name] for name in table.columns)
    return list(dict.fromkeys(use for variable in variables for use in variable.uses))


def whole_name(variable: str) -> str:
    """The name under which a checkpoint has a variable, which may be a partition."""
    named = _PART.fullmatch(variable)
    return named[1] if named else variable


def is_lookup(graph: Graph, use: Use) -> bool:
    node = graph[use.node]
    if use.position != 0 or node.op not in families.LOOKUP_OPS or node.attr("batch_dims").i != 0:
        return False
    # It reads zeros for the ids beyond the declared rows, where a table has rows.
    if node.attr("bad_indices_policy").s == b"IGNORE":
        return False
    if node.op == "GatherV2":
        return constants.integer(graph, node.inputs[2]) == 0
    return len(use.parts) == 1 or node.op != "GatherNd"


class Discovery:
    """The tables of a graph, and the lookup calls that reach no variable."""

    def __init__(self, aliases: Aliases, options: Options) -> None:
        self._aliases, self._graph = aliases, aliases.graph
        self.stray_lookups: list[Node] = []
        obstacles = collections.defaultdict(list)
        near_misses = self._indirect_lookups(), self._one_hot_lookups(), self._negative_axes()
        for name, obstacle in itertools.chain(*near_misses):
            obstacles[name].append(obstacle)
        primaries = mirrors.primaries(aliases)
        looked_up = [
            primaries.get(variable.name, variable)
            for variable in aliases.variables.values()
            if marks.EXPORTED not in variable.node.attrs
            and (variable.name in obstacles or any(map(self._is_by_row, variable.uses)))
        ]
        self._leaders = followers.leaders(aliases, looked_up)
        looked_up = [aliases.variables[self._leaders.get(e.name, e.name)] for e in looked_up]
        groups = dict(map(self._partitions, looked_up))
        weights = {shard.name: shard for shards in groups.values() for shard in shards}
        slots = {slot: of for slot, of in self._slots(weights).items() if slot not in primaries}
        self.tables: list[Table] = []
        for name, shards in groups.items():
            if shards[0].name in slots:
                continue
            columns = {shard.name: number for number, shard in enumerate(shards)}
            columns.update({slot: columns[of] for slot, of in slots.items() if of in columns})
            copies = mirrors.weights_of_copies(aliases, primaries, shards, columns)
            columns.update({copy: columns[primaries[copy].name] for copy in copies})
            misses = tuple(each for column in columns for each in obstacles[column])
            self.tables.append(
                Table(name, shards, options.for_table(name), columns, copies, misses)
            )

    def _is_by_row(self, use: Use) -> bool:
        is_call = self._graph[use.node].op == "TfraCompatTableCall"
        return is_call or is_lookup(self._graph, use)

    def _partitions(self, variable: Variable) -> tuple[str, list[Variable]]:
        """The whole variable's name and parts, if they are split as a partitioner splits rows."""
        named = _PART.fullmatch(variable.name)
        parts: list[Variable] = []
        while named and (part := self._aliases.variables.get(f"{named[1]}/part_{len(parts)}")):
            parts.append(part)
        if named and variable in parts and all(part.shape for part in parts):
            short, extra = divmod(sum(part.shape[0] for part in parts), len(parts))
            if all(
                part.dtype == variable.dtype
                and part.shape == (short + (number < extra), *variable.shape[1:])
                for number, part in enumerate(parts)
            ):
                return named[1], parts
        return variable.name, [variable]

    def _slots(self, weights: dict[str, Variable]) -> dict[str, str]:
        """The variable that each slot belongs to."""
        slots = {}
        for variable in self._aliases.variables.values():
            owners = (weights[name] for name in self._possible_owners(variable) if name in weights)
            for owner in owners:
                alike = (owner.shape, owner.dtype) == (variable.shape, variable.dtype)
                if owner is not variable and alike and owner.node.device == variable.node.device:
                    slots[variable.name] = owner.name
                    break
        slots.update(self._leaders)
        return {slot: owner for slot, owner in slots.items() if owner not in slots}

    def _possible_owners(self, variable: Variable) -> Iterator[str | None]:
        nodes = [(self._graph[use.node], use) for use in variable.uses]
        for node, use in nodes:
            if use.direct and use.position > 0 and is_training_op(node):
                yield self._aliases.variable_of(node.inputs[0])
        # What is looked up or optimised in its own right is no slot, whatever its name.
        if any(
            use.position == 0 and (marks.strategy_of(node) or (use.direct and "Apply" in node.op))
            for node, use in nodes
        ):
            return
        # Optimizers name a slot <any scope>/<its variable>/<its kind>, and colocate the two.
        words = variable.name.split("/")[:-1]
        yield from ("/".join(words[start:]) for start in range(len(words)))
        yield from variable.node.colocation()

    def _indirect_lookups(self) -> Iterator[tuple[str, Obstacle]]:
        graph = self._graph
        for lookup in graph.of_type(*families.LOOKUP_OPS):
            params = lookup.inputs[0]
            # A plain gather may be on any tensor, so only a join of variables makes it a lookup.
            joined = graph[graph.skip_identities(params)]
            of_variables = joined.op == "ConcatV2" and joined.inputs[0] in self._aliases.of
            if params in self._aliases.of or not (marks.strategy_of(lookup) or of_variables):
                continue
            sources = list(self._sources(params, graph.shape(params).rank, set()))
            if not sources and not of_variables:
                self.stray_lookups.append(lookup)
            for name, reader in sources:
                if name is not None and not self._is_side_read(name, reader):
                    reason = (
                        f"{graph.describe(reader)} transforms all of it before the lookup. "
                        "Apply that to the rows after the lookup"
                    )
                    yield name, Obstacle(reason, reader)

    def _is_side_read(self, variable: str, reader: str) -> bool:
        """Whether it has true lookups too, and no training depends on this read of all its rows."""
        graph = self._graph
        return any(map(self._is_by_row, self._aliases.variables[variable].uses)) and not any(
            is_training_op(graph[name]) for name in graph.descendants([reader])
        )

    def _sources(
        self, tensor: Tensor, rank: int | None, seen: set[str]
    ) -> Iterator[tuple[str | None, str]]:
        """The variables behind a lookup's params and their readers. None for another lookup."""
        node = self._graph[tensor]
        if marks.strategy_of(node) or node.op == "ParallelDynamicStitch":
            yield None, node.name
        elif node.op in _REARRANGING and node.name not in seen:
            seen.add(node.name)
            for source in node.inputs:
                if source not in self._aliases.of:
                    yield from self._sources(source, rank, seen)
                    continue
                for part in self._aliases.of[source].parts:
                    if rank in (None, len(self._aliases.variables[part].shape)):
                        yield part, node.name

    def _one_hot_lookups(self) -> Iterator[tuple[str, Obstacle]]:
        graph = self._graph
        for node in graph.of_type("MatMul", "BatchMatMulV2"):
            left, right = graph[node.inputs[0]], node.inputs[1]
            while left.op in ("Cast", "Identity", "Reshape"):
                left = graph[left.inputs[0]]
            if left.op == "OneHot" and right in self._aliases.of:
                reason = (
                    f"{graph.describe(node.name)} multiplies all of it by a one-hot matrix. "
                    "tf.nn.embedding_lookup gives the same rows"
                )
                for part in self._aliases.of[right].parts:
                    yield part, Obstacle(reason, node.name)

    def _negative_axes(self) -> Iterator[tuple[str, Obstacle]]:
        """Beside a true lookup, such a gather is judged as any other read of the whole table."""
        graph = self._graph
        for node in graph.of_type("GatherV2"):
            alias, axis = (
                self._aliases.of.get(node.inputs[0]),
                constants.integer(graph, node.inputs[2]),
            )
            for part in alias.parts if alias and axis else ():
                variable = self._aliases.variables[part]
                if axis == -len(variable.shape) and not any(map(self._is_by_row, variable.uses)):
                    reason = (
                        f"{graph.describe(node.name)} looks it up with axis={axis}, which has a "
                        "dense gradient. axis=0 gives the same rows"
                    )
                    yield part, Obstacle(reason, node.name)
