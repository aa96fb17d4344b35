"""A pytest plugin that has the package load the libraries that Bazel built."""

from pathlib import Path

from tfra_compat.building.libraries import Libraries

BUILT = Path(__file__).parents[2] / "build/bazel-bin"

Libraries.provide = lambda self: BUILT / "_ops.so"
