"""The ops that users' graphs and exports hold. Theirs must go on loading.

data/stored_ops.pbtxt has each as it was first released. An op may only gain an attribute with a
default, or allow more values in one.
"""

import re
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import op_def_registry

import tfra_compat.native  # noqa: F401

KERNELS = Path(__file__).parents[2] / "kernels/ops"
SOURCES = ("explicit_op_defs.cc", "gradient_ops.cc", "raw_file_ops.cc", "redis_find_op.cc")
RELEASED = text_format.Parse(
    (Path(__file__).parent / "data/stored_ops.pbtxt").read_text(), op_def_pb2.OpList()
).op


def test_every_stored_op_is_on_record():
    source = "".join((KERNELS / name).read_text() for name in SOURCES)
    stored = {"TfraCompatTableCall", *re.findall(r'REGISTER_OP\("(\w+)"', source)}
    assert {op.name for op in RELEASED} == stored


def allowed(attr):
    return {*attr.allowed_values.list.type, *attr.allowed_values.list.s}


@pytest.mark.parametrize("released", RELEASED, ids=lambda op: op.name)
def test_its_definition_accepts_what_it_did(released):
    now = op_def_registry.get(released.name)
    assert (now.input_arg, now.output_arg) == (released.input_arg, released.output_arg)
    attrs = {attr.name: attr for attr in now.attr}
    for old in released.attr:
        new = attrs.pop(old.name)
        assert new.type == old.type
        assert not old.HasField("default_value") or new.default_value == old.default_value
        assert not new.has_minimum or (old.has_minimum and new.minimum <= old.minimum)
        assert not allowed(new) or set() < allowed(old) <= allowed(new)
    assert all(attr.HasField("default_value") for attr in attrs.values())
