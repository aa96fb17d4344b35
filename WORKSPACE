workspace(name = "tfra_compat")

load("//:kernels/bazel/installed.bzl", "installed_hiredis", "installed_tensorflow")

# TensorFlow Serving has TensorFlow's source under this name, so //:ops builds in both workspaces.
installed_tensorflow(name = "org_tensorflow")

installed_hiredis(name = "hiredis")
