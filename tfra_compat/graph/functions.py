"""Brings the bodies of If, While and calls into the graph, and turns edited ones back.

Each call gets its own copy of a body, because two calls may pass different variables. An argument
becomes an `_Arg` node whose input is the caller's tensor, and a result becomes a `_Retval` node.
"""

from __future__ import annotations

import collections
import copy
import hashlib
import itertools

from tfra_compat.graph.graph import Graph, enclosing_calls
from tfra_compat.graph.nodes import RESOURCE, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.internals import AttrValue, FunctionDef, OpDef

_BRANCHES = {
    "If": ("then_branch", "else_branch"),
    "Case": ("branches",),
    "While": ("cond", "body"),
    "PartitionedCall": ("f",),
    "StatefulPartitionedCall": ("f",),
}
_CONTROL_RESULTS = "#control"


def _kind(node: Node) -> str:
    return node.op.removeprefix("Stateless")


def is_call(graph: Graph, node: Node) -> bool:
    return _kind(node) in _BRANCHES or node.op in graph.functions


def is_loop(node: Node) -> bool:
    return _kind(node) == "While"


def _first_argument(node: Node) -> int:
    return 1 if _kind(node) in ("If", "Case") else 0


def _references(attrs: dict[str, AttrValue], node: Node) -> list:
    values = [attrs[name] for name in _BRANCHES[_kind(node)]]
    return [each for value in values for each in value.list.func or [value.func]]


def callees(graph: Graph, call: Node) -> list[FunctionDef]:
    if call.op in graph.functions:
        return [graph.functions[call.op]]
    return [graph.functions[each.name] for each in _references(dict(call.attrs), call)]


def _prefix(call: Node, branch: int) -> str:
    return f"{call.name}|{branch}|"


def expand(graph: Graph, call: Node) -> None:
    for branch, function in enumerate(callees(graph, call)):
        if _prefix(call, branch) + _CONTROL_RESULTS not in graph.nodes:
            _expand_body(graph, call, _prefix(call, branch), function)


def _expand_body(graph: Graph, call: Node, prefix: str, function: FunctionDef) -> None:
    signature = function.signature
    for arg, given in zip(signature.input_arg, call.inputs[_first_argument(call) :]):
        graph.load(Node(prefix + arg.name, "_Arg", (given,), (), "", _typed(arg.type)))
    for position, result in enumerate(load_nodes(graph, prefix, function)):
        dtype = signature.output_arg[position].type
        graph.load(Node(f"{prefix}#{position}", "_Retval", (result,), (), "", _typed(dtype)))
    effects = tuple(prefix + name for name in sorted(function.control_ret.values()))
    graph.load(Node(prefix + _CONTROL_RESULTS, "NoOp", (), effects, "", {}))


def load_nodes(graph: Graph, prefix: str, function: FunctionDef) -> list[Tensor]:
    """Adds a function's nodes but not its arguments, and returns its results."""
    bare = {
        each.name: Node(prefix + each.name, each.op, (), (), each.device, each.attr)
        for each in function.node_def
    }

    def resolve(name: str) -> Tensor:
        node, *output = name.split(":")
        if not output:
            return Tensor(prefix + node)
        wanted = (output[0], int(output[1]) if len(output) > 1 else 0)
        outputs = [(port.arg.name, port.offset) for port in graph.output_ports(bare[node])]
        return Tensor(prefix + node, outputs.index(wanted))

    for each in function.node_def:
        inputs = tuple(resolve(name) for name in each.input if name[0] != "^")
        controls = tuple(prefix + name[1:] for name in each.input if name[0] == "^")
        graph.load(bare[each.name]._replace(inputs=inputs, controls=controls))
    return [resolve(function.ret[arg.name]) for arg in function.signature.output_arg]


def _typed(dtype: int) -> dict[str, AttrValue]:
    return {"T": AttrValue(type=dtype)}


def result_of(retval: Node) -> Tensor:
    """The caller's tensor that a `_Retval` node gives."""
    return Tensor(enclosing_calls(retval.name)[0], int(retval.name.rpartition("#")[2]))


def loop_invariant_result(graph: Graph, loop: Node, index: int) -> str | None:
    """The `_Retval` node by which an expanded While hands input `index` on unchanged."""
    prefix = _prefix(loop, 1)
    argument = prefix + callees(graph, loop)[1].signature.input_arg[index].name
    retval = graph[f"{prefix}#{index}"]
    return retval.name if graph.skip_identities(retval.inputs[0]).node == argument else None


def pass_handle(graph: Graph, argument: Node, handle: Tensor) -> Tensor:
    """Makes the caller's `handle` a further argument, in the body that has `argument`."""
    call = graph[enclosing_calls(argument.name)[0]]
    if handle not in call.inputs:
        add_argument(graph, call.name, "tfra_compat_handle", handle, RESOURCE)
    prefix = argument.name.rpartition("|")[0] + "|"
    arguments = (user for user, _ in graph.consumers(handle) if user.op == "_Arg")
    return next(Tensor(each.name) for each in arguments if each.name.startswith(prefix))


def arguments(graph: Graph, call: Node, position: int) -> list[Node]:
    """The `_Arg` nodes of an expanded call that get its input `position`, one for each body."""
    at = position - _first_argument(call)
    bodies = range(len(callees(graph, call))) if at >= 0 else ()
    return [graph[_argument_names(graph, call, branch)[at]] for branch in bodies]


def position_of(graph: Graph, argument: Node) -> int:
    """Which input of its call an `_Arg` node gets."""
    call, branch, _ = argument.name.rsplit("|", 2)
    names = _argument_names(graph, graph[call], int(branch))
    return _first_argument(graph[call]) + names.index(argument.name)


def _argument_names(graph: Graph, call: Node, branch: int) -> list[str]:
    prefix, declared = _prefix(call, branch), callees(graph, call)[branch].signature.input_arg
    names = [prefix + arg.name for arg in declared]
    if len(call.inputs) - _first_argument(call) > len(names):
        added = (name for name in graph.changed if name.rpartition("|")[0] + "|" == prefix)
        names += [name for name in added if graph[name].op == "_Arg" and name not in names]
    return names


def results(graph: Graph, call: Node, port: int) -> list[Node]:
    """The `_Retval` nodes of an expanded call that give its output `port`."""
    bodies = [1] if is_loop(call) else range(len(callees(graph, call)))
    return [graph[f"{_prefix(call, branch)}#{port}"] for branch in bodies]


def add_argument(graph: Graph, name: str, local: str, tensor: Tensor, dtype: int) -> int:
    """Gives an expanded call one more input, and returns its position. A loop hands it on."""
    call = graph[name]
    position = len(call.inputs)
    call = call._replace(inputs=(*call.inputs, tensor))
    for branch in range(len(callees(graph, call))):
        argument = f"{_prefix(call, branch)}{local}_{position}"
        graph.put(Node(argument, "_Arg", (tensor,), (), "", _typed(dtype)))
    if is_loop(call):
        retval = f"{_prefix(call, 1)}#{position}"
        graph.put(Node(retval, "_Retval", (Tensor(argument),), (), "", _typed(dtype)))
    graph.put(_with_type(call, "T" if is_loop(call) else "Tin", dtype))
    return position


def add_result(graph: Graph, name: str, tensors: list[Tensor], dtype: int) -> Tensor:
    """Gives an expanded call one more output, from a tensor of each body. Not for a loop."""
    call = graph[name]
    port = len(call.attr("Tout").list.type)
    for branch, tensor in enumerate(tensors):
        retval = f"{_prefix(call, branch)}#{port}"
        graph.put(Node(retval, "_Retval", (tensor,), (), "", _typed(dtype)))
    graph.put(_with_type(call, "Tout", dtype))
    return Tensor(name, port)


def _with_type(call: Node, attr: str, dtype: int) -> Node:
    """With one more type in a list, and a shape for it if it is that of an output."""
    if attr not in call.attrs:
        return call
    call = call.with_attrs(**{attr: [*call.attr(attr).list.type, dtype]})
    shapes = copy.deepcopy(call.attr("output_shapes"))
    if attr != "Tin" and shapes.list.shape:
        shapes.list.shape.add(unknown_rank=dtype != RESOURCE)
        return call._replace(attrs={**call.attrs, "output_shapes": shapes})
    return call


def collapse(graph: Graph, table_values: set[Tensor], within: tuple[str, ...] = ("",)) -> None:
    """Points each call whose body was edited to a new function, if its name starts `within`.

    An argument among `table_values` that the body no longer needs is passed as an empty tensor.
    """
    calls = {call for name in graph.changed for call in enclosing_calls(name)}
    calls = {name for name in calls if name.startswith(within) and is_call(graph, graph[name])}
    bodies = collections.defaultdict(list)
    for name in graph.nodes if calls else ():
        bodies[name.rpartition("|")[0] + "|"].append(name)
    for name in sorted(calls, key=lambda name: (-name.count("|"), name)):
        call = graph[name]
        originals = callees(graph, call)
        prefixes = [_prefix(call, branch) for branch in range(len(originals))]
        live = [_live_nodes(graph, bodies[prefix]) for prefix in prefixes]
        functions = [_to_function(graph, *each) for each in zip(originals, prefixes, live)]
        graph.functions.update((each.signature.name, each) for each in functions)
        known = len(graph.nodes)
        for index, tensor in enumerate(call.inputs):
            if tensor in table_values and not _is_needed(graph, call, index, live):
                empty = graph.add_constant(
                    call, f"unused_{index}", [], graph.dtype(tensor), frame=call.inputs[-1]
                )
                call = call.with_input(index, empty)
        graph.put(_calling(graph, call, functions))
        for added in itertools.islice(graph.nodes, known, None):
            bodies[added.rpartition("|")[0] + "|"].append(added)


def _live_nodes(graph: Graph, names: list[str]) -> dict[str, Node]:
    """A function runs all its stateful nodes, so a read that nothing needs has to go."""

    def is_root(node: Node) -> bool:
        if node.op == "TfraCompatReadDeclaredRows" or node.name in graph.retired:
            return False
        return node.name.endswith(_CONTROL_RESULTS) or graph.definition(node.op).is_stateful

    def needs(name: str) -> list[str]:
        node = graph[name]
        sources = [] if node.op == "_Arg" else [each.node for each in node.inputs]
        return [*sources, *node.controls]

    live = set(walk((name for name in names if is_root(graph[name])), needs))
    return {name: graph[name] for name in names if name in live}


def _is_needed(graph: Graph, call: Node, index: int, live: list[dict[str, Node]]) -> bool:
    handed_on = loop_invariant_result(graph, call, index) if is_loop(call) else None
    if handed_on and graph.consumers(Tensor(call.name, index)):
        return True
    for body in live:
        arguments = [name for name, node in body.items() if node.op == "_Arg"]
        argument = arguments[index - _first_argument(call)]
        readers = graph.descendants([argument], stop=lambda node: node.op == "_Retval")
        readers = (readers & body.keys()) - {argument, handed_on}
        if any(body[name].op != "Identity" for name in readers):
            return True
    if handed_on:
        graph.unfetchable[Tensor(call.name, index)] = "it would be a copy of a whole table"
    return False


def _to_function(
    graph: Graph, original: FunctionDef, prefix: str, body: dict[str, Node]
) -> FunctionDef:
    def local(name: str) -> str:
        return name.removeprefix(prefix)

    def spell(tensor: Tensor) -> str:
        if graph[tensor].op == "_Arg":
            return local(tensor.node)
        port = graph.output_ports(graph[tensor])[tensor.port]
        return f"{local(tensor.node)}:{port.arg.name}:{port.offset}"

    function = FunctionDef(signature=original.signature, attr=dict(original.attr))
    signature = function.signature
    signature.name += "_tfra_compat_" + hashlib.sha256(prefix.encode()).hexdigest()[:12]
    signature.is_stateful = True
    del signature.control_output[:]
    function.attr.pop("_input_shapes", None)
    known_arguments = {arg.name: arg for arg in signature.input_arg}
    for name, node in body.items():
        if node.op == "_Arg":
            arg = known_arguments.get(local(name)) or signature.input_arg.add(name=local(name))
            _set_type(arg, node)
        elif node.op == "_Retval":
            position = result_of(node).port
            if position == len(signature.output_arg):
                signature.output_arg.add(name=f"tfra_compat_result_{position}")
            _set_type(signature.output_arg[position], node)
            function.ret[signature.output_arg[position].name] = spell(node.inputs[0])
        elif name.endswith(_CONTROL_RESULTS):
            for effect in map(local, node.controls):
                signature.control_output.append(effect)
                function.control_ret[effect] = effect
        else:
            inputs = [*map(spell, node.inputs), *(f"^{local(each)}" for each in node.controls)]
            function.node_def.add(
                name=local(name),
                op=node.op,
                input=inputs,
                device=node.device,
                attr=dict(node.attrs),
            )
    return function


def _set_type(arg: OpDef.ArgDef, node: Node) -> None:
    arg.type = node.attrs["T"].type
    if arg.type != RESOURCE:
        # What a list or an optional holds may have changed, and TensorFlow infers it again.
        arg.ClearField("handle_data")
        arg.ClearField("experimental_full_type")


def _calling(graph: Graph, call: Node, functions: list[FunctionDef]) -> Node:
    if call.op in graph.functions:
        return call._replace(op=functions[0].signature.name)
    attrs = {
        name: AttrValue.FromString(call.attrs[name].SerializeToString()) for name in call.attrs
    }
    for reference, function in zip(_references(attrs, call), functions):
        reference.name = function.signature.name
    attrs.pop("_output_shapes", None)
    stateful = "StatefulPartitionedCall" if call.op == "PartitionedCall" else _kind(call)
    return call._replace(op=stateful, attrs=attrs)
