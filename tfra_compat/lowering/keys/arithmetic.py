"""The twins of arithmetic on ids, and the guards against ids that leave their rows.

A twin is its stock value plus a multiple of the declared rows. Arithmetic changes only the first
part, except that a mask's zero clears both: all padding shares one row, as before.
"""

from __future__ import annotations

from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.keys import operands, origins
from tfra_compat.lowering.keys.fields import Guard
from tfra_compat.lowering.keys.twins import Twin

# In place of a key. It fails the step only if it reaches the table: the model may still mask or
# drop that id. RefuseNegativeId in kernels/table/storage.h knows it.
STRAY = -(2**62)


def repeat(twin: Twin, at: int, wide: Tensor) -> Tensor:
    """`wide` is the twin of input `at`."""
    node, value = twin.node, operands.operand(twin.graph, twin.node.inputs[1 - at])
    is_shift = node.op in origins.SUMS and (node.op, at) != ("Sub", 1)
    if is_shift or (node.op == "Mul" and origins.factor_of(value) == 1):
        other = twin.as_int64("operand", node.inputs[1 - at])
        if node.op != "Mul" or not operands.is_open_mask(twin.graph, node.inputs[1 - at]):
            return twin.finish(node.op, wide, other)
        is_flag = twin.add("is_flag", "Equal", twin.add("square", "Mul", other, other), other)
        masked = twin.add("masked", "Mul", wide, other)
        return twin.finish("SelectV2", is_flag, masked, twin.constant("stray", STRAY))
    above = twin.add("above", "Sub", wide, twin.as_int64("before", node.inputs[at]))
    return twin.finish("AddV2", twin.as_int64("after", twin.tensor), above)


def guard(twin: Twin, wide: Tensor, limit: Guard) -> Tensor:
    rows = twin.as_int64("rows", twin.tensor)
    end = twin.constant("end", limit.end)
    if limit.has_rest:
        is_inside = twin.add("is_inside", "Equal", twin.add("wrapped", "FloorMod", rows, end), rows)
    else:
        is_inside = twin.add("is_inside", "Less", rows, end)
    return twin.finish("SelectV2", is_inside, wide, twin.constant("stray", STRAY))
