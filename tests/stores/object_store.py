"""Builds and drives the stores of object_store.cc. No test opens a path on a real one."""

import contextlib
import ctypes
import itertools
import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.experimental import register_filesystem_plugin

S3, GCS = "s3like", "gcslike"
# GCS's is 64 MiB. With this one, a table of a few megabytes shows what a large one does there.
BUFFER_BYTES = 256 << 10


def build(folder):
    library = str(folder / "object_store.so")
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-shared", "-fPIC"]
    command += [f"-I{tf.sysconfig.get_include()}", str(Path(__file__).with_suffix(".cc"))]
    subprocess.run([*command, "-o", library, *tf.sysconfig.get_link_flags()], check=True)
    return library


class Event(NamedTuple):
    kind: str
    number: int
    path: str


class Traffic(list):
    """The events of a `with` block, once it has ended."""

    def of(self, kind, text=""):
        return [each for each in self if each.kind == kind and text in each.path]

    def bytes(self, kind, text=""):
        return sum(each.number for each in self.of(kind, text))

    def most_open_files(self):
        return self._peak("open", "close")

    def most_buffers(self):
        return self._peak("allocate", "free")

    def _peak(self, up, down):
        return max(itertools.accumulate((each.kind == up) - (each.kind == down) for each in self))


class Stores:
    def __init__(self, library):
        self.path = library
        register_filesystem_plugin(library)
        self._library = ctypes.CDLL(library)
        self._library.TakeLog.restype = ctypes.c_char_p
        self._configure()

    @contextlib.contextmanager
    def watching(self):
        self._library.TakeLog()
        traffic = Traffic()
        yield traffic
        for line in self._library.TakeLog().decode().splitlines():
            kind, number, path = line.split(" ", 2)
            traffic.append(Event(kind, int(number), path))

    @contextlib.contextmanager
    def failing(self, kind, text="", after=0):
        """Fails every "read", "stat", "list", "write", "delete" or "change" of matching paths."""
        self._configure(kind, text, after)
        try:
            with self.watching() as traffic:
                yield traffic
        finally:
            self._configure()

    def _configure(self, kind="", text="", after=0):
        size, spared = ctypes.c_size_t(BUFFER_BYTES), ctypes.c_long(after)
        self._library.Configure(size, kind.encode(), text.encode(), spared)


def names_in(folder):
    """Of every file below the folder, relative to it."""
    names = []
    for entry in tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else ():
        path = f"{folder}/{entry.rstrip('/')}"
        inner = names_in(path) if tf.io.gfile.isdir(path) else None
        names += [entry] if inner is None else [f"{entry.rstrip('/')}/{each}" for each in inner]
    return sorted(names)


def read(path):
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def write(path, content):
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(content)


def upload(source, target):
    for name in names_in(str(source)):
        write(f"{target}/{name}", read(f"{source}/{name}"))
