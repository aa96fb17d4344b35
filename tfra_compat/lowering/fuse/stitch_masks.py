"""Drops the masks from the gradient of a partitioned lookup.

After TensorFlow 2.15, the gradient of a stitch is multiplied by a mask that clears the rows which
later ones overwrote. A lookup puts each row in a place of its own, so its masks are all ones. They
cost a dozen ops and a copy of the gradient per shard, and hide the gradient from other fusions.
"""

from __future__ import annotations

from collections.abc import Iterator

from tfra_compat.graph.gradients import is_gradient
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.patterns import match
from tfra_compat.graph.walk import walk

_WINS = ("Equal", ("GatherV2", "winners", "places", 0), "numbers")
_MASKED = ("Mul", ("GatherV2", "rows", "places", 0), ("Reshape", ("Cast", _WINS), "shape"))


def drop(graph: Graph, places: list[Tensor], reason: str) -> None:
    """`places` are the parts of a range, so none occurs twice."""
    for part in places:
        for pick, _ in graph.consumers(part):
            for user in graph.users(pick.name) if pick.op == "GatherV2" else ():
                found = match(graph, Tensor(user.name), _MASKED)
                if found and _is_from_gradient(graph, user, graph[found["winners"]], places):
                    graph.put(graph[user.inputs[0]].renamed(user.name))
                    for name in (user.inputs[0].node, *_mask_ops(graph, user, found["rows"])):
                        graph.bypass(name, reason)


def _mask_ops(graph: Graph, masked: Node, rows: Tensor) -> Iterator[str]:
    scope = masked.name.rpartition("/")[0]

    def earlier(name: str) -> list[str]:
        inputs = (each.node for each in graph[name].inputs if each != rows)
        return [each for each in inputs if each.startswith(f"{scope}/")]

    return walk([masked.inputs[1].node], earlier)


def _is_from_gradient(graph: Graph, masked: Node, winners: Node, places: list[Tensor]) -> bool:
    scope = masked.name.rpartition("/")[0]
    return (
        is_gradient(graph, masked.name)
        and winners.name == f"{scope}/ParallelDynamicStitch"
        and list(winners.inputs[: len(winners.inputs) // 2]) == places
    )
