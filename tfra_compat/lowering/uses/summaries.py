"""Lets summaries describe the rows that were written, instead of reading a table whole.

The ops between the table and a summary are cloned, so their own names keep their stock values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from tfra_compat.graph import constants, functions, marks
from tfra_compat.graph.families import ELEMENTWISE
from tfra_compat.graph.graph import Graph, derived_name, enclosing_calls, is_in_body
from tfra_compat.graph.nodes import FLOAT, INT32, Node, Tensor
from tfra_compat.graph.patterns import match
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table, is_lookup

_SUMMARIES = frozenset({"HistogramSummary", "ScalarSummary"})
_REDUCTIONS = frozenset({"EuclideanNorm", "L2Loss", "Max", "Mean", "Min", "Sum"})
_ZERO_FRACTION = ("RealDiv", ("Cast", ("Sub", "size", "nonzero")), ("Cast", "size"))


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    graph = context.source
    reads = [use for use in uses if not use.direct and table.holds(use)]
    if not reads:
        return
    all_uses = [use for shard in table.shards for use in shard.uses]
    lookups = [use.node for use in all_uses if is_lookup(graph, use)]
    # A statistic that meets looked-up rows is part of the model, whoever consumes it.
    model = graph.descendants(lookups, stop=_is_summary)
    for use in reads:
        node = graph[use.node]
        downstream = graph.descendants([node.name], stop=_is_summary)
        skipped = _ends_in(graph, downstream, _is_skipped)
        if not (skipped or _ends_in(graph, downstream, _is_summary)):
            continue
        if not model.isdisjoint(downstream):
            continue
        fraction = _match_zero_fraction(context, use)
        if skipped and (fraction or _suits_any_rows(context, use, downstream)):
            # Nothing runs it, and this replica must decide as the one that has the summary.
            yield Rewrite([use], lambda: None)
        elif fraction:
            yield Rewrite([use], functools.partial(_lower_zero_fraction, context, *fraction))
        elif _suits_any_rows(context, use, downstream):
            yield Rewrite([use], functools.partial(_lower_read, context, node, use.position))


def _is_summary(node: Node) -> bool:
    return node.op in _SUMMARIES


def _is_skipped(node: Node) -> bool:
    return marks.SUMMARY_SKIPPED in node.attrs


def _ends_in(graph: Graph, names: set[str], is_wanted: Callable[[Node], bool]) -> bool:
    ends = [graph[name] for name in names if not graph.consumers(name)]
    # Control flow leaves loose ends: unused results, and the pivots of a cond.
    loose = ("Identity", "_Retval")
    return any(is_wanted(graph[name]) for name in names) and all(
        is_wanted(node) or (node.op in loose and _is_loose(graph, node)) for node in ends
    )


def _is_loose(graph: Graph, node: Node) -> bool:
    source = graph[node.inputs[0]]
    return node.op == "_Retval" or source.op == "Switch" or functions.is_call(graph, source)


def _suits_any_rows(context: Context, use: Use, downstream: set[str]) -> bool:
    """Whether the result means the same for any number of rows, in any order."""
    graph = context.source

    def is_reduced(node: Node) -> bool:
        return _is_summary(node) or graph.has_one_element(Tensor(node.name))

    def keeps_rows_apart(node: Node) -> bool:
        axes = constants.value_of(graph, node.inputs[-1]) if len(node.inputs) == 2 else None
        rank = graph.shape(node.inputs[0]).rank
        return axes is not None and bool(rank) and all(axis % rank for axis in axes.flat)

    def lines_up(tensor: Tensor) -> bool:
        alias = context.aliases.of.get(tensor)
        is_table = alias is not None and alias.parts == use.parts
        return is_table or tensor.node in by_row or graph.has_one_element(tensor)

    by_row = graph.descendants([use.node], stop=is_reduced)
    for node in map(graph.__getitem__, by_row):
        if node.op in _REDUCTIONS:
            if not is_reduced(node) and not keeps_rows_apart(node):
                return False
        elif node.op in ELEMENTWISE or node.op == "Squeeze":
            if not all(map(lines_up, node.inputs)):
                return False
        elif not _is_summary(node):
            return False
    return not any(is_in_body(name) for name in downstream)


def _lower_read(context: Context, node: Node, position: int) -> None:
    rows = context.written_rows(node, f"written_{position}", node.inputs[position])
    _divert(context, node, position, rows)


def _match_zero_fraction(context: Context, use: Use) -> tuple[Node, Tensor] | None:
    """The last op of tf.nn.zero_fraction, and its argument. It divides by the declared size."""
    graph = context.source
    node = graph[use.node]
    value = graph[node.inputs[use.position]]
    if node.op != "NotEqual" or value.op not in ("Switch", "_Arg"):
        return None
    while node.op != "RealDiv":
        source = functions.result_of(node) if node.op == "_Retval" else Tensor(node.name)
        consumers = graph.consumers(source)
        if len(consumers) != 1:
            return None
        node = consumers[0][0]
    is_fraction = "counts_to_fraction/" in node.name
    found = is_fraction and match(graph, Tensor(node.name), _ZERO_FRACTION)
    return (node, value.inputs[0]) if found else None


def _lower_zero_fraction(context: Context, quotient: Node, value: Tensor) -> None:
    graph = context.graph
    found = match(context.source, Tensor(quotient.name), _ZERO_FRACTION)
    assert found
    # The conditional that counts the whole table.
    graph.skip(context.source.skip_identities(found["nonzero"]).node, [found["size"], value])
    rows = context.written_rows(quotient, "written", value)
    frame = context.handles(value)[0]
    zero = graph.add_constant(quotient, "zero", 0, graph.dtype(rows), frame)
    axes = list(range(1 + len(context.tables[context.aliases.of[value].parts[0]].row_shape)))
    # Beside the table, so that only the result crosses the network.
    add = functools.partial(graph.add, quotient, device=graph[rows].device)
    is_zero = add("is_zero", "Cast", add("equal", "Equal", rows, zero), DstT=FLOAT)
    mean = add("mean", "Mean", is_zero, graph.add_constant(quotient, "axes", axes, INT32, frame))
    for user, position in context.source.consumers(quotient.name):
        _divert(context, user, position, mean)


def _divert(context: Context, node: Node, position: int, tensor: Tensor) -> None:
    """Gives `tensor` to the copy of `node` that the summaries see."""
    graph, source = context.graph, context.source
    reason = "the summary of a swapped table describes its written rows"
    if _is_summary(node):
        graph.rewire(node.name, position, tensor)
    elif calls := enclosing_calls(node.name):
        # A body is not cloned, so the results of its call change in place.
        graph.rewire(node.name, position, tensor)
        for name in source.descendants(calls[-1:], stop=_is_summary):
            if not _is_summary(source[name]):
                graph.unfetchable.update(dict.fromkeys(source.outputs(source[name]), reason))
    else:
        name = derived_name(node.name, "summarised")
        is_new = name not in graph.nodes
        graph.put((node.renamed(name) if is_new else graph[name]).with_input(position, tensor))
        graph.bypass(node.name, reason)
        for user, index in source.consumers(node.name) if is_new else ():
            _divert(context, user, index, Tensor(name, user.inputs[index].port))
