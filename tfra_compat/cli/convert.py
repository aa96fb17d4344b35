"""`tfra-compat convert`: to stock TensorFlow, to NumPy, or to tables without untrained rows."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfra_compat.cli import checkpoint_command
from tfra_compat.cli.errors import CommandError, UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints import Checkpoint
    from tfra_compat.checkpoints.to_dynamic import Candidate

SUMMARY = "Convert a checkpoint for stock TensorFlow or for NumPy, or drop its untrained rows."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several = "; for static, several are averaged, tables key by key"
    add("sources", metavar="SOURCE", nargs="+", help=checkpoint_command.SOURCE_HELP + several)
    add("target", metavar="TARGET", help="a new model directory, or a new file for npz")
    add("--to", required=True, choices=("static", "dynamic", "npz"))
    add(
        "--merge",
        choices=("weighted", "mean", "drop"),
        help="for static: give keys that share a hash bucket the mean of their rows, weighted by "
        "how much each was trained (recommended) or not, or the row that the bucket had before "
        "they parted; all drop ids beyond the declared rows",
    )
    add(
        "--drop-untouched",
        action="store_true",
        help="for dynamic: drop the rows that the optimizer's slots show were never trained; "
        "their ids then read new initial values",
    )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.merge and arguments.to != "static":
        raise UsageError("--merge goes with --to static")
    if arguments.drop_untouched and arguments.to != "dynamic":
        raise UsageError("--drop-untouched goes with --to dynamic")
    if arguments.to == "dynamic" and not arguments.drop_untouched:
        raise UsageError("--to dynamic needs --drop-untouched; a static checkpoint loads as it is")
    if len(arguments.sources) > 1 and arguments.to != "static":
        raise UsageError("several sources go with --to static, which averages them")
    with contextlib.ExitStack() as stack:
        opened = (checkpoint_command.opened(each, arguments.target) for each in arguments.sources)
        # A shell pattern may name several files of one checkpoint.
        by_prefix = {
            os.path.normpath(each.prefix): each for each in map(stack.enter_context, opened)
        }
        checkpoint, *others = checkpoints = list(by_prefix.values())
        if arguments.to == "dynamic":
            _to_dynamic(checkpoint, arguments.target)
        elif not checkpoint.table_names and not others:
            raise UsageError(f"{checkpoint.prefix!r} holds no table; it is static already")
        elif arguments.to == "static":
            _to_static(checkpoints, arguments.target, arguments.merge)
        else:
            _to_npz(checkpoint, arguments.target)
    print(f"wrote {arguments.target}")
    return 0


@contextlib.contextmanager
def _making(folder: str) -> Iterator[None]:
    """Makes the folder and its parents. A failure removes those that are new and still empty."""
    from tensorflow.io import gfile

    from tfra_compat.checkpoints import files

    made, path = [], folder.rstrip("/")
    while path and not gfile.exists(path):
        made.append(path)
        parent = path.rpartition("/")[0]
        # Above a URL's host, there is only its scheme.
        path = "" if parent.endswith(":/") else parent.rstrip("/")
    try:
        gfile.makedirs(folder)
        yield
    except BaseException:
        for path in made:
            files.remove_if_empty(path)
        raise


def _require_empty(folder: str) -> None:
    from tensorflow.io import gfile

    from tfra_compat.checkpoints import files

    if files.entries(folder) or (gfile.exists(folder) and not gfile.isdir(folder)):
        raise UsageError(f"{folder!r} exists; name a new or empty directory")


def _to_static(checkpoints: list[Checkpoint], folder: str, merge: str | None) -> None:
    from tfra_compat.checkpoints import averaging, to_static

    _require_empty(folder)
    newest = averaging.newest(checkpoints)
    others = [each for each in checkpoints if each is not newest]
    with _making(folder):
        merged = to_static.convert(newest, folder, merge, checkpoint_command.show_progress, others)
    if others:
        print(f"averaged {len(checkpoints)} checkpoints, with the step of {newest.prefix}")
    for table, (keys, slots) in merged.items():
        bases = sorted(each or "how far their rows moved" for each in slots)
        weighted = f". They are weighted by {' and '.join(bases)}" if bases else ""
        print(f"{table}: {keys:,} keys no longer have a row of their own{weighted}")


def _to_dynamic(checkpoint: Checkpoint, folder: str) -> None:
    from tfra_compat.checkpoints import to_dynamic

    tables = _candidates(checkpoint)
    _require_empty(folder)
    with _making(folder):
        outcomes = to_dynamic.convert(checkpoint, folder, tables, checkpoint_command.show_progress)
    for table, outcome in outcomes.items():
        if isinstance(outcome, str):
            print(f"{table}: left as it is, because {outcome}")
            continue
        reads = "the constant that they held" if outcome.is_exact else "new random initial values"
        print(
            f"{table}: dropped {outcome.rows:,} of {outcome.out_of:,} rows"
            + (f". Their ids now read {reads}" if outcome.rows else "")
        )


def _candidates(checkpoint: Checkpoint) -> dict[str, Candidate | str]:
    import tensorflow.compat.v1 as tf

    from tfra_compat.lowering import untouched
    from tfra_compat.serving import meta_graph

    path = checkpoint.prefix + ".meta"
    if not tf.io.gfile.exists(path):
        raise CommandError(
            f"{path} is missing. Only that graph says which variables are tables, how they start "
            "and how they are trained"
        )
    with tf.io.gfile.GFile(path, "rb") as file:
        content = file.read()
    try:
        graph = meta_graph.read(tf.MetaGraphDef.FromString(content))
        tables = untouched.candidates(graph, checkpoint)
    except tf.errors.OpError:
        raise
    except Exception as error:
        # It may be damaged, or give a variable to an op that is not loaded here.
        raise CommandError(f"cannot follow the graph in {path}: {error!r}") from None
    if not tables:
        raise CommandError(f"the graph in {path} looks no variable up")
    return tables


def _to_npz(checkpoint: Checkpoint, path: str) -> None:
    from tfra_compat.checkpoints import files, to_npz

    if files.exists(path):
        raise UsageError(f"{path!r} exists; name a new file")
    with _making(os.path.dirname(path) or "."):
        to_npz.convert(checkpoint, path, checkpoint_command.show_progress)
