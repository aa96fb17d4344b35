"""The `tfra-compat` command.

A subcommand is a module with a `SUMMARY`, `add_arguments(parser)` and `execute(arguments)`, which
returns the exit code. It imports TensorFlow only when it executes, so that `--help` is instant.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from tfra_compat.cli import convert, inspect, run
from tfra_compat.cli.errors import CommandError

__all__ = ["main"]

_COMMANDS = {"run": run, "inspect": inspect, "convert": convert}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tfra-compat",
        description="Dynamic hash embeddings for unmodified TensorFlow Estimator and TF1 programs.",
        allow_abbrev=False,
    )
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
