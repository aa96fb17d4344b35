"""Makes the tasks of a cluster agree on how each table runs.

Every task lowers its own graph. Left alone, one that keeps a table static would wait for ever for
a variable that the chief swapped, and one with other options would train the same rows otherwise.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Mapping

from tfra_compat.graph.devices import host_of, task_of
from tfra_compat.graph.graph import Graph, derived_name, is_in_body
from tfra_compat.graph.nodes import INT32, INT64, STRING, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.aliases import Variable
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.uses import broadcasts

_PROBES = ("IsVariableInitialized", "VarIsInitializedOp")


def enforce(context: Context) -> None:
    for table in context.all_tables:
        _claim_on_servers(context, table, _terms_of(context, table, vars(table.options)))
    _compare_copies(context)


def _terms_of(context: Context, table: Table, options: Mapping[str, object]) -> list[str]:
    """What tasks must agree on, in the words that an error shows."""
    partitions = f"{len(table.shards)} partitions"
    if table.name not in context.swapped:
        return ["a static variable", partitions]
    return [
        "a hash table",
        partitions,
        "whole hashes as keys" if table.name in context.wide else "ids as keys",
        *(f"{name}={value!r}" for name, value in sorted(options.items())),
    ]


def _terms_of_copy(context: Context, table: Table) -> list[str]:
    """Each copy in Redis has a URL of its own.

    URLs do not show whether two copies are one: `localhost` is another server on each host. So that
    is left to Redis, where a table has one owner.
    """
    options, storage = vars(table.options), table.options.storage
    if storage.is_redis and storage.settings.get("mode") not in ("share", "read"):
        options = {**options, "storage": "redis"}
    return _terms_of(context, table, options)


def _claim_on_servers(context: Context, table: Table, terms: list[str]) -> None:
    """Any use of a variable on a server first claims its table there. A probe only checks."""
    graph = context.graph
    claims: dict[str, str] = {}
    for variable in map(context.aliases.variables.__getitem__, table.columns):
        if task_of(variable.node.device)[0] in (None, "localhost"):
            continue
        host = host_of(variable.node.device)
        attrs = {
            "device": host,
            "container": variable.container,
            "table_name": table.name,
            "terms": terms,
        }
        if host not in claims:
            claims[host] = graph.add(variable.node, "claim", "TfraCompatClaim", **attrs).node
        swapped = variable.name in context.tables
        handle = context.root(variable.name).node if swapped else variable.name
        graph.wait_for(handle, [claims[host]])
        for probe in probes(context.source, variable.name):
            answer = graph.add(
                probe,
                "answer",
                "TfraCompatProbe",
                _probe_unclaimed(graph, variable, probe),
                shared_name=variable.shared_name,
                swapped=swapped,
                **attrs,
            )
            graph.replace(probe._replace(attrs={}), "Identity", answer)


def probes(graph: Graph, variable: str) -> list[Node]:
    return [node for node, _ in graph.consumers(Tensor(variable)) if node.op in _PROBES]


def _probe_unclaimed(graph: Graph, variable: Variable, probe: Node) -> Tensor:
    """The stock probe, on a second node for the stock variable. Neither allocates its rows."""
    twin = variable.node.twin(derived_name(probe.name, "variable"))
    twin = twin.with_attrs(shared_name=variable.shared_name)
    static = probe.twin(derived_name(probe.name, "static"))._replace(device=twin.device)
    return graph.put(static.with_input(0, graph.put(twin)))


def _compare_copies(context: Context) -> None:
    """Tasks that each hold a copy of the tables compare a digest of all their terms."""
    graph = context.graph
    groups = collections.defaultdict(list)
    for table in context.all_tables:
        for _, assign, node in broadcasts.find(context, table):
            groups[node.op, node.attr("process_set_id").i].append((table, assign, node))
    for group in groups.values():
        terms = {table.name: _terms_of_copy(context, table) for table, _, _ in group}
        own = sorted(f"{name} ({', '.join(terms[name])})" for name in terms)
        first = group[0][2]
        check = _assert_same(graph, first, "; ".join(own))
        guarded = []
        for _, assign, node in group:
            guarded += [node.name, derived_name(node.name, "size"), context.effect_name(assign)]
        if first.op != "HorovodBroadcast":
            # Such workers broadcast nothing when they resume from a checkpoint.
            guarded += _gathers_outside_loops(graph)
        for name in guarded:
            if name in graph.nodes:
                graph.wait_for(name, [check])


def _assert_same(graph: Graph, near: Node, terms: str) -> str:
    number = int.from_bytes(hashlib.sha256(terms.encode()).digest()[:7], "big")
    own = graph.add_constant(near, "digest", [number], INT64)
    if near.op == "HorovodBroadcast":
        # Grappler would run a Horovod op on a constant while it optimises the graph.
        offer = graph.add(near, "digest/offer", "PlaceholderWithDefault", own, shape=None)
        group = near.attr("process_set_id").i
        others = graph.add(near, "terms", "HorovodAllgather", offer, process_set_id=group)
    else:
        sends = near.op == "CollectiveBcastSend"
        operand = own if sends else graph.add_constant(near, "digest/shape", [1], INT64)
        others = broadcasts.collective_like(graph, near, "terms", operand)
    message = (
        "tfra_compat: the tasks of this job do not run their tables alike. Give every task the "
        f"same model and the same tfra_compat options. This one has {terms}"
    )
    equal = graph.add(near, "digest/equal", "Equal", own, others)
    same = graph.add(near, "same", "All", equal, graph.add_constant(near, "axis", 0, INT32))
    # Assert would show each quote escaped.
    text = graph.add_constant(near, "message", message.replace("'", ""), STRING)
    return graph.add(near, "check", "Assert", same, [text]).node


def _gathers_outside_loops(graph: Graph) -> list[str]:
    entries = (node.name for node in graph.of_type("Enter"))
    in_loops = graph.descendants(entries, controls=True, stop=lambda node: node.op == "Exit")
    names = (node.name for node in graph.of_type("CollectiveGatherV2"))
    return [name for name in names if name not in in_loops and not is_in_body(name)]
