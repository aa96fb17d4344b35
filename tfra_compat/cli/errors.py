"""The error that subcommands raise for bad input."""


class UsageError(Exception):
    """Something that the user can fix. It is shown as one line, with no traceback."""
