"""Keeps a checkpoint that later ones cannot stand in for, as a model directory of its own.

Any number of tasks may keep the same checkpoint at once, and any may be killed. Each copies the
files into a folder of its own, checks that the checkpoint was not replaced meanwhile, and renames
them into place one by one. They all bring the same bytes. The state file comes last, so a folder
that has one is whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import uuid
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files
from tfra_compat.checkpoints.saved_table import BASES_FOLDER, Checkpoint
from tfra_compat.checkpoints.state_file import STATE_FILE, write_state

FOLDER = "tfra_compat_kept"
# By the first word of a kept folder's name.
_KINDS = {
    "stock": "the checkpoint from before the swap",
    "tfra": "TFRA's checkpoint",
    "buckets": "the last checkpoint with hash buckets",
    "smaller": "the last checkpoint with fewer declared rows",
}
_gfile = tf.io.gfile


class Kept(NamedTuple):
    kind: str
    folder: str

    def __str__(self) -> str:
        return f"{_KINDS[self.kind]} is kept in {self.folder}"


def keep(
    prefix: str, tables: Mapping[str, bool], model_dir: str, rows: Mapping[str, int] | None = None
) -> Kept | None:
    """Keeps the checkpoint in `model_dir`, if it holds one of the tables in an earlier form.

    Args:
      tables: By its name in the checkpoint, whether each variable has lost its hash buckets.
      rows: Likewise, the declared rows of those that may have grown.
    """
    try:
        digest = _digest(prefix)
        checkpoint = Checkpoint(prefix) if digest else None
        kind = checkpoint and _kind(checkpoint, tables, rows or {})
    except (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
        if isinstance(error, tf.errors.NotFoundError) and _only_looks_missing(prefix):
            raise
        return None
    if not (checkpoint and kind):
        return None
    name = os.path.basename(prefix)
    # A sharded checkpoint in the V1 format has `?` in its name, which would make a path a pattern.
    stem = os.path.join(model_dir, FOLDER, kind + "-" + re.sub(r"[*?\[\\]", "_", name))
    place = _place(stem, name, digest)
    try:
        if not _is_whole(place, name, digest) and not _fill(place, checkpoint, digest):
            return None
    except tf.errors.OpError:
        # A task that was quicker has deleted this one's copies, or has saved over the checkpoint.
        if not _is_whole(place, name, digest):
            raise
    _remove_partial_copies(place)
    return Kept(kind, place)


def advice(model_dirs: list[str]) -> str:
    """For the end of an error message: the newest kept checkpoint of each kind."""
    found = []
    for root in (os.path.join(each, FOLDER) for each in model_dirs):
        for entry in files.entries(root):
            kept = Kept(entry.partition("-")[0], os.path.join(root, entry))
            if kept.kind in _KINDS:
                with contextlib.suppress(tf.errors.OpError):
                    state = _gfile.stat(os.path.join(kept.folder, STATE_FILE))
                    found.append((state.mtime_nsec, len(entry), kept))
    newest = {kept.kind: kept for *_, kept in sorted(found)}
    ways = " and ".join(str(newest[kind]) for kind in _KINDS if kind in newest)
    return ways and f". To go back, {ways}"


def _kind(
    checkpoint: Checkpoint, tables: Mapping[str, bool], rows: Mapping[str, int]
) -> str | None:
    saved = set(checkpoint.table_names)
    if not tables.keys().isdisjoint(checkpoint.static_names):
        return "stock"
    if any(checkpoint.has_from_tfra(name) for name in tables if name not in saved):
        return "tfra"
    if any(checkpoint.table(name).shape[0] < rows[name] for name in saved.intersection(rows)):
        return "smaller"
    wide = (name for name in saved if tables.get(name))
    return None if all(checkpoint.table(name).wide for name in wide) else "buckets"


def _only_looks_missing(prefix: str) -> bool:
    """S3 also reports a file as missing when it cannot reach it just now."""
    folder, name = os.path.split(prefix)
    listed = files.entries(folder) if "://" in folder.removeprefix("file://") else []
    return f"{name}.index" in listed and any(each.startswith(f"{name}.data-") for each in listed)


def _defining_files(prefix: str) -> list[str]:
    """The index, which has the checksums of all data. In the V1 format, the files themselves."""
    if files.exists(prefix + ".index"):
        return [prefix + ".index"]
    return sorted(path for path in _gfile.glob(prefix) if not _gfile.isdir(path))


def _digest(prefix: str) -> bytes:
    """Empty if there is no such checkpoint."""
    digest, paths = hashlib.sha256(), _defining_files(prefix)
    for path in paths:
        with _gfile.GFile(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.digest() if paths else b""


def _place(stem: str, name: str, digest: bytes) -> str:
    """An earlier migration may have kept another checkpoint of this name."""
    numbers = itertools.count(2)
    place = stem
    while True:
        # In this order, because another task may be filling the folder.
        is_model = files.exists(os.path.join(place, STATE_FILE))
        found = _digest(os.path.join(place, name))
        if found == digest or not (found or is_model):
            return place
        place = f"{stem}.{next(numbers)}"


def _is_whole(place: str, name: str, digest: bytes) -> bool:
    has_state = files.exists(os.path.join(place, STATE_FILE))
    return has_state and _digest(os.path.join(place, name)) == digest


def _fill(place: str, checkpoint: Checkpoint, digest: bytes) -> bool:
    """False if another task has replaced the checkpoint, which it does only after keeping it."""
    prefix = checkpoint.prefix
    source, name = os.path.split(prefix)
    partial = _partial_stem(place) + uuid.uuid4().hex
    try:
        names = _files(checkpoint)
        for file in names:
            _link_or_copy(os.path.join(source, file), os.path.join(partial, file))
        write_state(partial, name)
        if _digest(os.path.join(partial, name)) != digest or _digest(prefix) != digest:
            return False
        for file in [*names, STATE_FILE]:
            files.move(os.path.join(partial, file), os.path.join(place, file))
        return True
    finally:
        with contextlib.suppress(tf.errors.OpError):
            _gfile.rmtree(partial)


def _files(checkpoint: Checkpoint) -> list[str]:
    """All that the checkpoint consists of, relative to its folder, and its index last."""
    folder, name = os.path.split(checkpoint.prefix)
    meta = re.sub(r"-[\d?]+-of-\d+$", "", name) + ".meta"
    own = re.compile(re.escape(name) + r"\.data-\d{5}-of-\d{5}|" + re.escape(meta))
    names = list(filter(own.fullmatch, files.entries(folder or ".")))
    for entry in files.entries(os.path.join(folder, BASES_FOLDER)):
        if entry.partition(".")[0] in checkpoint.base_ids:
            names.append(os.path.join(BASES_FOLDER, entry))
    if raw := checkpoint.raw_folder:
        names += [os.path.join(os.path.basename(raw), entry) for entry in files.entries(raw)]
    return [*names, *map(os.path.basename, _defining_files(checkpoint.prefix))]


def _link_or_copy(source: str, target: str) -> None:
    """TensorFlow replaces a data file by a rename, which spares its other links. It writes an index
    in place."""
    _gfile.makedirs(os.path.dirname(target))
    paths = [each.removeprefix("file://") for each in (source, target)]
    if not source.endswith((".index", ".meta")) and not any("://" in each for each in paths):
        with contextlib.suppress(OSError):
            return os.link(os.path.realpath(paths[0]), paths[1])
    files.copy(source, target)


def _partial_stem(place: str) -> str:
    root, name = os.path.split(place)
    return os.path.join(root, f".{name}.partial-")


def _remove_partial_copies(place: str) -> None:
    """Those of tasks that were killed. One that is still copying finds the folder whole."""
    root, stem = os.path.split(_partial_stem(place))
    for entry in files.entries(root):
        if entry.startswith(stem):
            with contextlib.suppress(tf.errors.OpError):
                _gfile.rmtree(os.path.join(root, entry))
