"""Tells the ops of the backward pass. Only the names that TensorFlow gives them show that."""

from __future__ import annotations

import re

from tfra_compat.graph.graph import Graph

_GRADIENT_SCOPE = re.compile(r"_grad(_\d+)?/")


def is_gradient(graph: Graph, name: str) -> bool:
    """TensorFlow makes the gradient of the op X under `<any scope>/X_grad/`, or under a tape's."""
    body, bar, name = name.rpartition("|")
    if re.search(r"(^|/)gradient_tape/", name):
        return True
    for scope in _GRADIENT_SCOPE.finditer(name):
        words = name[: scope.start()].split("/")
        if any(body + bar + "/".join(words[at:]) in graph.nodes for at in range(1, len(words))):
            return True
    return bool(body) and is_gradient(graph, body.rpartition("|")[0])
