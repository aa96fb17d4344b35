"""Tells whether a program expects its input to end, so that a trial can end a loop that way."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import traceback
from types import FrameType

_END_OF_INPUT = "OutOfRangeError"


def is_expected() -> bool:
    """Whether a caller would take an OutOfRangeError for the end of its input, and go on."""
    return any(_catches_it(*each) for each in traceback.walk_stack(inspect.currentframe()))


def _catches_it(frame: FrameType, line: int) -> bool:
    # A monitored Session, which Estimator uses, swallows it when it closes.
    if frame.f_globals.get("__name__", "").endswith(".monitored_session"):
        return True
    code = frame.f_code
    return _END_OF_INPUT in code.co_names and line in _guarded_lines(code.co_filename)


@functools.cache
def _guarded_lines(path: str) -> set[int]:
    return {
        line
        for node in ast.walk(ast.parse("".join(linecache.getlines(path))))
        if isinstance(node, ast.Try)
        and any(each.type and _END_OF_INPUT in ast.unparse(each.type) for each in node.handlers)
        for line in range(node.lineno, node.handlers[0].lineno)
    }
