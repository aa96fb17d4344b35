"""Shows a saved table to Python's checkpoint reader under its variable's name and shape.

Every reader is made by `py_checkpoint_reader.NewCheckpointReader`, which looks the class up when it
is called. That covers `list_variables`, `load_variable`, Estimator's `get_variable_value`, and the
checks that come before a warm start.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Checkpoint, SavedTable, static_form
from tfra_compat.checkpoints.saved_table import ARRAY_MARKER, MARKER
from tfra_compat.internals import CheckpointReader, DataType, checkpoint_utils, py_checkpoint_reader
from tfra_compat.patches.ledger import Set, Wrap


def patches() -> list[Wrap | Set]:
    return [
        Set(py_checkpoint_reader, "CheckpointReader", _Reader),
        Wrap(checkpoint_utils, "_get_checkpoint_filename", ["ckpt_dir_or_file"], _find_checkpoint),
    ]


def holds_as_table(reader: Any, name: str) -> bool:
    """Whether a variable that the reader has was saved as a table, ours or TFRA's."""
    if isinstance(reader, _RawFilesReader) or not CheckpointReader.has_tensor(reader, name):
        return True
    return isinstance(reader, _Reader) and name in reader._checkpoint.table_names


def _find_checkpoint(original: Callable[..., Any], ckpt_dir_or_file: Any) -> Any:
    """A folder of TFRA's raw files has no `checkpoint` file, and stands for itself."""
    found = original(ckpt_dir_or_file)
    if found is None and _raw_files_in(tf.compat.path_to_str(ckpt_dir_or_file)):
        return tf.compat.path_to_str(ckpt_dir_or_file)
    return found


def _raw_files_in(path: str) -> Checkpoint | None:
    is_folder = tf.io.gfile.isdir(path) and not tf.io.gfile.exists(path + ".index")
    return files if is_folder and (files := Checkpoint(path)).has_tfra_shards else None


class _Unlisted(dict):
    """Also answers for names that it does not list. `find` raises KeyError for any other."""

    def __init__(self, listed: dict[str, Any], find: Callable[[str], Any]) -> None:
        super().__init__(listed)
        self._find = find

    def __contains__(self, name: Any) -> bool:
        try:
            self[name]
        except KeyError:
            return False
        return True

    def __missing__(self, name: str) -> Any:
        return self._find(name)


def _with_tfras(shapes: dict[str, Any], tfra: Checkpoint) -> _Unlisted:
    """TFRA's tables have no declared shape, and so fit any."""
    return _Unlisted(shapes, lambda name: None if tfra.has_from_tfra(name) else shapes[name])


class _RawFilesReader:
    def __init__(self, tfra: Checkpoint) -> None:
        self._tfra = tfra

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return _with_tfras({}, self._tfra)

    def get_variable_to_dtype_map(self) -> dict[str, Any]:
        return {}

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        return self._tfra.has_from_tfra(tf.compat.as_str(tensor_str))

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        raise tf.errors.NotFoundError(
            None, None, f"Key {tf.compat.as_str(tensor_str)} is not a tensor in TFRA's raw files"
        )


class _Reader(CheckpointReader):
    def __new__(cls, filepattern: bytes) -> Any:
        files = _raw_files_in(tf.compat.as_str(filepattern))
        return _RawFilesReader(files) if files else super().__new__(cls)

    def __init__(self, filepattern: bytes) -> None:
        super().__init__(filepattern)
        self._prefix = tf.compat.as_str(filepattern)

    @functools.cached_property
    def _table_names(self) -> set[str]:
        """Those with a partition in keyed form. TensorFlow reads the others itself."""
        stored = super().get_variable_to_shape_map()
        names = {name.partition(MARKER)[0] for name in stored if MARKER in name}
        has_arrays = any(ARRAY_MARKER in name for name in stored)
        return names | self._checkpoint.exported_names if has_arrays else names

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        """Opens the files a second time, so only a table may ask for it."""
        return Checkpoint(self._prefix)

    @functools.cached_property
    def _may_be_tfras(self) -> bool:
        return any("_mht_" in name for name in super().get_variable_to_shape_map())

    def _by_variable(
        self, stored: dict[str, Any], of_table: Callable[[SavedTable], Any], unknown: Any
    ) -> Any:
        listed = {name: value for name, value in stored.items() if MARKER not in name}
        for name in self._table_names:
            try:
                listed[name] = of_table(self._checkpoint.table(name))
            except tf.errors.FailedPreconditionError:
                if name not in self._checkpoint.exported_names:
                    raise
                # Left out, it would be skipped without a word. Reading it says what is wrong.
                listed[name] = unknown
        # An export's own graph has variables for its arrays, and may warm-start them.
        arrays = {name: listed.pop(name) for name in stored if ARRAY_MARKER in name}
        return _Unlisted(listed, arrays.__getitem__) if arrays else listed

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        stored = super().get_variable_to_shape_map()
        shapes = self._by_variable(stored, lambda table: list(table.static_shape), None)
        return _with_tfras(shapes, self._checkpoint) if self._may_be_tfras else shapes

    def get_variable_to_dtype_map(self) -> dict[str, Any]:
        stored = super().get_variable_to_dtype_map()
        return self._by_variable(stored, lambda table: table.dtype, tf.variant)

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        name = tf.compat.as_str(tensor_str)
        if super().has_tensor(name) or name in self._table_names:
            return True
        return self._may_be_tfras and self._checkpoint.has_from_tfra(name)

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        name = tf.compat.as_str(tensor_str)
        if name in self._table_names:
            return static_form.read_whole(self._checkpoint.table(name))
        return super().get_tensor(name)

    def debug_string(self) -> bytes:
        if not self._table_names:
            return super().debug_string()
        dtypes = self.get_variable_to_dtype_map()
        return "".join(
            f"{name} ({DataType.Name(dtypes[name].as_datatype_enum)}) "
            f"[{'?' if shape is None else ','.join(map(str, shape))}]\n"
            for name, shape in sorted(self.get_variable_to_shape_map().items())
        ).encode()
