"""Loading tensorflow-io. A stand-in takes its place, and a made-up scheme that of `s3://`."""

import contextlib
import subprocess
import sys

import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import DATA, DECLARED, swapped, trained_checkpoint
from stores.object_store import S3

from tfra_compat import file_schemes
from tfra_compat.cli import main
from tfra_compat.tf1 import file_systems

SOURCES = {
    "is not installed": "raise ModuleNotFoundError('absent', name='tensorflow_io')",
    "fails to import (OSError('undefined symbol'))": "raise OSError('undefined symbol')",
    "is installed, but its file systems did not load": "",
}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr(file_schemes, "IN_TENSORFLOW_IO", ("madeup", "other"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow_io", raising=False)
    yield (tmp_path / "tensorflow_io.py").write_text
    sys.modules.pop("tensorflow_io", None)


def test_it_is_needed_for_s3_and_hdfs_but_not_for_gcs():
    assert {"s3", "hdfs"} <= set(file_schemes.IN_TENSORFLOW_IO)
    assert "gs" not in file_schemes.IN_TENSORFLOW_IO


@pytest.mark.parametrize("cause", SOURCES)
def test_commands_name_the_package(stand_in, cause, tmp_path, capsys):
    stand_in(SOURCES[cause])
    prefix, _ = trained_checkpoint(tmp_path / "model", swapped(), DECLARED)
    assert main(["inspect", prefix]) == 0 and "tensorflow_io" not in sys.modules
    which = ["--table", "table", "--id", "1"]
    for command in (
        ["inspect"],
        ["convert", "--to", "static", prefix],
        ["rows", *which],
        ["rows", *which, prefix, "--out"],
        ["forget", *which],
    ):
        capsys.readouterr()
        assert main([*command, "madeup://bucket/model"]) == 1
        assert (
            f"madeup:// needs the package tensorflow-io, which {cause}." in capsys.readouterr().err
        )


def test_tf1_mode_names_the_package_when_a_path_fails(stand_in):
    stand_in(SOURCES["is not installed"])
    read = tf.io.read_file("other://bucket/file")
    with contextlib.ExitStack() as undo:
        file_systems.install(undo)
        for fail in (lambda: tf.io.gfile.exists("other://b/f"), lambda: tf.Session().run(read)):
            with pytest.raises(tf.errors.UnimplementedError) as caught:
                fail()
            assert str(caught.value).count("other:// needs the package tensorflow-io") == 1
    with pytest.raises(tf.errors.UnimplementedError) as caught:
        tf.io.gfile.exists("other://b/f")
    assert "tensorflow-io" not in str(caught.value)


PROGRAM = f"""
import sys
import tfra_compat.tf1
from tfra_compat import file_schemes
from tfra_compat.cli import main

file_schemes.IN_TENSORFLOW_IO = ({S3!r},)
if sys.argv[1] == "tf1":
    tfra_compat.tf1.install()
    import tensorflow as tf
    tf.gfile.Copy(__file__, "{S3}://bucket/copy")
    sys.exit(not tf.gfile.Exists("{S3}://bucket/copy"))
sys.exit(main(["convert", sys.argv[2], "{S3}://bucket/rows.npz", "--to", "npz"]))
"""


@pytest.mark.parametrize("user", ["tf1", "convert"])
def test_it_is_imported_where_it_is_installed(stores, tmp_path, user):
    """In a new process, because a file system cannot be unregistered."""
    plugin = f"import tensorflow as tf\ntf.experimental.register_filesystem_plugin({stores.path!r})"
    (tmp_path / "tensorflow_io.py").write_text(plugin)
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", user, DATA / "version_1/model.ckpt-1"]
    subprocess.run(command, check=True)
