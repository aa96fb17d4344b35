"""What `rows` and `forget` share: the ids that the user gives, and their keys in a table."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tfra_compat.cli.errors import CommandError, UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints import SavedTable
    from tfra_compat.checkpoints.value_fields import ValueField

LONGEST_ID = 4096
_BATCH = 1 << 16
# Python reads bytes that are not UTF-8 as these surrogates. UTF-16 is full of NUL.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_INTEGER = re.compile(r"\s*[-+]?[0-9]+\s*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--table", required=True, metavar="NAME", help="as `tfra-compat inspect` lists it")
    given = parser.add_mutually_exclusive_group(required=True).add_argument
    given("--id", action="append", metavar="X", help="an original id; may be repeated")
    given("--ids", metavar="FILE", help="a UTF-8 file with one id a line")
    meaning = parser.add_mutually_exclusive_group().add_argument
    meaning(
        "--field",
        default="",
        help="for a table with several fields: its first row, or a part of its description",
    )
    meaning("--keys", action="store_true", help="the ids are the table's keys, not original values")


def print_in_utf8() -> None:
    """As the ids came, whatever the locale is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def no_such_table(name: str, place: str, tables: Sequence[str]) -> UsageError:
    listing = "".join(f"\n  {each}" for each in tables)
    others = f"Its tables are:{listing}" if tables else "It has no swapped table at all"
    return UsageError(f"{place} has no table {name!r}. {others}")


def field_of(table: SavedTable, arguments: argparse.Namespace) -> ValueField:
    from tfra_compat.checkpoints import value_fields

    if table.texts:
        raise CommandError(
            f"table '{table.name}' holds strings, which this command cannot address. "
            "`tfra-compat convert --to npz` gives all of them"
        )
    if arguments.keys:
        return value_fields.of_keys(table.shape[0], table.wide)
    shown, why_not = _shown_fields(table)
    fields = value_fields.as_trained(shown, table.shape[0], table.wide, table.key_fields)
    try:
        return value_fields.choose(fields, arguments.field, "--field=")
    except value_fields.NoKeyError as error:
        remedy = "If you have the keys, give them with --keys"
        raise CommandError(f"table '{table.name}': {error}{why_not}. {remedy}") from None
    except value_fields.FieldError as error:
        raise UsageError(f"table '{table.name}': {error}") from None


def _shown_fields(table: SavedTable) -> tuple[list[ValueField] | None, str]:
    """By the graph beside the checkpoint, or else why there are none."""
    import tensorflow.compat.v1 as tf

    from tfra_compat.checkpoints import saved_rows, value_fields
    from tfra_compat.lowering import saved_values
    from tfra_compat.serving import field_notes, meta_graph

    path, shown = table.prefix + ".meta", None
    export = os.path.dirname(os.path.dirname(table.prefix))
    if tf.io.gfile.exists(path):
        with tf.io.gfile.GFile(path, "rb") as file:
            content = file.read()
        why_not = f": the graph in {path} does not look it up"
        try:
            graph = meta_graph.read(tf.MetaGraphDef.FromString(content))
            shown = saved_values.fields(graph, [table.keys_from]).get(table.keys_from)
        except Exception as error:
            # It may be damaged, or give a variable to an op that is not loaded here.
            why_not = f": the graph in {path} cannot be followed ({error!r})"
    elif tf.saved_model.contains_saved_model(export):
        shown, why_not = field_notes.read(export, table.name), ""
    else:
        why_not = f": {path} is missing"
    if shown is None and not table.wide and saved_rows.is_held_directly(table):
        shown = [value_fields.of_keys(table.shape[0], wide=False)]
    return shown, why_not if shown is None else ""


def keys_of(field: ValueField, table: SavedTable, values: Sequence[Any]) -> Any:
    from tfra_compat.checkpoints.value_fields import FieldError

    try:
        return field.keys(table.shape[0], values)
    except FieldError as error:
        raise UsageError(f"table '{table.name}': {error}") from None


def batches(
    arguments: argparse.Namespace, field: ValueField, erases: bool = False
) -> Iterator[list[Any]]:
    """The ids in their order: text for a field that hashes text, and otherwise integers."""
    count, is_noted = 0, False
    with _lines(arguments) as lines:
        while batch := list(itertools.islice(lines, _BATCH)):
            texts = [text for _, text in batch]
            if _NOT_TEXT.search("".join(texts)) or max(map(len, texts)) > LONGEST_ID:
                _refuse_text(arguments, batch)
            count += len(batch)
            if not field.takes_text:
                yield [_integer(arguments, number, text, field) for number, text in batch]
                continue
            padded = next((each for each in batch if each[1] != each[1].strip()), None)
            if padded and arguments.ids and not is_noted:
                is_noted, where = True, _where(arguments, padded[0])
                if erases:
                    raise UsageError(
                        f"{where}: {padded[1]!r} has spaces around it, and so is another id than "
                        "without them. Remove them, or give it with --id if they are part of it"
                    )
                print(f"{where}: the spaces around {padded[1]!r} are part of it", file=sys.stderr)
            yield texts
    if not count:
        raise UsageError(f"{arguments.ids!r} has no id")


@contextlib.contextmanager
def _lines(arguments: argparse.Namespace) -> Iterator[Iterator[tuple[int, str]]]:
    if arguments.id:
        # Whatever the locale has made of their bytes.
        yield enumerate((os.fsencode(x).decode(errors="surrogateescape") for x in arguments.id), 1)
        return
    try:
        file = open(arguments.ids, encoding="utf-8", errors="surrogateescape")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {arguments.ids!r}: {error.strerror}") from None
    with file:
        lines = iter(functools.partial(file.readline, LONGEST_ID + 2), "")
        # Files that were joined have a byte-order mark where each began.
        texts = (line.removeprefix("\ufeff").removesuffix("\n") for line in lines)
        yield ((number, text) for number, text in enumerate(texts, 1) if text.strip())


def _where(arguments: argparse.Namespace, number: int) -> str:
    return f"{arguments.ids}, line {number}" if arguments.ids else "--id"


def _refuse_text(arguments: argparse.Namespace, batch: list[tuple[int, str]]) -> None:
    for number, text in batch:
        if _NOT_TEXT.search(text):
            raise UsageError(f"{_where(arguments, number)} is not UTF-8 text")
        if len(text) > LONGEST_ID:
            raise UsageError(f"{_where(arguments, number)} has more than {LONGEST_ID} characters")


def _integer(arguments: argparse.Namespace, number: int, text: str, field: ValueField) -> int:
    if _INTEGER.fullmatch(text) and -(2**63) <= (value := int(text)) < 2**63:
        return value
    takes = "keys are integers" if arguments.keys else "the model is given integers"
    cause = "" if arguments.keys or field.field.is_hashed else ", and hashes nothing itself"
    raise UsageError(f"{_where(arguments, number)}: {text!r} is no int64, and {takes}{cause}")
