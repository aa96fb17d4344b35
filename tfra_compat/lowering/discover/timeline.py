"""In which order the reads and the writes of a variable can run."""

from __future__ import annotations

import functools

from tfra_compat.graph import families, functions
from tfra_compat.graph.families import is_training_op
from tfra_compat.graph.graph import enclosing_calls
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.discover.aliases import Aliases, Use


def _writes(node: Node, use: Use) -> bool:
    if node.op == "TfraCompatTableCall":
        return node.attr("method").s in (b"clear", b"forget", b"remove", b"upsert")
    return use.direct and (is_training_op(node) or "Assign" in node.op)


class Timeline:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases, self._graph = aliases, aliases.graph
        self._has_loops = bool(self._graph.of_type("NextIteration", "RefNextIteration"))
        # An op, and all that waits for it.
        self.after = functools.cache(self._find_after)
        self.writers = functools.cache(self._find_writers)

    def _find_writers(self, variable: str) -> list[str]:
        uses = self._aliases.variables[variable].uses
        return [use.node for use in uses if _writes(self._graph[use.node], use)]

    def may_intervene(self, taken: str, writer: str, used: str, value: Tensor) -> bool:
        for across_rounds in (False, True) if self._has_loops else (True,):
            precedes = functools.partial(self.precedes, across_rounds=across_rounds)
            if precedes(writer, used) and not precedes(writer, taken):
                return True
            if precedes(taken, writer) and not precedes(used, writer):
                return True
        return self.outdates(taken, writer, value)

    def outdates(self, taken: str, writer: str, value: Tensor) -> bool:
        """The first round of a loop is in time, and the others are not."""
        return self.precedes(taken, writer) and self._enters_a_loop(value) and self._repeats(writer)

    def _enters_a_loop(self, value: Tensor) -> bool:
        """Whether it does so after it was taken."""
        node, alias = self._graph[value], self._aliases.of[value]
        if not alias.reads or set(alias.reads) == {node.name}:
            return False
        if node.op == "Enter" or (
            node.op == "_Arg" and self._is_loop(enclosing_calls(node.name)[0])
        ):
            return True
        sources = [each for each in node.inputs if each in self._aliases.of]
        return any(map(self._enters_a_loop, sources))

    def _repeats(self, name: str) -> bool:
        calls = enclosing_calls(name)
        after = (each for start in (name, *calls) for each in self.after(start, True))
        ends_a_round = any(families.ends_a_round(self._graph[each]) for each in after)
        return ends_a_round or any(map(self._is_loop, calls))

    def _is_loop(self, name: str) -> bool:
        return functions.is_loop(self._graph[name])

    def precedes(self, first: str, last: str, across_rounds: bool = True) -> bool:
        """Ops in different functions are in the order of the calls that hold them."""
        ways = ([*reversed(enclosing_calls(name)), name] for name in (first, last))
        for one, other in zip(*ways):
            if one != other:
                return other in self.after(one, across_rounds)
        return False

    def _find_after(self, name: str, across_rounds: bool) -> set[str]:
        def ends(node: Node) -> bool:
            return not across_rounds and families.ends_a_round(node)

        return self._graph.descendants([name], controls=True, stop=ends)

    def newest(self, *names: str) -> str:
        """A Session may already run the others."""
        outermost = {name.partition("|")[0]: name for name in names}
        return next(outermost[name] for name in reversed(self._graph.nodes) if name in outermost)
