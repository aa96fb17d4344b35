"""Makes all restatements, and gives the graph that the planners then take for the user's."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Iterator

from tfra_compat.graph import functions
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import TABLE_DTYPES, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.aliases import Aliases, Variable
from tfra_compat.lowering.discover.tables import Obstacle, is_lookup
from tfra_compat.lowering.restate import dense_steps, side_reads, transforms, zero_rows
from tfra_compat.lowering.restate.calls import Calls
from tfra_compat.lowering.restate.draft import Draft, Shape, Slices
from tfra_compat.lowering.restate.linear import Linear
from tfra_compat.lowering.restate.listings import Listing


@dataclasses.dataclass
class Restated:
    """Attributes are those of `Draft`, and `edits` is its graph."""

    aliases: Aliases
    edits: Graph
    variables: set[str]
    obstacles: list[tuple[str, Obstacle]]

    def hand_over(self, graph: Graph) -> None:
        """Has a fork of the restated graph count these edits among its own."""
        edits = self.edits
        graph.changed.update((name, None) for name in edits.changed if not is_in_body(name))
        graph.retired |= edits.retired
        graph.unfeedable.update(edits.unfeedable)
        graph.unfetchable.update(edits.unfetchable)
        graph.unfetchable_with.update(edits.unfetchable_with)
        graph.never_together.update(edits.never_together)
        graph.run_feeds.update(edits.run_feeds)


def restate(
    aliases: Aliases, running: Container[str] = (), left_alone: Container[str] = ()
) -> Restated:
    """Edits for the sake of any variable that is not `left_alone`."""
    draft = Draft(aliases, running, left_alone)
    moves = transforms.Transforms(draft)
    moves.move_gathers()
    from_calls = _restate_control_flow(draft)
    Linear(draft, moves).follow(from_calls)
    graph = draft.graph
    if draft.variables:
        functions.collapse(graph, set())
        _retire(draft)
        aliases = _follow_variables(draft)
        if side_reads.put_before_updates(draft, aliases):
            aliases = _follow_variables(draft)
    return Restated(aliases, graph, draft.variables, draft.obstacles)


def _restate_control_flow(draft: Draft) -> dict[Tensor, Slices]:
    graph, variables = draft.source, draft.aliases.variables.values()
    if not any(
        node.op == "Merge" or functions.is_call(graph, node) for node in graph.nodes.values()
    ):
        return {}
    shapes = {each.shape for each in variables if any(is_lookup(graph, u) for u in each.uses)}
    made: dict[Tensor, Slices] = {}
    steps: dict[tuple[str, Shape], set[Listing]] = {}
    for variable in variables:
        if not (variable.shape and variable.shape in shapes and variable.dtype in TABLE_DTYPES):
            continue
        for tensor, shape in dict.fromkeys(_gradients(draft, variable)):
            calls = Calls(draft, shape, variable.dtype)
            zeros = zero_rows.ZeroRows(draft, calls, variable.name, shape)
            if graph.dtype(tensor) not in TABLE_DTYPES:
                zeros.drop(tensor)
            elif draft.graph.consumers(tensor) and draft.may_edit(tensor.node, [variable.name]):
                scatters = calls.scatters(tensor)
                for scatter in scatters or ():
                    zeros.drop(scatter.inputs[1])
                if scatters:
                    draft.record_edit(tensor.node, [variable.name])
                    calls.convert(tensor)
                    _bypass_returned_handles(draft, variable)
            made.update(calls.made)
            for name, listing in zeros.steps:
                steps.setdefault((name, shape), set()).add(listing)
    for (name, shape), listings in steps.items():
        dense_steps.add_dense_step(draft, name, shape, listings)
    return made


def _bypass_returned_handles(draft: Draft, variable: Variable) -> None:
    """A function with a loop returns the variable, whose shape its gradient then asks for."""
    graph, handle = draft.graph, Tensor(variable.name)
    for use in variable.uses:
        if use.direct and graph[use.node].op == "_Retval":
            result = functions.result_of(graph[use.node])
            call = graph[result]
            if call.op.endswith("PartitionedCall") and handle in call.inputs:
                for user, position in graph.consumers(result):
                    graph.relay(user.name, position, handle)


def _gradients(draft: Draft, variable: Variable) -> Iterator[tuple[Tensor, Shape]]:
    """The ids and the dense outputs of calls that its updates take, each with its full shape."""
    graph = draft.source
    updates = [graph[use.node] for use in variable.uses if use.direct and not is_in_body(use.node)]
    named = [graph.named_inputs(each) for each in updates if not functions.is_call(graph, each)]
    sparse = [each for each in named if "indices" in each]
    yield from ((each["indices"], variable.shape) for each in sparse if len(each) > 2)

    def dense(tensors: Iterable[Tensor], shape: Shape) -> Iterator[tuple[Tensor, Shape]]:
        for each in tensors:
            known = graph.shape(each)
            fits = known.rank == len(shape) and known.is_compatible_with(shape)
            if fits and each not in draft.aliases.of and graph.dtype(each) == variable.dtype:
                yield each, shape

    def operands(item: tuple[Tensor, Shape]) -> Iterator[tuple[Tensor, Shape]]:
        node, (tensor, shape) = graph[item[0]], item
        if node.op == "IdentityN":
            return dense([node.inputs[tensor.port]], shape)
        if node.op == "Slice" and graph[node.inputs[1]].op == "ConcatOffset":
            whole = draft.shape(node.inputs[0])
            return dense(node.inputs[:1] if whole else (), whole or ())
        return dense(node.inputs if node.op in ELEMENTWISE else (), shape)

    inputs = (tensor for each in named if "indices" not in each for tensor in each.values())
    for tensor, shape in walk(dense(inputs, variable.shape), operands):
        if graph[tensor].op == "UnsortedSegmentSum":
            yield graph[tensor].inputs[1], shape
        elif functions.is_call(graph, graph[tensor]) and draft.shape(tensor):
            yield tensor, shape


def _retire(draft: Draft) -> None:
    graph, idle = draft.graph, set(draft.superseded)
    pending = list(idle)
    while pending:
        name = pending.pop()
        if name in idle and any(user.name not in idle for user in graph.users(name)):
            idle.remove(name)
            pending += [*(each.node for each in graph[name].inputs), *graph[name].controls]
    for name in sorted(draft.superseded):
        graph.bypass(name, transforms.REASON)
    graph.retired |= idle


def _follow_variables(draft: Draft) -> Aliases:
    """The bodies are expanded again, from the functions that they have become."""
    source, edits = draft.source, draft.graph
    graph = source.fork()
    graph.hints, graph.functions = edits.hints, edits.functions
    graph.remove([name for name in reversed(graph.nodes) if is_in_body(name)])
    for name in edits.changed:
        if not is_in_body(name):
            graph.load(edits[name])
    return Aliases(graph.fork(), idle=edits.retired)
