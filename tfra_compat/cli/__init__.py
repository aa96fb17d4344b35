"""The `tfra-compat` command.

A subcommand is a module with a `SUMMARY`, `add_arguments(parser)` and `execute(arguments)`, which
returns the exit code. It imports TensorFlow only when it executes, so that `--help` is instant.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from tfra_compat.cli import run
from tfra_compat.cli.errors import UsageError

__all__ = ["main"]

_COMMANDS = {"run": run}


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
    except UsageError as error:
        print(f"tfra-compat {arguments.command}: error: {error}", file=sys.stderr)
        return 2
