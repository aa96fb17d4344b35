"""Lets the ranks of a Horovod job share a table on parameter servers, and update it on their own.

The program is written for a copy on each rank. So the table's gradients are taken out of the
all-gather, and only the root rank gives it a value. The others wait for that in the broadcast.
"""

from __future__ import annotations

from tfra_compat.graph import accesses, families, functions
from tfra_compat.graph.devices import task_of
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import BOOL, TABLE_DTYPES, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.runtime.agreement import probes
from tfra_compat.lowering.uses import broadcasts

_LOADS = ("TfraCompatAssign", "TfraCompatInitialize", "TfraCompatRestore")


class _Unsupported(Exception):
    """Completes the sentence "it has asynchronous=True, but ..."."""


def lower(context: Context) -> None:
    """Refuses the whole graph if it cannot serve a table.

    An op that fails would not do. It can stop one rank before a collective op in which another
    already waits, and Horovod cannot cancel that.
    """
    graph, errors = context.graph, context.errors
    chosen = [table for table in context.all_tables if table.options.asynchronous]
    shared = {name for table in chosen for name in table.columns}
    # By op, whether this rank is to run it. One restore can serve several tables.
    loads: dict[str, Tensor] = {}
    for table in chosen:
        found = [op for _, _, op in broadcasts.find(context, table) if "Horovod" in op.op]
        exchanges = _exchanges(graph, table)
        # The graphs that evaluate and export have neither.
        if not found and not exchanges:
            continue
        try:
            _check(context, table, bool(found))
            for exchange in exchanges:
                _skip(context, exchange, shared)
        except _Unsupported as reason:
            errors.append(f"the table '{table.name}' has asynchronous=True, but {reason}")
        else:
            loads = _loads_for_root(context, table, found[0]) | loads
    for name, is_root in loads.items():
        _only_if(graph, graph[name], is_root)


def _check(context: Context, table: Table, is_broadcast: bool) -> None:
    if table.name not in context.swapped:
        raise _Unsupported(f"it stays static: {context.why_static(table)}")
    if not all(_is_on_server(context, Tensor(shard.name)) for shard in table.shards):
        raise _Unsupported(
            "each rank has its own copy, and they would drift apart. Place it on /job:ps"
        )
    if not is_broadcast:
        raise _Unsupported(
            "nothing makes the ranks wait until it is initialised. Add "
            "hvd.BroadcastGlobalVariablesHook, or build the broadcast before the first run"
        )
    for node in context.source.of_type("ApplyAdam", "ResourceApplyAdam"):
        named = context.source.named_inputs(node)
        if _is_on_server(context, named["beta1_power"]) > _is_on_server(context, named["var"]):
            raise _Unsupported(
                f"{context.source.describe(node.name)} counts its steps on a server, where the "
                "ranks would race. Give the tables an optimizer of their own"
            )


def _is_on_server(context: Context, tensor: Tensor) -> bool:
    variable = context.aliases.variable_of(tensor)
    return variable is not None and task_of(context.device(variable))[0] == "ps"


def _exchanges(graph: Graph, table: Table) -> list[Node]:
    """The all-gathers, or the conditionals around them, that the ids of its updates come from."""

    def gathers(name: str) -> bool:
        node = graph[name]
        bodies = functions.callees(graph, node) if functions.is_call(graph, node) else []
        return any(
            each.op in families.HOROVOD_GATHERS
            for each in [node, *(n for f in bodies for n in f.node_def)]
        )

    def onward(name: str) -> list[str]:
        return [] if gathers(name) else sorted(tensor.node for tensor in graph[name].inputs)

    starts = [
        node.inputs[position].node
        for node, position, name in accesses.row_accesses(graph)
        if name == table.name and node.op != "TfraCompatFind"
    ]
    return [graph[name] for name in walk(starts, onward) if gathers(name)]


def _skip(context: Context, exchange: Node, shared: set[str]) -> None:
    """Horovod guards each exchange with a constant, which is false in a job of one rank."""
    graph = context.source
    guard = graph[exchange.name]
    if guard.op in families.HOROVOD_GATHERS:
        guard = graph[guard.inputs[0]]
    position = {"Switch": 1, "If": 0, "StatelessIf": 0}.get(guard.op)
    predicate = None if position is None else graph[graph.skip_identities(guard.inputs[position])]
    where = graph.describe(exchange.name)
    if predicate is None or predicate.op != "Const":
        raise _Unsupported(
            f"{where} gathers its gradients. Use hvd.DistributedOptimizer, with fixed ranks"
        )
    passed = graph.descendants([predicate.name], stop=lambda n: n.op not in ("Const", "Identity"))
    inputs = {tensor for name in passed for tensor in graph[name].inputs}
    if sum(graph.dtype(tensor) in TABLE_DTYPES for tensor in inputs) != 1:
        raise _Unsupported(f"{where} sends its gradients with others. Leave out groups=")
    for node in map(graph.__getitem__, sorted(graph.descendants(passed))):
        if is_training_op(node) and context.aliases.variable_of(node.inputs[0]) not in shared:
            raise _Unsupported(
                f"{graph.describe(node.name)} needs its gradient, which now differs by rank, as "
                "clipping by the global norm does. Clip the tables' gradients on their own"
            )
    never = context.graph.add_constant(predicate, "never", False, BOOL)
    context.graph.replace(predicate, "Identity", never)


def _loads_for_root(context: Context, table: Table, broadcast: Node) -> dict[str, Tensor]:
    graph = context.graph
    is_root = broadcasts.is_rank(graph, broadcast, broadcast.attr("root_rank").i)
    is_other = graph.add(broadcast, "is_other_rank", "LogicalNot", is_root)
    for name in table.columns:
        # The root may be slower, and the other ranks check right after they have initialised.
        for probe in probes(context.source, name):
            graph.replace(graph[probe.name], "LogicalOr", graph[probe.name].inputs[0], is_other)
    users = (node for name in table.columns for node in graph.users(context.root(name).node))
    return {node.name: is_root for node in users if node.op in _LOADS}


def _only_if(graph: Graph, node: Node, condition: Tensor) -> None:
    skipped = graph.add(node, "switch", "Switch", condition, condition)
    taken = graph.add(node, "taken", "Identity", Tensor(skipped.node, 1))
    work = graph.put(node.renamed(derived_name(node.name, "on_root")).with_controls([taken.node]))
    done = graph.add(node, "done", "Identity", taken)
    graph.wait_for(done.node, [work.node])
    either = graph.add(node, "either", "Merge", [done, skipped])
    graph.replace(node.with_controls([either.node]), "NoOp")
