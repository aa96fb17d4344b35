"""`tfra-compat run`: checks the request, then becomes the `python` that runs the script."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import sys
from typing import Any, NoReturn

from tfra_compat.cli import config, launcher, report_file
from tfra_compat.cli.errors import UsageError
from tfra_compat.cli.settings import Settings
from tfra_compat.options import Options

SUMMARY = "Run a script or module as python would, with its embeddings swapped for hash tables."

# Our flags that a script is unlikely to have too, also as absl would spell them.
_TELLTALE_FLAG = re.compile(
    r"--(tf1|(no.?)?keep.buckets|lazy.adam|strict.collision.free|no.?fuse|"
    r"incremental.saves|regularize=touched)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
    parser.epilog = (
        "Options come before the script. Those of a single table, such as storage, max_rows or "
        "export_dtype, go in a [tables.'regex'] section of the --config file."
    )
    add = parser.add_argument
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS...]",
        help="a file, directory or zip; everything after it is the script's",
    )
    add("-m", dest="is_module", action="store_true", help="run a module instead of a script")
    add("--tf1", action="store_true", help="the source was written for TensorFlow 1.x")
    add("--report", metavar="FILE", help="write what was swapped, and why, as JSON")
    add("--config", metavar="FILE", help="read options from a TOML file; flags override it")

    add = parser.add_argument_group("which tables are swapped, and how").add_argument
    for option in dataclasses.fields(Options):
        if "help" in option.metadata:
            flag = ("--no-" if option.default is True else "--") + option.name.replace("_", "-")
            # A flag that is not given stays None, which leaves the config's value alone.
            add(flag, dest=option.name, default=None, help=option.metadata["help"], **_kind(option))
            for level, text in option.metadata.get("levels", {}).items():
                longer = f"{flag}-{level.replace('_', '-')}"
                add(longer, dest=option.name, action="store_const", const=level, help=text)


def _kind(option: dataclasses.Field) -> dict[str, Any]:
    if "choices" in option.metadata:
        return {"choices": option.metadata["choices"]}
    if "metavar" in option.metadata:
        return {"action": "append", "metavar": option.metadata["metavar"]}
    if option.default is None:
        return {"action": argparse.BooleanOptionalAction}
    return {"action": "store_false" if option.default else "store_true"}


def execute(arguments: argparse.Namespace) -> NoReturn:
    program, options = program_and_options(arguments)
    report = None
    if arguments.report is not None:
        refuse_to_overwrite("--report", arguments.report, inputs=[program[0], arguments.config])
        report = report_file.create(arguments.report)
    launcher.become_python(
        python_arguments(arguments, program),
        Settings(options=options, tf1=arguments.tf1, report=report),
    )


def program_and_options(arguments: argparse.Namespace) -> tuple[list[str], dict[str, Any]]:
    """The script with its arguments, and the options in the form of the config file."""
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise UsageError("name a script to run, or a module after -m")
    if re.fullmatch(r"python[\d.]*", program[0]) and not os.path.exists(program[0]):
        raise UsageError(f"leave out {program[0]!r}; this command takes its place")
    _warn_of_late_flags(arguments.command, program)
    return program, _options(arguments)


def python_arguments(arguments: argparse.Namespace, program: list[str]) -> list[str]:
    return ["-m" if arguments.is_module else "--", *program]


def _warn_of_late_flags(command: str, program: list[str]) -> None:
    """`tf.app.run` passes over flags that it does not know, so the script may not complain."""
    for flag in filter(_TELLTALE_FLAG.fullmatch, program[1:]):
        print(
            f"tfra-compat {command}: warning: {flag} comes after {program[0]}, so it goes to the "
            "script. Options of this command come before it",
            file=sys.stderr,
        )


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = {key: getattr(arguments, key, None) for key in config.KEYS}
    given = {key: value for key, value in flags.items() if value is not None}
    config.check(given)
    return given if arguments.config is None else {**config.load(arguments.config), **given}


def refuse_to_overwrite(flag: str, output: str, inputs: list[str | None]) -> None:
    # In `--report train.py data.csv`, a forgotten file name would cost the user their script.
    taken = {os.path.realpath(path) for path in inputs if path is not None}
    if output.endswith(".py") or os.path.realpath(output) in taken:
        kind = "JSON" if flag == "--report" else "new"
        raise UsageError(f"{flag} would overwrite {output!r}; name a {kind} file for it to write")
