"""File operations that also hold on object stores, where a folder is only a part of a name."""

from __future__ import annotations

import contextlib
import logging
import os

import tensorflow.compat.v1 as tf

from tfra_compat.native.reader import Reply

_gfile = tf.io.gfile


def entries(folder: str) -> list[str]:
    """Empty if there is no such folder, which on S3 is also so once its last file has gone.

    Any other failure raises. `gfile.isdir` and `gfile.listdir` take it for a missing folder.
    """
    try:
        names = Reply("List", os.fspath(folder)).texts("name")
    except tf.errors.NotFoundError:
        return []
    except tf.errors.FailedPreconditionError:
        if _gfile.stat(folder).is_directory:
            raise
        return []
    # GCS ends the names of folders in a slash.
    return [each.rstrip("/") for each in names]


def exists(path: str) -> bool:
    """S3 reports most failures as a missing file, except in a listing."""
    folder, name = os.path.split(path)
    return _gfile.exists(path) or ("://" in folder and name in entries(folder))


def copy(source: str, target: str) -> None:
    """Makes the target's folder. The target must not exist."""
    _gfile.makedirs(os.path.dirname(target))
    if _gfile.stat(source).length:
        _gfile.copy(source, target)
    else:
        _write_empty(target)


def move(source: str, target: str) -> None:
    """Makes the target's folder, and replaces the target."""
    _gfile.makedirs(os.path.dirname(target))
    if _gfile.stat(source).length:
        _gfile.rename(source, target, overwrite=True)
    else:
        _write_empty(target)
        _gfile.remove(source)


def clean_up(path: str) -> None:
    """Deletes a file or a folder, if it is there. A failure costs only space, and so only warns."""
    try:
        if _gfile.exists(path):
            (_gfile.rmtree if _gfile.isdir(path) else _gfile.remove)(path)
    except tf.errors.NotFoundError:
        pass
    except tf.errors.OpError as error:
        logging.getLogger("tfra_compat").warning("%s was not deleted: %s", path, error.message)


def remove_if_empty(folder: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        if _gfile.isdir(folder) and not entries(folder):
            _gfile.rmtree(folder)


def _write_empty(path: str) -> None:
    """S3 can neither copy nor rename an empty file."""
    with _gfile.GFile(path, "wb") as file:
        file.write(b"")
