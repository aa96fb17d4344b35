"""The errors that subcommands raise. Each is shown as one line, with no traceback."""


class CommandError(Exception):
    """The command was understood, and could not be carried out."""

    exit_code = 1


class UsageError(CommandError):
    """Something in the request that the user can fix."""

    exit_code = 2
