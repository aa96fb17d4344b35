"""The `tfra-compat` command.

A subcommand is a module with a `SUMMARY`, `add_arguments(parser)` and `execute(arguments)`, which
returns the exit code. It imports TensorFlow only when it executes, so that `--help` is instant.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tfra_compat.cli import convert, doctor, forget, inspect, plan, rows, run
from tfra_compat.cli.errors import CommandError
from tfra_compat.storage_location import hide_urls

__all__ = ["main"]

_COMMANDS = {
    "run": run,
    "plan": plan,
    "inspect": inspect,
    "convert": convert,
    "rows": rows,
    "forget": forget,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It quotes the arguments that it does not know.
        super().error(hide_urls(message))


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from tfra_compat.cli.checks.host import package_version

        print(parser.prog, package_version())
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="tfra-compat",
        description="Dynamic hash embeddings for unmodified TensorFlow Estimator and TF1 programs.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, command in _COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(
                name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
            )
        )
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].execute(arguments)
    except CommandError as error:
        print(f"tfra-compat {arguments.command}: error: {error}", file=sys.stderr)
        return error.exit_code
