"""Lowers `tfra_compat.table(v).keys_of`, whose keys depend on whether the buckets are removed."""

from __future__ import annotations

from typing import Any

from tfra_compat.checkpoints import value_fields
from tfra_compat.checkpoints.key_fields import STRING_HASHES, laps
from tfra_compat.checkpoints.value_fields import LEAST, MOST, FieldError, ValueField
from tfra_compat.graph.nodes import INT64, STRING, Node, Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.keys import value_origins


def find_fields(context: Context) -> None:
    for name in sorted(set(context.key_calls.values())):
        context.value_fields[name] = value_origins.fields_of(context, context.swapped[name])


def lower(context: Context) -> None:
    graph = context.graph
    for call, name in context.key_calls.items():
        node, rows = graph[call], context.swapped[name].rows
        earlier = context.decided.get(name)
        record = context.key_fields.get(name, frozenset()).union(earlier.fields if earlier else ())
        shown, wide = context.value_fields[name], name in context.wide
        try:
            fields = value_fields.as_trained(shown, rows, wide, record)
            chosen = value_fields.choose(fields, node.attr("field").s.decode(), "field=")
            keys = _Keys(context, node, chosen, rows).add()
        except FieldError as error:
            context.refuse(node, f"tfra_compat.table() cannot take values for '{name}': {error}")
            continue
        sources = graph.add_constant(node, "sources", chosen.sources, STRING, node.inputs[-1])
        graph.replace(node, "IdentityN", [keys, sources])


class _Keys:
    """The twin of ValueField.keys, in ops."""

    def __init__(self, context: Context, call: Node, chosen: ValueField, rows: int) -> None:
        self._graph, self._call, self._chosen, self._rows = context.graph, call, chosen, rows
        self._values = call.inputs[-1]

    def add(self) -> Tensor:
        chosen, field, rows = self._chosen, self._chosen.field, self._rows
        self._values = self._unmasked(self._values)
        whole = self._checked(self._whole()) if field.is_hashed else self._whole()
        if chosen.is_widened and field.fills(rows):
            return whole
        value = self._op("bucket", "FloorMod", whole, field.buckets) if field.is_hashed else whole
        row = self._op("row", "AddV2", self._op("scaled", "Mul", value, field.scale), field.offset)
        if not field.is_hashed:
            return self._checked(row)
        if not chosen.is_widened:
            return row
        rest = self._op("rest", "FloorDiv", whole, field.buckets)
        lap = self._op("lap", "FloorMod", rest, laps(rows))
        return self._op("key", "AddV2", row, self._op("above", "Mul", lap, rows))

    def _checked(self, numbers: Tensor) -> Tensor:
        """Outside the field's limits, they would give the key of some other value."""
        chosen = self._chosen
        if (chosen.least, chosen.most) == (LEAST, MOST):
            return numbers
        above = self._op("is_above", "GreaterEqual", numbers, chosen.least)
        below = self._op("is_below", "LessEqual", numbers, chosen.most)
        fits = self._op("fits", "LogicalAnd", above, below)
        text = f"an id is outside the field of {chosen.describe()}"
        return self._provided("range", numbers, fits, text)

    def _unmasked(self, values: Tensor) -> Tensor:
        graph, masked = self._graph, self._chosen.masked
        if not masked:
            return values
        texts = values if graph.dtype(values) == STRING else self._op("shown", "AsString", values)
        column = [[each.encode(errors="surrogateescape")] for each in masked]
        others = graph.add_constant(self._call, "masked", column, STRING, values)
        differ = self._op("differ", "NotEqual", self._op("flat", "Reshape", texts, [-1]), others)
        listed = " or ".join(map(ascii, masked))
        text = f"the model masks the id {listed}, and does not look up its row"
        return self._provided("mask", values, differ, text)

    def _provided(self, role: str, tensor: Tensor, conditions: Tensor, error: str) -> Tensor:
        """The same tensor, in a run where all the conditions hold."""
        graph, call = self._graph, self._call
        text = f"tfra_compat: {error}"
        message = graph.add_constant(call, f"{role}/message", text, STRING, self._values)
        flat = self._op(f"{role}/each", "Reshape", conditions, [-1])
        all_hold = self._op(f"{role}/all", "All", flat, 0)
        check = graph.add(call, f"{role}/check", "Assert", all_hold, [message])
        checked = self._op(f"{role}/checked", "Identity", tensor)
        graph.wait_for(checked.node, [check.node])
        return checked

    def _whole(self) -> Tensor:
        field, values = self._chosen.field, self._values
        is_text = self._graph.dtype(values) == STRING
        if field.kind not in STRING_HASHES:
            if is_text:
                raise FieldError(f"the field of {self._chosen.describe()} takes integers")
            return values
        texts = values if is_text else self._op("text", "AsString", values)
        buckets = field.buckets * (laps(self._rows) if self._chosen.is_widened else 1)
        salt = {"key": list(field.salt)} if field.salt else {}
        return self._op("hash", field.kind, texts, num_buckets=buckets, **salt)

    def _op(self, role: str, op: str, *operands: Any, **attrs: Any) -> Tensor:
        inputs = [
            each
            if isinstance(each, Tensor)
            else self._graph.add_constant(self._call, f"{role}/operand", each, INT64, self._values)
            for each in operands
        ]
        return self._graph.add(self._call, role, op, *inputs, **attrs)
