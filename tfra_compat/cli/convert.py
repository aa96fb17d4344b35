"""`tfra-compat convert`: the way out, to stock TensorFlow or to NumPy."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from tfra_compat.cli import checkpoint_command
from tfra_compat.cli.errors import UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints import Checkpoint

SUMMARY = "Convert a checkpoint for stock TensorFlow, or write its keys and rows for NumPy."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=checkpoint_command.SOURCE_HELP)
    add("target", metavar="TARGET", help="a new model directory for static, a new file for npz")
    add("--to", required=True, choices=("static", "npz"))
    add(
        "--merge",
        choices=("mean", "drop"),
        help="for static: give keys that share a hash bucket the mean of their rows, or the row "
        "that the bucket had before they parted; both drop ids beyond the declared rows",
    )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.merge and arguments.to != "static":
        raise UsageError("--merge goes with --to static; npz keeps every key")
    with checkpoint_command.opened(arguments.source) as checkpoint:
        if not checkpoint.table_names:
            raise UsageError(f"{checkpoint.prefix!r} holds no table; it is static already")
        if arguments.to == "static":
            _to_static(checkpoint, arguments.target, arguments.merge)
        else:
            _to_npz(checkpoint, arguments.target)
    print(f"wrote {arguments.target}")
    return 0


def _to_static(checkpoint: Checkpoint, folder: str, merge: str | None) -> None:
    from tensorflow.io import gfile

    from tfra_compat.checkpoints import to_static

    if gfile.exists(folder) and (not gfile.isdir(folder) or gfile.listdir(folder)):
        raise UsageError(f"{folder!r} exists; name a new or empty directory")
    gfile.makedirs(folder)
    merged = to_static.convert(checkpoint, folder, merge, checkpoint_command.show_progress)
    for table, keys in merged.items():
        print(f"{table}: {keys:,} keys no longer have a row of their own")


def _to_npz(checkpoint: Checkpoint, path: str) -> None:
    from tensorflow.io import gfile

    from tfra_compat.checkpoints import to_npz

    if gfile.exists(path):
        raise UsageError(f"{path!r} exists; name a new file")
    gfile.makedirs(os.path.dirname(path) or ".")
    to_npz.convert(checkpoint, path, checkpoint_command.show_progress)
