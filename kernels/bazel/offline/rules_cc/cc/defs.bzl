"""Bazel's own rules, under the names that its generated toolchain loads from rules_cc."""

def cc_binary(**arguments):
    native.cc_binary(**arguments)

def cc_library(**arguments):
    native.cc_library(**arguments)

def cc_toolchain(**arguments):
    native.cc_toolchain(**arguments)

def cc_toolchain_suite(**arguments):
    native.cc_toolchain_suite(**arguments)
