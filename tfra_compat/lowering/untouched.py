"""Whether a table's slots show which of its rows were never trained, by the graph that saved it.

They do if the weights start from a random or constant initializer, if whatever writes them also
writes a slot, and if that slot cannot have gone back to its initial constant since.
kernels/checkpoint/untouched.h then goes through the rows.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, partitions
from tfra_compat.checkpoints.to_dynamic import Candidate
from tfra_compat.graph import constants
from tfra_compat.graph.families import ASSIGNS, is_training_op
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.patterns import restored_value
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.discover.aliases import Aliases
from tfra_compat.lowering.discover.tables import Discovery, Table
from tfra_compat.lowering.uses import initializers, resharding, routing
from tfra_compat.lowering.uses.saving import is_whole_shard, names_and_slices
from tfra_compat.options import Options

# These add squared gradients to a slot, and never take any away.
_ACCUMULATING = re.compile(r"SparseApply((Proximal)?Adagrad(V2|DA)?|Ftrl(V2)?)$")
# The variables in which optimizers keep the decay of a slot: that of all steps, or that of one.
_TOTAL_DECAY = re.compile(r"(^|/)beta2_power(_\d+)?$")
_DECAY = re.compile(r"(^|/)(beta_2|momentum|rho)(_\d+)?$")
_STEPS = re.compile(r"(^|/)(global_step|iter)(_\d+)?$")
# TensorFlow flushes a float32 below 1e-38 to zero. This leaves the trace of a gradient of 1e-10 in
# Adam's second moment.
_LEAST_REMAINING = 1e-15


class _UnknowableError(Exception):
    """Why the slots of a table show nothing."""


def candidates(graph: Graph, checkpoint: Checkpoint) -> dict[str, Candidate | str]:
    """By the name of each looked-up variable, how to convert it, or why not."""
    job = _SavedJob(graph, checkpoint)
    found: dict[str, Candidate | str] = {}
    for table in Discovery(job.aliases, Options.create()).tables:
        try:
            found[table.name] = job.candidate(table)
        except _UnknowableError as reason:
            found[table.name] = str(reason)
    return found


class _SavedJob:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        self._layouts = resharding.saved_layouts(graph)
        self._graph = graph.fork()
        self.aliases = Aliases(self._graph)
        self._reader = tf.train.NewCheckpointReader(checkpoint.prefix)
        self._keys_from = {
            each: checkpoint.table(each).keys_from for each in checkpoint.table_names
        }
        self._pools: dict[Hashable, np.ndarray] = {}
        self._reach: dict[str, set[str]] = {}
        # By variable, the names and slices that Savers give it and that the checkpoint has.
        self._saved: dict[str, set[tuple[bytes, bytes]]] = collections.defaultdict(set)
        present = {*checkpoint.static_names, *checkpoint.table_names}
        for node in self._graph.of_type("SaveV2"):
            for spec, tensor in zip(names_and_slices(self._graph, node) or (), node.inputs[3:]):
                if spec[0].decode(errors="replace") in present:
                    self._saved[self.aliases.variable_of(tensor) or ""].add(spec)
        self._claims = collections.Counter(spec for each in self._saved.values() for spec in each)

    def candidate(self, table: Table) -> Candidate:
        if table.near_misses:
            raise _UnknowableError(table.near_misses[0].reason)
        columns = [[shard.name] for shard in table.shards]
        for name, shard in sorted(table.columns.items()):
            if name not in table.mirrors and name != table.shards[shard].name:
                columns[shard].append(name)
        for weights, *slots in columns:
            self._check_writers(table, weights, slots)
        if len(set(map(len, columns))) > 1:
            raise _UnknowableError("its partitions have different slots")
        names = [[self._saved_name(table, each) for each in shard] for shard in columns]
        self._check_all_slots_known(names)
        pools = [self._pool(table, each) for shard in columns for each in shard]
        # One partition is laid out alike under both, and "mod" lets any other number go by id.
        _, seen = self._layouts.get(names[0][0].encode(), (0, ""))
        is_either = seen == resharding.EITHER
        strategy = "mod" if is_either else routing.with_strategies(self.aliases, table).strategy
        return Candidate((table.rows, *table.row_shape), strategy, names, pools)

    def _saved_name(self, table: Table, variable: str) -> str:
        specs = self._saved[variable]
        if not specs:
            raise _UnknowableError(f"the checkpoint does not have {variable}")
        spec, *others = specs
        if others or self._claims[spec] > 1 or not is_whole_shard(table, variable, *spec):
            raise _UnknowableError(f"the graph's Savers do not agree on how to save {variable}")
        return spec[0].decode()

    def _check_all_slots_known(self, names: list[list[str]]) -> None:
        """Variables of a saved table share their keys, so none can keep rows that others lose."""
        known = {each for shard in names for each in shard}
        for name, weights in self._keys_from.items():
            if weights == names[0][0] and name not in known:
                raise _UnknowableError(f"the .meta file does not have its slot {name}")

    def _writers(self, variable: str) -> Iterator[Node]:
        for use in self.aliases.variables[variable].uses:
            node = self._graph[use.node]
            is_upsert = node.op == "TfraCompatTableCall" and node.attr("method").s == b"upsert"
            writes = is_training_op(node) or "Assign" in node.op
            if is_upsert or (writes and use.direct and use.position == 0):
                yield node

    def _restores(self, variable: str) -> list[Node]:
        assigns = (node for node in self._writers(variable) if node.op in ASSIGNS)
        return [node for node in assigns if restored_value(self._graph, node)]

    def _is_warm_start(self, assign: Node) -> bool:
        """A Saver is fed its path."""
        found = restored_value(self._graph, assign)
        return bool(found and self._graph[self._graph[found[0]].inputs[0]].op == "Const")

    def _check_writers(self, table: Table, weights: str, slots: list[str]) -> None:
        restores = self._restores(weights)
        known = {f"{weights}/Assign", *(node.name for node in restores)}
        updates = [node for node in self._writers(weights) if node.name not in known]
        if not updates:
            raise _UnknowableError("the graph does not train it")
        if not slots:
            raise _UnknowableError("its optimizer has no slots, as plain SGD has none")
        for slot in slots:
            self._saved_name(table, slot)
            if len(self._restores(slot)) < len(restores):
                raise _UnknowableError(
                    "it is warm-started or restored without its slots, so they do not show what "
                    "was trained before"
                )
        for node in updates:
            if "Apply" in node.op and "Sparse" not in node.op:
                raise _UnknowableError(f"{self._graph.describe(node.name)} updates all its rows")
            used = [slot for slot in slots if node.name in self._downstream(slot)]
            if not used:
                raise _UnknowableError(
                    f"{self._graph.describe(node.name)} writes it and leaves no trace in a slot"
                )
            # Where RMSProp's mean square starts from one, it decays away from its constant.
            starts_above = "RMSProp" in node.op and any(self._pool(table, x).any() for x in used)
            if not (_ACCUMULATING.search(node.op) or starts_above):
                self._check_decay(node, restores)

    def _downstream(self, variable: str) -> set[str]:
        if variable not in self._reach:
            self._reach[variable] = self._graph.descendants([variable])
        return self._reach[variable]

    def _check_decay(self, update: Node, restores: list[Node]) -> None:
        """By the worst case, in which a row was trained only in the first step."""
        remaining = self._scalars(_TOTAL_DECAY, update)
        factors = self._scalars(_DECAY, update)
        for name, tensor in self._graph.named_inputs(update).items():
            if _DECAY.match(name) and (value := constants.value_of(self._graph, tensor)):
                factors.append(float(value))
        if steps := max(self._scalars(_STEPS), default=0):
            remaining += [min(factor, 1) ** steps for factor in factors]
        # Slots that come from a warm start are older than this job's count of steps.
        if not remaining or any(map(self._is_warm_start, restores)):
            raise _UnknowableError(
                "its slots may decay back to their initial value, and nothing says how far"
            )
        if max(remaining) < _LEAST_REMAINING:
            raise _UnknowableError(
                "its slots decay, and have had the steps to go back to their initial value in a "
                "row that was trained long ago"
            )

    def _scalars(self, pattern: re.Pattern[str], feeding: Node | None = None) -> list[float]:
        """The saved values of the variables with such names."""
        return [
            float(self._reader.get_tensor(specs[0][0].decode()))
            for name, variable in self.aliases.variables.items()
            if variable.shape == () and pattern.search(name) and (specs := [*self._saved[name]])
            if feeding is None or feeding.name in self._downstream(name)
        ]

    def _pool(self, table: Table, variable: str) -> np.ndarray:
        graph, assign = self._graph, self._graph.nodes.get(f"{variable}/Assign")
        is_assign = assign is not None and assign.op in ASSIGNS
        found = initializers.seeded_pool(graph, table, assign) if assign and is_assign else None
        if found is None:
            raise _UnknowableError(
                f"{variable} starts from a value that is neither random nor constant, such as a "
                "pretrained one, and a dropped row would lose it"
            )
        key, tensor = found
        if key not in self._pools:
            self._pools[key] = _evaluate(graph, tensor, variable)
        return self._pools[key]


def _evaluate(graph: Graph, tensor: Tensor, variable: str) -> np.ndarray:
    definition = tf.GraphDef()
    for name in walk([tensor.node], lambda name: [each.node for each in graph[name].inputs]):
        node = graph[name]
        declared = graph.definition(node.op)
        if declared is None or declared.is_stateful or node.op == "Placeholder":
            raise _UnknowableError(f"the initial value of {variable} needs {graph.describe(name)}")
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("_")}
        definition.node.append(node._replace(controls=(), device="", attrs=attrs).to_proto())
    with partitions.scratch_session() as session:
        tf.import_graph_def(definition, name="")
        return np.asarray(session.run(str(tensor)))
