"""What every comparison asserts: the numbers, the decisions, and the ops that really ran."""

import re

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat

# Relative to a tensor's largest element. The narrow types get four units in the last place, and
# the wide ones room for a hundred steps of rounding.
_ROUNDING = {"bfloat16": 2.0**-5, "float16": 2.0**-8, "float32": 1e-5, "float64": 1e-13}
_VARIABLE_OPS = ("VarHandleOp", "VariableV2")


def rounding_of(arrays):
    """The tolerance of the coarsest float type among `arrays`."""
    return max(_ROUNDING.get(np.asarray(array).dtype.name, 0) for array in arrays)


def assert_close(actual, expected, rounding=0):
    """Compares nests of arrays: floats up to their rounding or `rounding`, the rest exactly."""
    tf.nest.assert_same_structure(actual, expected)
    for (path, got), (_, wanted) in zip(_leaves(actual, ""), _leaves(expected, "")):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), path
        if wanted.dtype.name not in _ROUNDING:
            np.testing.assert_array_equal(got, wanted, err_msg=path)
            continue
        tolerance = max(rounding, rounding_of([wanted]))
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        assert np.isfinite(wanted).all(), f"{path}: the expected value is not finite"
        scale = np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=path)


def assert_decisions(dynamic=(), static=None, collision_free=(), graph=None):
    """Asserts all that `explain` says.

    Args:
      dynamic: The tables that are swapped and keep their buckets, if they have any.
      static: For each table that is not swapped, a regex or several that its reason matches.
      collision_free: The tables that are swapped and lose their buckets.
      graph: By default, the default graph.
    """
    records = tfra_compat.explain(graph)
    expected = [
        *((name, True, False) for name in dynamic),
        *((name, False, False) for name in static or {}),
        *((name, True, True) for name in collision_free),
    ]
    found = [(record.name, record.dynamic, has_whole_hashes(record)) for record in records]
    assert sorted(found) == sorted(expected), "\n".join(map(repr, records))
    for record in records:
        for pattern in tf.nest.flatten((static or {}).get(record.name, [])):
            assert re.search(pattern, record.reason), record


def has_whole_hashes(record):
    """Whether its keys are hashes, though some field or its checkpoint may still have buckets."""
    return record.collision_free or record.reason.startswith(("only some fields", "was trained"))


def tracing():
    """Arguments for `Session.run` that record the graph as it was run."""
    return {
        "options": tf.RunOptions(output_partition_graphs=True),
        "run_metadata": tf.RunMetadata(),
    }


def assert_ran_on_tables(run_metadata, swapped):
    """A table that is reported as swapped but runs as a variable would pass any comparison."""
    nodes = [node for graph in run_metadata.partition_graphs for node in graph.node]
    assert nodes
    assert any(node.op.startswith("TfraCompat") for node in nodes) == bool(swapped)
    variables = [node.name for node in nodes if node.op in _VARIABLE_OPS]
    assert [name for name in variables if any(belongs_to(name, each) for each in swapped)] == []


def assert_learned(before, after, tables):
    """Two runs that leave their tables alone would agree whatever the updates do."""
    moves = []
    for table in tables:
        names = [name for name in before if belongs_to(name, table)]
        assert names, f"{table} is not among {sorted(before)}"
        moves += [
            np.abs(np.float64(after[name]) - np.float64(before[name])).max() for name in names
        ]
    assert not tables or max(moves) > 4 * rounding_of(before.values())


def belongs_to(variable_name, table_name):
    """Whether the variable is the table, one of its partitions or one of its slots."""
    return f"/{table_name}/" in f"/{variable_name}/"


def _leaves(nest, path):
    if isinstance(nest, dict):
        for key in sorted(nest):
            yield from _leaves(nest[key], f"{path}[{key!r}]")
    elif isinstance(nest, (list, tuple)):
        for index, item in enumerate(nest):
            yield from _leaves(item, f"{path}[{index}]")
    else:
        yield path, nest
