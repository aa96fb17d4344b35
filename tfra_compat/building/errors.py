"""What goes wrong in a build, and how it is told."""

import sys


class BuildError(Exception):
    """A library could not be built. The message says what to do."""


def announce(message: str) -> None:
    # Not through logging: a job that pauses for minutes must say why, whatever its log level.
    if sys.stderr is not None:
        sys.stderr.write(f"tfra_compat: {message}\n")
        sys.stderr.flush()
