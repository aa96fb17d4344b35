"""All that lies in a model directory and may hold rows."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator

import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError

from tfra_compat.checkpoints import files, keeping
from tfra_compat.checkpoints.saved_table import BASES_FOLDER
from tfra_compat.native.reader import Reply

_DATA = re.compile(r"(.*)\.data-\d{5}-of-(\d{5})")
# Where a Saver, or this package, writes a checkpoint before it moves it into place.
_STAGING = re.compile(r".*_temp(_[0-9a-f]+)?")
# Spark and Beam call their files `part-00000` too.
_PART = re.compile(r"part-\d{5}.*\.(index|data-\d{5}-of-\d{5})(\.tempstate\d+)?")
_UNFINISHED = re.compile(r".*\.(index|data-\d{5}-of-\d{5})\.tempstate\d+")
_gfile = tf.io.gfile


def _entries(folder: str) -> list[str]:
    return sorted(files.entries(folder))


def checkpoints(folder: str) -> list[str]:
    """Their prefixes, oldest first, also of those that the state file does not list.

    Another program's `.index` file has no data files.
    """
    names = _entries(folder)
    stems = {found[1] for found in map(_DATA.fullmatch, names) if found}
    paths = [os.path.join(folder, stem) for stem in stems if stem + ".index" in names]
    return sorted(
        paths, key=lambda path: (_gfile.stat(path + ".index").mtime_nsec, len(path), path)
    )


def leftovers(folder: str) -> Iterator[str]:
    """What killed saves have left. No checkpoint needs it, but a save that is running does."""
    names = _entries(folder)
    counts = {
        os.path.basename(each): Reply("DataFiles", each)["count"] for each in checkpoints(folder)
    }
    staging = [each for each in names if _is_staging(os.path.join(folder, each))]
    for name in names:
        is_left = name in staging or bool(_UNFINISHED.fullmatch(name))
        if data := _DATA.fullmatch(name):
            # A save moves its data files out of its folder, and then its index.
            was_moving = any(each.startswith(data[1] + "_temp") for each in staging)
            is_left = counts[data[1]] != int(data[2]) if data[1] in counts else was_moving
        if is_left:
            yield os.path.join(folder, name)


def _is_staging(path: str) -> bool:
    if not (_STAGING.fullmatch(os.path.basename(path)) and _gfile.isdir(path)):
        return False
    return all(map(_PART.fullmatch, _entries(path)))


def base_files(folder: str) -> dict[str, list[str]]:
    """By the id of each base, whole or not, with its index last."""
    found: dict[str, list[str]] = {}
    for name in _entries(os.path.join(folder, BASES_FOLDER)):
        if re.fullmatch(r"[0-9a-f]{16}-\d+-[0-9a-f]{16}\..*", name):
            found.setdefault(name.partition(".")[0], []).append(
                os.path.join(folder, BASES_FOLDER, name)
            )
    return found


def other_copies(folder: str) -> Iterator[tuple[str, str]]:
    """The paths that may hold rows and are not among `checkpoints`, with what each is."""
    own = checkpoints(folder)
    for name in _entries(folder):
        path, data = os.path.join(folder, name), _DATA.fullmatch(name)
        if data and os.path.join(folder, data[1]) not in own:
            yield path, "a data file with no index"
        elif data and os.path.islink(path):
            yield os.path.realpath(path), f"what {name} links to"
        elif name.startswith("TFRADynamicEmbedding"):
            yield path, "TFRA's raw files"
        elif name == keeping.FOLDER:
            yield from ((os.path.join(path, each), "a kept checkpoint") for each in _entries(path))
        elif name != BASES_FOLDER and _gfile.isdir(path):
            yield from _copies_under(path)
    # TensorFlow raises for a state file that names no checkpoint.
    with contextlib.suppress(ValueError):
        state = tf.train.get_checkpoint_state(folder)
        for path in state.all_model_checkpoint_paths if state else ():
            if os.path.realpath(os.path.dirname(path)) != os.path.realpath(folder):
                yield path, "a checkpoint elsewhere, which the 'checkpoint' file names"
            elif _gfile.exists(path):
                yield path, "a checkpoint in the V1 format"


def _copies_under(folder: str) -> Iterator[tuple[str, str]]:
    names = _entries(folder)
    if {"saved_model.pb", "saved_model.pbtxt"}.intersection(names):
        yield folder, "an export"
        return
    if any(map(_DATA.fullmatch, names)):
        yield folder, "a folder with checkpoints of its own"
    for path in (os.path.join(folder, each) for each in names if each != BASES_FOLDER):
        if _gfile.isdir(path) and not os.path.islink(path):
            yield from _copies_under(path)


def has_constant(graph_file: str, shapes: Collection[tuple[int, ...]]) -> bool:
    """Whether a `.meta` file holds the values of a tensor of such a shape."""
    if not files.exists(graph_file):
        return False
    with _gfile.GFile(graph_file, "rb") as file:
        content = file.read()
    try:
        nodes = tf.MetaGraphDef.FromString(content).graph_def.node
    except DecodeError:
        return False
    values = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    return any(
        tuple(dim.size for dim in each.tensor_shape.dim) in shapes and each.tensor_content
        for each in values
        if tf.as_dtype(each.dtype).is_floating
    )


def delete(path: str) -> None:
    (_gfile.rmtree if _gfile.isdir(path) else _gfile.remove)(path)
