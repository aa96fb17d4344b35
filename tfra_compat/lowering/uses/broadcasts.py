"""Copies a table from one task to the others, where stock broadcasts a whole variable.

Horovod assigns each variable its own broadcast value. MultiWorkerMirroredStrategy broadcasts the
chief's initial value. Either way the column is packed, its size is sent, and then its words.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from tfra_compat.graph import marks
from tfra_compat.graph.families import ASSIGNS
from tfra_compat.graph.graph import Graph, derived_name
from tfra_compat.graph.nodes import BOOL, INT32, INT64, Node, Tensor
from tfra_compat.graph.patterns import only_feeds
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.plans import Rewrite
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Table, uses_of
from tfra_compat.lowering.uses import initializers

# TensorFlow counts instance keys up from 100, and each serves one shape. Ours lie far above.
_KEY_OFFSETS = {"words": 1 << 29, "terms": 1 << 30}


def plan(context: Context, table: Table, uses: list[Use]) -> Iterator[Rewrite]:
    packed: dict[str, Tensor] = {}
    for use, assign, broadcast in find(context, table, uses):
        if broadcast.op == "HorovodBroadcast":
            claimed = [use, *(each for each in uses if each.node == broadcast.name)]
            yield Rewrite(claimed, functools.partial(_from_root, context, table, assign, broadcast))
        else:
            lower = functools.partial(_from_chief, context, table, assign, broadcast, packed)
            yield Rewrite([use], lower)


def find(
    context: Context, table: Table, uses: Iterable[Use] | None = None
) -> Iterator[tuple[Use, Node, Node]]:
    """The assignments outside any control flow that end a broadcast, each with the op for it."""
    if uses is None:
        uses = uses_of(context.aliases, table)
    for use in uses:
        node = context.source[use.node]
        if use.direct and node.op in ASSIGNS and node.inputs[0] == Tensor(use.parts[0]):
            found = _horovod_op(context, node) or _collective_op(context, table, node)
            if found:
                yield use, node, found


def _horovod_op(context: Context, assign: Node) -> Node | None:
    """The inner op of `assign(x, hvd.broadcast(x))`."""
    node = context.source[assign.inputs[1]]
    matches = (
        node.op == "HorovodBroadcast"
        and context.aliases.variable_of(node.inputs[0]) == assign.inputs[0].node
        and only_feeds(context.source, [node.name], assign.name)
    )
    return node if matches else None


def _collective_op(context: Context, table: Table, assign: Node) -> Node | None:
    """The op that receives the assigned value, or that sends it while the assignment waits."""
    graph = context.source
    value = graph[assign.inputs[1]]
    while value.op == "Identity" and not value.controls:
        value = graph[value.inputs[0]]
    sends = (graph[name] for name in value.controls if graph[name].op == "CollectiveBcastSend")
    found = next((send for send in sends if send.inputs == value.inputs), None)
    if not found and value.op != "CollectiveBcastRecv":
        return None
    # Anything else that reads the value needs the stock broadcast.
    readers = graph.descendants([value.name], stop=lambda node: node.op in ASSIGNS) - {value.name}
    is_private = all(
        node.op == "Identity" or (node.op in ASSIGNS and node.inputs[0].node in table.columns)
        for node in map(graph.__getitem__, readers)
    )
    return (found or value) if is_private else None


def is_rank(graph: Graph, near: Node, rank: int) -> Tensor:
    """Whether this process has that Horovod rank."""
    own = graph.add(near, "rank", "HorovodRank")
    return graph.add(near, "is_rank", "Equal", own, graph.add_constant(near, "root", rank, INT32))


def collective_like(graph: Graph, stock: Node, role: str, operand: Tensor) -> Tensor:
    """Sends `operand` if `stock` sends, and otherwise receives an int64 tensor of that shape."""
    key = stock.attr("instance_key").i + _KEY_OFFSETS[role]
    numbers = {"size": stock.attr("group_size").i, "group": stock.attr("group_key").i, "key": key}
    group = [graph.add_constant(stock, f"{role}/{name}", n, INT32) for name, n in numbers.items()]
    attrs = {"T": INT64, "timeout_seconds": stock.attr("timeout_seconds").f}
    if stock.op == "CollectiveBcastSend":
        return graph.add(stock, role, "CollectiveBcastSendV2", operand, *group, **attrs)
    return graph.add(stock, role, "CollectiveBcastRecvV2", *group, operand, **attrs)


def _from_root(context: Context, table: Table, assign: Node, broadcast: Node) -> None:
    graph, add = context.graph, functools.partial(context.graph.add, broadcast)
    graph.retire([broadcast.name], _sent_as_rows(table))
    if table.options.asynchronous:
        context.replace_effect(assign, "NoOp")
        return
    device = context.device(context.aliases.of[assign.inputs[0]].parts[0])
    is_root = is_rank(graph, broadcast, broadcast.attr("root_rank").i)
    graph.wait_for(is_root.node, broadcast.controls)

    def send(role: str, value: Tensor) -> Tensor:
        clone = broadcast.renamed(derived_name(broadcast.name, role))
        return graph.put(clone.with_input(0, value).with_attrs(T=INT64))

    handle = context.handle(broadcast.inputs[0])
    packed = add("packed", "TfraCompatPack", handle, is_root, device=device)
    own_size = add("own_size", "Shape", packed, out_type=INT64)
    # Every rank must offer a tensor of the root's shape.
    missing = add("missing", "Sub", send("size", own_size), own_size)
    room = add("room", "Fill", missing, graph.add_constant(broadcast, "zero", 0, INT64))
    words = send("words", context.join(broadcast, "offer", [packed, room], own_size))
    receives = add("receives", "LogicalNot", is_root)
    handle = context.handle(assign.inputs[0])
    context.replace_effect(assign, "TfraCompatUnpack", handle, receives, words)


def _from_chief(
    context: Context, table: Table, assign: Node, collective: Node, packed: dict[str, Tensor]
) -> None:
    """The first copy on a task takes part in the broadcast, and its mirrors get the same words."""
    graph = context.graph
    handle = context.handle(assign.inputs[0])
    graph.retire([collective.name], _sent_as_rows(table))
    yes = graph.add_constant(assign, "wanted", True, BOOL)
    if collective.name not in packed and collective.op == "CollectiveBcastSend":
        local = assign._replace(name=derived_name(assign.name, "local"))
        local = local.with_input(1, collective.inputs[0])
        graph.put(local)
        initializers.lower(context, table, local, {}, also_read_by=collective.name)
        words = packed[collective.name] = graph.add(assign, "packed", "TfraCompatPack", handle, yes)
        graph.wait_for(words.node, [local.name])
        context.replace_effect(assign.with_controls([_send(graph, collective, words)]), "NoOp")
    else:
        if collective.name not in packed:
            size = graph.put(_size_op(collective))
            packed[collective.name] = collective_like(graph, collective, "words", size)
        context.replace_effect(assign, "TfraCompatUnpack", handle, yes, packed[collective.name])
    initializers.use_common_pool(context, table, assign, _own_initial_value(graph, collective))
    graph.unfeedable[assign.inputs[1]] = _sent_as_rows(table)


def _own_initial_value(graph: Graph, collective: Node) -> Tensor | None:
    if collective.op == "CollectiveBcastSend":
        return collective.inputs[0]
    marked = Tensor.parse(collective.attr(marks.INITIAL_VALUE).s.decode())
    return marked if marked.node in graph.nodes else None


def _size_op(stock: Node) -> Node:
    """It keeps the stock key, because tasks find each other by the keys of these ops in a step."""
    return stock.renamed(derived_name(stock.name, "size")).with_attrs(T=INT64, shape=[1])


def _send(graph: Graph, stock: Node, words: Tensor) -> str:
    size = graph.add(stock, "own_size", "Shape", words, out_type=INT64)
    announced = graph.put(_size_op(stock).with_input(0, size))
    sent = collective_like(graph, stock, "words", words)
    graph.wait_for(sent.node, [announced.node])
    return sent.node


def _sent_as_rows(table: Table) -> str:
    return f"the swapped table '{table.name}' is sent as its rows"
