"""What the commands on checkpoints share: finding one, progress, and one-line errors."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfra_compat.cli.errors import CommandError, UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints import Checkpoint

SOURCE_HELP = "a model directory, for its newest checkpoint, or the prefix of one checkpoint"


@contextlib.contextmanager
def opened(source: str, *other_paths: str | None, exports: bool = False) -> Iterator[Checkpoint]:
    """As `one_line_errors`. With `exports`, the source may also be a SavedModel."""
    with one_line_errors(source, *other_paths):
        import tensorflow.compat.v1 as tf

        from tfra_compat.checkpoints import Checkpoint

        if exports and tf.saved_model.contains_saved_model(source):
            source = os.path.join(source, "variables", "variables")
        prefix = _prefix_of(source)
        try:
            checkpoint = Checkpoint(prefix)
        except tf.errors.OpError as error:
            cause = _cause(error.message).removeprefix(f"checkpoint '{prefix}': ")
            raise CommandError(f"cannot read {prefix}.index: {cause}") from None
        yield checkpoint


@contextlib.contextmanager
def one_line_errors(source: str, *other_paths: str | None) -> Iterator[None]:
    """Turns TensorFlow's errors into a CommandError.

    Args:
      other_paths: Those that the body opens, so that their file systems are loaded too.
    """
    load_file_systems(source, *other_paths)
    import tensorflow.compat.v1 as tf

    try:
        yield
    except tf.errors.OpError as error:
        raise CommandError(_cause(error.message)) from None
    except MemoryError:
        raise CommandError(f"out of memory while reading {source}") from None


def load_file_systems(*paths: str | None) -> None:
    """Every command calls this before it opens a path with TensorFlow. It imports TensorFlow."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from tfra_compat import file_schemes

    for path in filter(None, paths):
        scheme, is_url, _ = path.partition("://")
        if is_url and (missing := file_schemes.load(scheme)):
            raise CommandError(missing)


def show_progress(done: int, total: int, name: str) -> None:
    print(f"[{done + 1}/{total}] {name}", file=sys.stderr, flush=True)


def _prefix_of(source: str) -> str:
    import tensorflow.compat.v1 as tf

    # Some file systems take any prefix of a file's name for a directory.
    if tf.io.gfile.isdir(source) and not tf.io.gfile.exists(source + ".index"):
        state = tf.train.get_checkpoint_state(source)
        if state is None and tf.io.gfile.exists(os.path.join(source, "saved_model.pb")):
            raise UsageError(
                f"{source!r} is an export; name a model directory, or use saved_model_cli"
            )
        if state is None:
            raise UsageError(f"{source!r} has no 'checkpoint' file; name a checkpoint's prefix")
        prefix = state.model_checkpoint_path
    else:
        prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", source)
    if tf.io.gfile.exists(prefix + ".index"):
        return prefix
    if tf.io.gfile.exists(prefix):
        raise UsageError(f"{prefix!r} is not a checkpoint, or one in the V1 format, with no tables")
    raise UsageError(f"there is no checkpoint at {prefix!r}")


def _cause(message: str) -> str:
    """A Session puts the stack of the op before the cause, and the name of the op after it."""
    cause = re.split(r"^Node: '.*'\n", message, flags=re.MULTILINE)[-1]
    return (
        cause.partition("\n\t [[")[0]
        .removeprefix("Graph execution error:")
        .strip()
        .removeprefix("tfra_compat: ")
    )
