"""`tfra-compat rows`: the vectors that a model looks up for original ids."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING

from tfra_compat.cli import checkpoint_command, ids
from tfra_compat.cli.errors import CommandError, UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints.row_dump import RowDump

SUMMARY = "Give the vectors that a model looks up for original ids."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=f"{checkpoint_command.SOURCE_HELP}; or an export"
    )
    ids.add_arguments(parser)
    output = parser.add_mutually_exclusive_group().add_argument
    output("--out", metavar="FILE.npz", help="write ids, rows and sources instead of printing them")
    output("--projector", metavar="FOLDER", help="write them for TensorBoard's projector")


def execute(arguments: argparse.Namespace) -> int:
    ids.print_in_utf8()
    target = arguments.out or arguments.projector
    with checkpoint_command.opened(arguments.model, target, exports=True) as checkpoint:
        from tensorflow.io import gfile

        from tfra_compat.checkpoints import files
        from tfra_compat.checkpoints.row_dump import RowDump

        if arguments.table in checkpoint.static_names:
            raise UsageError(
                f"{checkpoint.prefix} has {arguments.table!r} as a static variable, and does not "
                "say which id has which row. Name a checkpoint that was saved with it swapped"
            )
        if arguments.table not in checkpoint.table_names:
            tables = [x for x in checkpoint.table_names if checkpoint.table(x).keys_from == x]
            raise ids.no_such_table(arguments.table, checkpoint.prefix, tables)
        is_free = arguments.projector and gfile.isdir(target) and not files.entries(target)
        if target and files.exists(target) and not is_free:
            raise UsageError(f"{target!r} exists; name a new one")
        table = checkpoint.table(arguments.table)
        field = ids.field_of(table, arguments)
        try:
            with RowDump(table, field) as dump:
                for values in ids.batches(arguments, field):
                    dump.add(values, ids.keys_of(field, table, values))
                _write(dump, arguments)
        except BrokenPipeError:
            # As for `| head`. Python would otherwise fail again when it flushes at its exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            raise CommandError(f"{error.strerror}. Rows wait in a file in TMPDIR") from None
    return 0


def _write(dump: RowDump, arguments: argparse.Namespace) -> None:
    from tensorflow.io import gfile

    if arguments.out:
        gfile.makedirs(os.path.dirname(arguments.out) or ".")
        dump.write_npz(arguments.out)
    elif arguments.projector:
        gfile.makedirs(arguments.projector)
        dump.write_for_projector(arguments.projector)
    else:
        for value, source, row in dump.each():
            print(value, source, " ".join(map(str, row)), sep="\t")
        sys.stdout.flush()
        return
    counts = ", ".join(f"{count:,} {source}" for source, count in dump.counts.items())
    print(f"wrote {arguments.out or arguments.projector}: {counts}")
