"""Repositories made of what is installed on this machine. They download nothing."""

_ASK_TENSORFLOW = """
import json, tensorflow as tf
config = tf.sysconfig
print(json.dumps([config.get_include(), config.get_lib(), config.get_compile_flags()]))
"""

_TENSORFLOW = """
package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "framework",
    srcs = [{framework}],
    textual_hdrs = glob(["include/**"]),
    includes = ["include"],
    # TensorFlow's libraries were built with NDEBUG, and lack what its headers call without it.
    defines = {defines} + ["NDEBUG"],
)

cc_library(
    name = "runtime",
    srcs = [{runtime}],
    deps = [":framework"],
)
"""

# The targets of TensorFlow's source that BUILD.bazel names, and the library that holds each.
_LABELS = {
    "tensorflow/c": {"c_api": "runtime"},
    "tensorflow/core": {
        "core_cpu": "framework",
        "framework": "framework",
        "lib": "framework",
        "protos_all_cc": "framework",
        "stream_executor_headers_lib": "framework",
    },
    "tensorflow/core/util/tensor_bundle": {"tensor_bundle": "framework"},
}

_ALIAS = 'alias(name = "%s", actual = "//:%s", visibility = ["//visibility:public"])\n'

def _link_library(ctx, folder, name):
    file = name + (".2.dylib" if ctx.os.name.startswith("mac") else ".so.2")
    ctx.symlink(folder + "/" + file, file)
    return repr(file)

def _installed_tensorflow(ctx):
    python = ctx.os.environ.get("PYTHON_BIN_PATH", "python3")
    answer = ctx.execute([python, "-c", _ASK_TENSORFLOW])
    if answer.return_code:
        fail(
            "%s cannot import TensorFlow. Set PYTHON_BIN_PATH to the absolute path of a " % python +
            "Python that can.\n" + answer.stderr,
        )
    headers, libraries, flags = json.decode(answer.stdout.splitlines()[-1])
    ctx.symlink(headers, "include")
    ctx.file("BUILD", _TENSORFLOW.format(
        framework = _link_library(ctx, libraries, "libtensorflow_framework"),
        runtime = _link_library(ctx, libraries, "libtensorflow_cc"),
        defines = [flag[2:] for flag in flags if flag.startswith("-D")],
    ))
    for package, targets in _LABELS.items():
        ctx.file(package + "/BUILD", "".join([_ALIAS % pair for pair in targets.items()]))

installed_tensorflow = repository_rule(
    _installed_tensorflow,
    doc = "The TensorFlow of PYTHON_BIN_PATH, or of python3, under the labels of its source.",
    environ = ["PATH", "PYTHON_BIN_PATH"],
    local = True,
)

def _installed_hiredis(ctx):
    prefix = ctx.os.environ.get("HIREDIS_PREFIX", "")
    headers = ctx.path(prefix + "/include/hiredis")
    library = prefix + "/lib/libhiredis." + ("dylib" if ctx.os.name.startswith("mac") else "so")
    flags = ["-lhiredis"]
    if prefix and headers.exists:
        ctx.symlink(headers, "include/hiredis")

        # By path and not with -L, which would also link the C++ runtime of a conda environment.
        flags = [library, "-Wl,-rpath,%s/lib" % prefix]
    ctx.file("BUILD", """
cc_library(
    name = "hiredis",
    textual_hdrs = glob(["include/**"], allow_empty = True),
    includes = ["include"],
    linkopts = %r,
    visibility = ["//visibility:public"],
)
""" % ["'%s'" % flag for flag in flags])

installed_hiredis = repository_rule(
    _installed_hiredis,
    doc = "The hiredis under HIREDIS_PREFIX if there is one, and otherwise the system's.",
    environ = ["HIREDIS_PREFIX"],
    local = True,
)
