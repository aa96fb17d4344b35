"""Compiles the files of a pattern together, as kernels/sources.bzl describes."""

load("//:kernels/sources.bzl", "FLAGS")

def _unit(ctx):
    lines = ['#include "%s"\n' % path for path in ctx.attr.paths]
    ctx.actions.write(ctx.outputs.out, "".join(lines))

unit = rule(_unit, attrs = {"paths": attr.string_list(), "out": attr.output()})

def cc_units(name, patterns, **arguments):
    """A cc_library with one object for each of `patterns`."""
    units = ["%s_%d.cc" % (name, number) for number in range(len(patterns))]
    for out, pattern in zip(units, patterns):
        unit(name = out + "_text", paths = native.glob([pattern], allow_empty = False), out = out)
    native.cc_library(
        name = name,
        srcs = units,
        textual_hdrs = native.glob(patterns),
        copts = FLAGS,
        linkstatic = True,
        **arguments
    )
