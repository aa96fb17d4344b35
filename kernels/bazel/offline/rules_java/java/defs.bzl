"""Bazel's own rules, under the names that its generated toolchain loads from rules_java."""

def java_import(**arguments):
    native.java_import(**arguments)

def java_runtime(**arguments):
    native.java_runtime(**arguments)
