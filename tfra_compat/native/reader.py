"""Calls the C++ reader and writer of checkpoints. kernels/ops/python_*.cc have the calls."""

from __future__ import annotations

import collections
import ctypes
import weakref
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.native import LIBRARY

# A call keeps the interpreter's lock, so threads can share a reader.
_library = ctypes.PyDLL(str(LIBRARY))


class _Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.POINTER(ctypes.c_char)), ("size", ctypes.c_int64))


class _Field(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", _Bytes))


_library.TfraCompatReaderFields.restype = ctypes.POINTER(_Field)


class Reply:
    """Makes one call. Raises its failure as a `tf.errors` exception, worded as the ops word theirs.

    Attributes:
      all: By its name, the values of a field that may come any number of times.
    """

    _CALLS = "TfraCompatReader"

    def __init__(self, call: str, *arguments: Reply | np.ndarray | str | int) -> None:
        function = getattr(_library, self._CALLS + call)
        function.restype = ctypes.c_void_p
        self._address = ctypes.c_void_p(function(*map(self._argument, arguments)))
        if not self._address:
            raise MemoryError
        weakref.finalize(self, _library.TfraCompatReaderForget, self._address).atexit = False
        count = ctypes.c_size_t()
        fields = _library.TfraCompatReaderFields(self._address, ctypes.byref(count))
        self.all: dict[str, list[Any]] = collections.defaultdict(list)
        for field in fields[: count.value] if fields else ():
            data, size = field.value.data, field.value.size
            self.all[field.name.decode()].append(data[:size] if data else size)
        if "error" in self.all:
            kind = tf.errors.exception_type_from_error_code(self["error_code"])
            raise kind(None, None, self["error"].decode(errors="replace"))

    def __getitem__(self, name: str) -> Any:
        """A field that comes once: an int, or bytes."""
        (value,) = self.all[name]
        return value

    def texts(self, name: str) -> list[str]:
        return [each.decode(errors="surrogateescape") for each in self.all[name]]

    @staticmethod
    def _argument(value: Reply | np.ndarray | str | int) -> Any:
        if isinstance(value, np.ndarray):
            if not value.flags.c_contiguous:
                raise ValueError("the array is not contiguous")
            return _Bytes(value.ctypes.data_as(ctypes.POINTER(ctypes.c_char)), value.nbytes)
        if isinstance(value, str):
            text = value.encode(errors="surrogateescape")
            return _Bytes(ctypes.create_string_buffer(text), len(text))
        return value._address if isinstance(value, Reply) else ctypes.c_int64(value)


class WriterReply(Reply):
    """The same, for the calls of python_writer.cc."""

    _CALLS = "TfraCompatWriter"
