"""Finds the variables that a table is updated with, element by element.

A moving average follows its table so, and a table the gradient that was accumulated for it. They
must have the same keys, and so become its slots, whatever their names.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

from tfra_compat.graph.devices import task_of
from tfra_compat.graph.families import ASSIGNS, ELEMENTWISE, is_training_op
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.aliases import Aliases, Variable


def leaders(aliases: Aliases, looked_up: list[Variable]) -> dict[str, str]:
    """By variable, the weights that it is to be stored with."""
    shapes = {each.shape for each in looked_up}
    links = collections.defaultdict(list)
    for variable in aliases.variables.values():
        for other in _updated_from(aliases, variable) if variable.shape in shapes else ():
            links[variable].append(other)
            links[other].append(variable)
    found: dict[str, str] = {}
    for first in (each for each in looked_up if each in links):
        if first.name in found:
            continue
        linked = list(walk([first], links.__getitem__))
        trained = [each for each in linked if _is_trained(aliases, each)]
        # A graph that predicts may look up only the average.
        averaged = [each for each in linked if each.name in first.node.colocation()]
        leader = (averaged or [each for each in trained if each in looked_up] or [first])[0]
        found.update((e.name, leader.name) for e in linked if e is leader or e not in trained)
    return {name: leader for name, leader in found.items() if name != leader}


def _is_trained(aliases: Aliases, variable: Variable) -> bool:
    nodes = (aliases.graph[use.node] for use in variable.uses if use.direct and use.position == 0)
    return any(is_training_op(node) and "Apply" in node.op for node in nodes)


def _updated_from(aliases: Aliases, variable: Variable) -> Iterator[Variable]:
    graph = aliases.graph

    def operands(tensor: Tensor) -> tuple[Tensor, ...]:
        node = graph[tensor]
        if tensor in aliases.of or graph.has_one_element(tensor):
            return ()
        if node.op == "IdentityN":
            return (node.inputs[tensor.port],)
        return node.inputs if node.op in ELEMENTWISE else ()

    for use in variable.uses:
        node = graph[use.node]
        is_dense = node.op.startswith(("Apply", "Assign", "ResourceApply"))
        if not (use.direct and use.position == 0 and is_dense):
            continue
        names = dict.fromkeys(map(aliases.variable_of, walk(node.inputs[1:], operands)))
        # A plain copy may be made just once.
        if node.op in ASSIGNS and variable.name not in names:
            continue
        for other in (aliases.variables[name] for name in names if name):
            is_alike = (other.shape, other.dtype) == (variable.shape, variable.dtype)
            if other is not variable and is_alike and _can_be_together(variable, other):
                yield other


def _can_be_together(one: Variable, other: Variable) -> bool:
    """A device setter deals a hand-written optimizer's slots out to the servers in turn."""
    here, there = (task_of(each.node.device) for each in (one, other))
    are_servers = here != there and here[0] == there[0] == "ps"
    return are_servers or one.node.device == other.node.device
