"""Checks that lowering kept the order of execution, on every graph that a test lowers or exports.

An *event* is a stateful op, a lookup in a table, or a node that has a control edge to another. Each
node that keeps its name must still come after every event that it came after, and so must each op
on a table that serves it. This follows all paths, and shares no search with `graph/order.py`.
"""

import functools

from tfra_compat.graph import families
from tfra_compat.lowering import incremental, outcome, pipeline
from tfra_compat.lowering.core.outlook import Outlook
from tfra_compat.serving import stock_ops

_DERIVED = "/TfraCompat/"
_VARIABLES = ("TfraCompatColumn", "VarHandleOp", "Variable", "VariableV2", "_Arg", "_Retval")
_HANDING_ON = ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")
_ON_TABLES = frozenset(
    f"TfraCompat{name}"
    for name in (
        *("Find", "GpuFind", "ReadDeclaredRows", "ReadWrittenRows", "Export", "Size"),
        *("Update", "UpdateFromSlice", "GpuUpdate", "Scale", "Assign", "Initialize"),
        *("Upsert", "Remove", "Clear", "Restore", "Sweep", "Sum", "Evaluate"),
    )
)


def verify(after):
    """Raises AssertionError if the edits to a fork have lost some of its order."""
    before = after.base
    if not after.changed:
        return
    events = sorted(_events(before, after))
    bits = {name: 1 << number for number, name in enumerate(events)}
    pivots = sum(bits[name] for name in events if _is_pivot(before, name))
    needed = _earlier(before, bits, pivots)
    doers = _doers(before, after, bits)
    found = _earlier(after, doers, 0)
    for name, node in after.nodes.items():
        original = _served(before, name) if node.op in _ON_TABLES else name
        if not needed.get(original) or node.op == "_Arg" or found[name] is None:
            continue
        # It reads one input of a Merge, and the others never arrive.
        if name != original and before[original].op.endswith("Merge"):
            continue
        lost = needed[original] & ~found[name] & ~doers.get(name, 0)
        assert not lost, (
            f"{node.op} '{name}' no longer runs after "
            f"{[each for each in events if lost & bits[each]]}"
        )


def verify_all_lowerings():
    """From now on, in this process."""

    def checked(function, graph_of):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            verify(graph_of(args[0], result))
            return result

        return wrapper

    outcome.lowered = checked(outcome.lowered, lambda _, lowered: lowered.graph)
    incremental.IncrementalLowering.plain_news = _checked_against_lowering(
        incremental.IncrementalLowering.plain_news
    )
    pipeline.lower_for_export = checked(pipeline.lower_for_export, lambda _, graph: graph)
    stock_ops.replace_all = checked(stock_ops.replace_all, lambda graph, _: graph)


def _checked_against_lowering(plain_news):
    """Nodes that skip lowering must be just what lowering would have given."""

    @functools.wraps(plain_news)
    def wrapper(self):
        news = plain_news(self)
        if news is not None:
            lowered = self.lower(Outlook())
            assert not lowered.errors
            assert list(self.news(lowered).node) == list(news.node)
            names, graph = {node.name for node in news.node}, lowered.graph
            flagged = (*graph.unfetchable, *graph.unfetchable_with, *graph.unfeedable)
            assert names.isdisjoint(each.node for each in flagged)
            assert all(names.isdisjoint(each.ops) for each in graph.run_feeds.values())
        return news

    return wrapper


def _served(before, name):
    """A restated graph already has nodes that are named after others."""
    while name not in before.nodes and _DERIVED in name:
        name = name.rpartition(_DERIVED)[0]
    return name


def _is_stateful(graph, node):
    if node.op in _VARIABLES or node.op.removeprefix("Ref") in _HANDING_ON:
        return False
    definition = graph.definition(node.op)
    return definition.is_stateful or any(arg.is_ref for arg in definition.input_arg)


def _events(before, after):
    awaited = {name for node in before.nodes.values() for name in node.controls}
    for name, node in before.nodes.items():
        is_lookup = node.op in families.LOOKUP_OPS and f"{name}{_DERIVED}rows" in after.nodes
        if name in after.retired or name not in after.nodes:
            continue
        if is_lookup or _is_stateful(before, node):
            # Rows are read where they are used, and drawn from a pool.
            is_value = node.op == "ReadVariableOp" and after[name].op != node.op
            if not is_value and not (name in after.order.stand_ins and _is_draw(node)):
                yield name
        elif name in awaited and node.op not in _VARIABLES:
            # A gate, a table's value or handle and a part of a gradient stand only for what they
            # wait for.
            is_skipped = name in after.order.stand_ins or "_grad/" in name or _DERIVED in name
            if not is_skipped and not _is_value(before, after, node):
                yield name


def _is_draw(node):
    return "Random" in node.op or "TruncatedNormal" in node.op


def _is_value(before, after, node):
    while node.op in ("ConcatV2", "Enter", "Identity", "Snapshot", "StopGradient", "Switch"):
        node = before[node.inputs[0]]
    return node.name in after.nodes and after[node.name].op == "TfraCompatReadDeclaredRows"


def _is_pivot(graph, name):
    node = graph[name]
    return node.op == "Identity" and graph[node.inputs[0]].op == "Switch"


def _doers(before, after, bits):
    """By node of `after`, the events that it does."""
    doers = dict(bits)

    def does(name, event):
        doers[name] = doers.get(name, 0) | bits.get(event, 0)

    for name in after.changed:
        node, original = after[name], _served(before, name)
        if original in bits and (
            node.op in ("NoOp", before[original].op) or _is_stateful(after, node)
        ):
            does(name, original)
        # Several writes became one op.
        if node.op == "NoOp" and original in bits and _is_stateful(before, before[original]):
            for each in node.controls:
                if after[each].op in _ON_TABLES:
                    does(each, original)
    for name, edges in after.order.stand_ins.items():
        for edge in edges:
            if edge.node not in before.nodes:
                does(edge.node, _served(before, name))
    return doers


def _earlier(graph, bits, pivots):
    """By node, the events before it in one round of a loop. None where it can only be refused."""
    nodes, earlier, entered = graph.nodes, {}, set()
    pending = list(nodes)[::-1]
    while pending:
        name = pending.pop()
        if name in earlier:
            continue
        node = nodes[name]
        # An export prunes a value that its function no longer reads.
        inputs = [each.node for each in node.inputs if node.op != "_Arg" or each.node in nodes]
        if node.op.endswith("Merge"):
            inputs = [each for each in inputs if not nodes[each].op.endswith("NextIteration")]
        sources = [*inputs, *node.controls]
        if unknown := [each for each in sources if each not in earlier]:
            assert name not in entered, f"'{name}' waits for itself"
            entered.add(name)
            pending += [name, *unknown]
        elif node.op == "TfraCompatRefuse" or any(earlier[each] is None for each in sources):
            earlier[name] = None
        else:
            found = 0
            for each in sources:
                found |= earlier[each] | bits.get(each, 0)
            # Past a conditional, nothing depends on which branch was taken.
            earlier[name] = found & ~pivots if node.op == "Merge" else found
    return earlier
