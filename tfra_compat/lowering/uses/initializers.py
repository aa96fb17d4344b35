"""Lowers assignments to a whole variable.

A random or constant value is not computed at the declared shape. Its generator is cloned with a
small one, the pool, and the table draws rows from that. Any other value fills the base rows.
"""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections.abc import Hashable, Iterator

import numpy as np

from tfra_compat.graph import constants
from tfra_compat.graph.families import ASSIGNS, ELEMENTWISE
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses import initial_copies, restoring

# A table of at most this many elements keeps its whole initial value.
_SMALL = 1 << 16
_MAX_POOL_BITS = 24
# Each takes its shape first, and draws every element on its own.
_GENERATORS = frozenset(
    [
        "RandomStandardNormal",
        "RandomUniform",
        "TruncatedNormal",
        "StatelessRandomNormal",
        "StatelessRandomNormalV2",
        "StatelessRandomUniform",
        "StatelessRandomUniformV2",
        "StatelessTruncatedNormal",
        "StatelessTruncatedNormalV2",
    ]
)
_SELECTING = frozenset({"Reshape", "Slice", "Split", "SplitV", "StridedSlice", "Transpose"})


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    # Partitions and mirrors that are initialised alike share a pool, so a row starts alike in all.
    pools: dict[Hashable, Tensor] = {}
    found = (initial_copies.find(context, table, each) for each in table.columns)
    copies = list(filter(None, found)) if table.options.storage == "memory" else []
    for each in copies:
        inside = [use for use in uses if use.node.partition("|")[0] in each.nodes]
        retire = functools.partial(initial_copies.retire, context, table, each)
        yield Rewrite(inside, retire, keeps_order=True)
    copying = {node.name: (node, each.source) for each in copies for node in each.assigns}
    assigns = [use for use in uses if use.direct and context.source[use.node].op in ASSIGNS]
    for use in assigns:
        if use.node not in copying:
            node = context.source[use.node]
            yield Rewrite([use], functools.partial(lower, context, table, node, pools))
    for use in assigns:
        if use.node in copying:
            arguments = (context, table, *copying[use.node], pools)
            yield Rewrite([use], functools.partial(_lower_copy, *arguments))


def _lower_copy(
    context: Context, table: Table, assign: Node, source: str, pools: dict[Hashable, Tensor]
) -> None:
    if restoring.take_over_copy(context, table, assign, source):
        return
    lower(context, table, assign, pools, like=source)
    initial_copies.then_copy(context, assign, source)


def _whole_name(variable: str) -> str:
    return re.sub(r"/(part|replica)_\d+(?=/|$)", "", variable)


def _selected_from(node: Node) -> Tensor:
    return node.inputs[1 if node.op == "Split" else 0]


class _Recipe:
    """An expression whose elements are all drawn alike."""

    def __init__(self, graph: Graph, value: Tensor) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        # Equal for expressions that give the same distribution. None if it is no recipe.
        self.signature = self._parse(value)
        self.generators = [node.name for node in self.nodes if node.op in _GENERATORS]
        # Two slices of one draw are independent, and in a pool they would be the same values.
        is_reused = len(set(self.generators)) < len(self.generators)
        if is_reused and any(node.op in _SELECTING for node in self.nodes):
            self.signature = None

    def _parse(self, tensor: Tensor) -> Hashable | None:
        graph, node = self.graph, self.graph[tensor]
        self.nodes.append(node)
        if node.op in _GENERATORS:
            return node.op
        if node.op == "Const":
            value = constants.uniform_value(node)
            return None if value is None else value.tobytes()
        if node.op == "Fill":
            return self._scalar(node.inputs[1])
        if node.op in _SELECTING or node.op == "Identity":
            return self._parse(_selected_from(node))
        if node.op not in ELEMENTWISE or node.op == "Select":
            return None
        operands = []
        for each in node.inputs:
            if graph.shape(each).rank == 0:
                operands.append(self._scalar(each))
            # A broadcast operand would repeat its values.
            elif graph.shape(each).is_fully_defined() and graph.shape(each) == graph.shape(tensor):
                operands.append(self._parse(each))
            else:
                return None
        return None if None in operands or graph.shape(tensor).rank == 0 else (node.op, *operands)

    def _scalar(self, tensor: Tensor) -> Hashable:
        node = self.graph[tensor]
        if node.op in ELEMENTWISE:
            return (node.op, *map(self._scalar, node.inputs))
        value = constants.value_of(self.graph, tensor)
        return tensor if value is None else value.tobytes()


def _is_private(context: Context, recipe: _Recipe, variable: str, ignored: str) -> bool:
    """Whether only this variable's partitions see the random values, which a pool changes."""
    graph = context.source

    def is_end(node: Node) -> bool:
        return node.op not in ELEMENTWISE | _SELECTING | _GENERATORS

    ends = [graph[name] for name in graph.descendants(recipe.generators, stop=is_end)]
    return all(
        node.op in ASSIGNS
        and _whole_name(context.aliases.variable_of(node.inputs[0]) or "") == _whole_name(variable)
        for node in filter(is_end, ends)
        if node.name != ignored and node.name.partition("|")[0] not in context.graph.retired
    )


def _pool_size(table: Table) -> int:
    """Enough for a row not to repeat a sample, and for no two rows to be alike."""
    width = math.prod(table.row_shape)
    wanted = max(min(table.rows * width, _SMALL), width, math.isqrt(2 * table.rows) + 1)
    return 1 << min((wanted - 1).bit_length(), _MAX_POOL_BITS)


def _sample(
    graph: Graph,
    assign: Node,
    tensor: Tensor,
    size: int,
    made: dict[Tensor, Tensor],
    seed: int | None = None,
) -> Tensor:
    """Clones a recipe so that it gives a vector: `size` values if it is random, or else one.

    With a `seed`, they are the same in every run and process.
    """
    node = graph[tensor]
    if tensor in made:
        return made[tensor]
    if node.op in _SELECTING:
        return _sample(graph, assign, _selected_from(node), size, made, seed)
    made[tensor] = tensor
    role = f"pool_{len(made)}"
    if node.op == "Const":
        value = np.array([constants.uniform_value(node)])
        made[tensor] = graph.add_constant(assign, role, value, graph.dtype(tensor))
        graph.wait_for(made[tensor].node, node.controls)
    elif node.op in _GENERATORS and seed is not None:
        kinds = ("RandomUniform", "TruncatedNormal")
        op = "Stateless" + next((each for each in kinds if each in node.op), "RandomNormal")
        shape = graph.add_constant(assign, f"{role}/shape", [size], INT64)
        seeds = graph.add_constant(assign, f"{role}/seed", [seed, len(made)], INT64)
        made[tensor] = graph.add(assign, role, op, shape, seeds, dtype=graph.dtype(tensor))
    elif node.op == "Fill" or node.op in _GENERATORS:
        count = 1 if node.op == "Fill" else size
        shape = graph.add_constant(assign, f"{role}/shape", [count], graph.dtype(node.inputs[0]))
        graph.wait_for(shape.node, graph[node.inputs[0]].controls)
        made[tensor] = graph.put(node.renamed(derived_name(assign.name, role)).with_input(0, shape))
    else:
        inputs = tuple(
            each if graph.shape(each).rank == 0 else _sample(graph, assign, each, size, made, seed)
            for each in node.inputs
        )
        clone = node.renamed(derived_name(assign.name, role))
        made[tensor] = graph.put(clone._replace(inputs=inputs))
    return made[tensor]


def seeded_pool(graph: Graph, table: Table, assign: Node) -> tuple[Hashable, Tensor] | None:
    """Adds a pool of what a variable's initializer assigns, if that is random or constant.

    It is the same in every run. Variables that can share it get equal keys.
    """
    target, value = assign.inputs
    recipe, name = _Recipe(graph, value), _whole_name(target.node)
    if recipe.signature is None or graph.shape(value) != table.weights_of(target.node).shape:
        return None
    seed = zlib.crc32(name.encode())
    return (name, recipe.signature), _sample(graph, assign, value, _pool_size(table), {}, seed)


def use_common_pool(context: Context, table: Table, assign: Node, value: Tensor | None) -> None:
    """Gives restores a pool of `value` that the copies on all workers make alike.

    A restore skips the broadcast of the chief's pool, and a worker may restore on its own.
    """
    source, variable = context.source, assign.inputs[0].node
    context.pools.pop(variable, None)
    shape = context.aliases.variables[variable].shape
    if value and source.shape(value) == shape and _Recipe(source, value).signature is not None:
        near = assign._replace(name=derived_name(assign.name, "common"))
        seed = zlib.crc32(_whole_name(variable).encode())
        context.pools[variable] = _sample(context.graph, near, value, _pool_size(table), {}, seed)


def lower(
    context: Context,
    table: Table,
    assign: Node,
    pools: dict[Hashable, Tensor],
    also_read_by: str = "",
    like: str = "",
) -> None:
    """`also_read_by` names a reader of the value that the caller does away with.

    `like` is the variable whose initial value it is, if that is another.
    """
    graph = context.graph
    target, value = assign.inputs
    handle, variable = context.handle(target), context.aliases.of[target].parts[0]
    recipe = _Recipe(context.source, value)
    shape = context.aliases.variables[variable].shape
    if (
        recipe.signature is None
        or context.source.shape(value) != shape
        or not _is_private(context, recipe, like or variable, also_read_by)
    ):
        context.replace_effect(assign, "TfraCompatAssign", handle, value)
        return

    # Only a variable's own initializer, outside any control flow, shares its pool.
    is_initializer = target == Tensor(variable) and variable not in context.pools
    key = (_whole_name(like or variable), recipe.signature) if is_initializer else assign.name
    if key not in pools:
        pools[key] = _sample(graph, assign, value, _pool_size(table), {})
    if is_initializer:
        context.pools[variable] = pools[key]
    is_small = recipe.generators and table.rows * math.prod(table.row_shape) <= _SMALL

    # Variable.load feeds the initial value.
    nothing = graph.add_constant(assign, "nothing", [], table.dtype, handle)
    fed = graph.add(assign, "fed", "PlaceholderWithDefault", nothing, shape=None)
    graph.feed_aliases.setdefault(value, []).append(fed)
    for node in recipe.nodes[1:]:
        graph.bypass(node.name, f"the swapped table '{table.name}' draws its rows from a pool")
    for name in recipe.generators:
        graph.skip(name)
    inputs = (handle, pools[key], fed, [value] if is_small else [])
    context.replace_effect(assign, "TfraCompatInitialize", *inputs)
